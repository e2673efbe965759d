from refnet.layers.elu import ELU
from refnet.testing.conventions import KINK, NAN_SKIPPED, TAILS
from refnet.testing.operators.shared.rows import ACTIVATION
from refnet.testing.spec import Docs, Example, OnnxNode, Peers, Spec

SPEC = Spec(
    name="elu",
    docs=Docs(pytorch="`F.elu`", caffe="`ELU`", flops="2 an element"),
    inputs=ACTIVATION,
    conventions=[TAILS, NAN_SKIPPED, KINK],
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"alpha": 0.7})],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.nn.functional.elu(x, layer.alpha),
        to_onnx=lambda layer: OnnxNode("Elu", {"alpha": layer.alpha}),
        from_onnx={"Elu": lambda device, x, alpha=1.0: ELU(alpha).on(device)(x)},
    ),
)
