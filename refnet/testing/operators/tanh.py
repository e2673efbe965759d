from refnet.layers.tanh import Tanh
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="tanh",
    docs=Docs(pytorch="`torch.tanh`", caffe="`TanH`", flops="1 an element"),
    inputs=ACTIVATION,
    conventions=[TAILS, NAN_SKIPPED],
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.tanh(x),
        to_onnx=lambda layer: OnnxNode("Tanh"),
        from_onnx={"Tanh": lambda device, x: Tanh().on(device)(x)},
    ),
)
