from collections.abc import Iterator

from refnet.testing.cases.families import composite_rows
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.spec import Docs, Example, Spec


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind, rng, x in composite_rows(request, request.option("features")):
        n = x.shape[-1]
        yield CaseInputs(kind, n, (x, rng.normal(size=x.shape)), {"features": n})


SPEC = Spec(
    name="gate_add_norm",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: 2 * options.features * options.features,
    examples=lambda rows, cols: [
        Example("", [(2, rows, 5), (2, rows, 5)], {"features": 5, "dropout": 0.25})
    ],
    cases=cases,
    benchmark=None,
)
