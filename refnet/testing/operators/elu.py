from refnet.layers.elu import ELU
from refnet.testing.cases.families import activation_cases
from refnet.testing.conventions import KINK, NAN_SKIPPED, TAILS
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="elu",
    docs=Docs(pytorch="`F.elu`", caffe="`ELU`", flops="2 an element"),
    examples=lambda rows, cols: [Example("", [(2, rows, 5)], {"alpha": 0.7})],
    cases=activation_cases,
    sizes=ROWS_AND_WIDTH,
    conventions=[TAILS, NAN_SKIPPED, KINK],
    torch=lambda torch, layer, params, x: torch.nn.functional.elu(x, layer.alpha),
    to_onnx=lambda layer: OnnxNode("Elu", {"alpha": layer.alpha}),
    from_onnx={"Elu": lambda device, x, alpha=1.0: ELU(alpha).on(device)(x)},
)
