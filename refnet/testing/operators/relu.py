from refnet.layers.relu import ReLU
from refnet.testing.cases.families import activation_cases
from refnet.testing.conventions import KINK, NAN_SKIPPED
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="relu",
    docs=Docs(pytorch="`F.relu`", caffe="`ReLU`", flops="1 an element"),
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    cases=activation_cases,
    sizes=ROWS_AND_WIDTH,
    conventions=[NAN_SKIPPED, KINK],
    torch=lambda torch, layer, params, x: torch.relu(x),
    to_onnx=lambda layer: OnnxNode("Relu"),
    from_onnx={"Relu": lambda device, x: ReLU().on(device)(x)},
)
