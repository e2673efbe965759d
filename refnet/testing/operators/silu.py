from refnet.layers.silu import SiLU
from refnet.testing.cases.families import activation_cases
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="silu",
    docs=Docs(pytorch="`F.silu`", flops="4 an element"),
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    cases=activation_cases,
    sizes=ROWS_AND_WIDTH,
    conventions=[TAILS, NAN_SKIPPED],
    torch=lambda torch, layer, params, x: torch.nn.functional.silu(x),
    to_onnx=lambda layer: OnnxNode("Swish"),
    from_onnx={"Swish": lambda device, x, alpha: SiLU().on(device)(x)},
)
