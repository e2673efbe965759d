from refnet.layers.silu import SiLU
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="silu",
    docs=Docs(pytorch="`F.silu`", flops="4 an element"),
    inputs=ACTIVATION,
    conventions=[TAILS, NAN_SKIPPED],
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.nn.functional.silu(x),
        to_onnx=lambda layer: OnnxNode("Swish"),
        from_onnx={"Swish": lambda device, x, alpha: SiLU().on(device)(x)},
    ),
)
