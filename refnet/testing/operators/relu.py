from refnet.layers.relu import ReLU
from refnet.testing.conventions import KINK, NAN_SKIPPED
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="relu",
    docs=Docs(pytorch="`F.relu`", caffe="`ReLU`", flops="1 an element"),
    inputs=ACTIVATION,
    conventions=[NAN_SKIPPED, KINK],
    examples=lambda rows, cols: [Example("", [(2, rows, 5)])],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.relu(x),
        to_onnx=lambda layer: OnnxNode("Relu"),
        from_onnx={"Relu": lambda device, x: ReLU().on(device)(x)},
    ),
)
