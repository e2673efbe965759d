import scipy

from refnet.layers.sigmoid import Sigmoid
from refnet.testing.cases.families import activation_cases
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="sigmoid",
    docs=Docs(pytorch="`torch.sigmoid`", caffe="`Sigmoid`", flops="3 an element"),
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    cases=activation_cases,
    sizes=ROWS_AND_WIDTH,
    conventions=[TAILS, NAN_SKIPPED],
    torch=lambda torch, layer, params, x: torch.sigmoid(x),
    scipy=lambda layer, x: scipy.special.expit(x),
    to_onnx=lambda layer: OnnxNode("Sigmoid"),
    from_onnx={"Sigmoid": lambda device, x: Sigmoid().on(device)(x)},
)
