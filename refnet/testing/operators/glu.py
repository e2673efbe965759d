from typing import Any

from refnet.testing.operators import linear
from refnet.testing.operators.shared.rows import COMPOSITE
from refnet.testing.spec import Benchmark, Docs, Example, Peers, Spec


def child_in_torch(torch: Any, params: dict[str, Any], child: str, x: Any) -> Any:
    """The GLU whose parameters' names start with `child`, such as "glu."."""
    gate = linear.child_in_torch(torch, params, f"{child}gate.", x)
    return torch.sigmoid(gate) * linear.child_in_torch(torch, params, f"{child}value.", x)


SPEC = Spec(
    name="glu",
    docs=Docs(pytorch="`sigmoid(gate(x)) * value(x)`"),
    parameter_count=lambda options: 2 * options.features * options.features,
    inputs=COMPOSITE,
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"features": 5})],
    peers=Peers(torch=lambda torch, layer, params, x: child_in_torch(torch, params, "", x)),
    benchmark=Benchmark(matrix_products=2),
)
