import scipy

from refnet.layers.sigmoid import Sigmoid
from refnet.testing.conventions import NAN_SKIPPED, TAILS
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="sigmoid",
    docs=Docs(pytorch="`torch.sigmoid`", caffe="`Sigmoid`", flops="3 an element"),
    inputs=ACTIVATION,
    conventions=[TAILS, NAN_SKIPPED],
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.sigmoid(x),
        scipy=lambda layer, x: scipy.special.expit(x),
        to_onnx=lambda layer: OnnxNode("Sigmoid"),
        from_onnx={"Sigmoid": lambda device, x: Sigmoid().on(device)(x)},
    ),
)
