from collections.abc import Iterator

from refnet.testing.cases.families import composite_shapes
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.spec import Docs, Example, Spec


def examples(rows: int, cols: int) -> Iterator[Example]:
    options = {"features": 4, "heads": 3, "causal": True}
    yield Example("causal", [(2, 3, 4), (2, 5, 4), (2, 5, 4)], options)


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind, rng, lead, n in composite_shapes(request, request.option("features"), unequal=(2,)):
        q, k, v = rng.normal(size=(3, *lead, 5, n))
        yield CaseInputs(kind, n, (q[:, 2:] if kind == "unequal" else q, k, v), {"features": n})


SPEC = Spec(
    name="interpretable_attention",
    docs=Docs(pytorch="`tft-torch`'s"),
    parameter_count=lambda options: 2 * (options.heads + 1) * options.features * options.features,
    many_launches=True,
    examples=examples,
    cases=cases,
    sizes=None,
    benchmark=None,
)
