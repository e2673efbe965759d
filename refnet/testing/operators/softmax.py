import scipy

from refnet.layers.softmax import Softmax
from refnet.testing.cases.families import softmax_cases
from refnet.testing.conventions import MASKED_ROW
from refnet.testing.operators.shared.logits import logit_bugs
from refnet.testing.operators.shared.statistics import lse_of_the_logits
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="softmax",
    docs=Docs(pytorch="`F.softmax(x, axis)`", caffe="`Softmax`", flops="4 an element"),
    examples=lambda rows, cols: [
        Example("last axis", [(rows, cols)]),
        Example("middle axis", [(2, rows, 5)], {"axis": 1}),
    ],
    cases=softmax_cases,
    conventions=[MASKED_ROW],
    sizes=ROWS_AND_WIDTH,
    statistics={"lse": lse_of_the_logits},
    known_bugs=logit_bugs(lambda layer, p: p),
    torch=lambda torch, layer, params, x: torch.softmax(x, layer.axis),
    scipy=lambda layer, x: scipy.special.softmax(x, layer.axis),
    to_onnx=lambda layer: OnnxNode("Softmax", {"axis": layer.axis}),
    from_onnx={"Softmax": lambda device, x, axis=-1: Softmax(axis).on(device)(x)},
)
