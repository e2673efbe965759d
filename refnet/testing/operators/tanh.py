from refnet.layers.tanh import Tanh
from refnet.testing.cases.families import activation_cases
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="tanh",
    docs=Docs(pytorch="`torch.tanh`", caffe="`TanH`", flops="1 an element"),
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    cases=activation_cases,
    sizes=ROWS_AND_WIDTH,
    conventions=[TAILS, NAN_SKIPPED],
    torch=lambda torch, layer, params, x: torch.tanh(x),
    to_onnx=lambda layer: OnnxNode("Tanh"),
    from_onnx={"Tanh": lambda device, x: Tanh().on(device)(x)},
)
