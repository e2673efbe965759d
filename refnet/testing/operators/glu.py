from collections.abc import Iterator
from typing import Any

from refnet.testing.cases.families import composite_rows
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.operators import linear
from refnet.testing.spec import Docs, Example, Spec


def cases(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind, _, x in composite_rows(request, request.option("features")):
        yield CaseInputs(kind, x.shape[-1], (x,), {"features": x.shape[-1]})


def child_in_torch(torch: Any, params: dict[str, Any], child: str, x: Any) -> Any:
    """The GLU whose parameters' names start with `child`, such as "glu."."""
    gate = linear.child_in_torch(torch, params, f"{child}gate.", x)
    return torch.sigmoid(gate) * linear.child_in_torch(torch, params, f"{child}value.", x)


SPEC = Spec(
    name="glu",
    docs=Docs(pytorch="`sigmoid(gate(x)) * value(x)`"),
    parameter_count=lambda options: 2 * options.features * options.features,
    matrix_products=2,
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"features": 5})],
    cases=cases,
    torch=lambda torch, layer, params, x: child_in_torch(torch, params, "", x),
)
