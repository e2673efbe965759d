import numpy as np
import scipy

from refnet.layers.log_softmax import LogSoftmax
from refnet.testing.cases.families import softmax_cases
from refnet.testing.conventions import MASKED_ROW
from refnet.testing.operators.shared.logits import logit_bugs
from refnet.testing.operators.shared.statistics import lse_of_the_logits
from refnet.testing.sizes import ROWS_AND_WIDTH
from refnet.testing.spec import Docs, Example, OnnxNode, Spec

SPEC = Spec(
    name="log_softmax",
    docs=Docs(pytorch="`F.log_softmax(x, axis)`", flops="4 an element"),
    examples=lambda rows, cols: [
        Example("last axis", [(rows, cols)]),
        Example("middle axis", [(2, rows, 5)], {"axis": 1}),
    ],
    cases=softmax_cases,
    conventions=[MASKED_ROW],
    sizes=ROWS_AND_WIDTH,
    statistics={"lse": lse_of_the_logits},
    known_bugs=logit_bugs(lambda layer, p: np.log(p)),
    torch=lambda torch, layer, params, x: torch.log_softmax(x, layer.axis),
    scipy=lambda layer, x: scipy.special.log_softmax(x, layer.axis),
    to_onnx=lambda layer: OnnxNode("LogSoftmax", {"axis": layer.axis}),
    from_onnx={"LogSoftmax": lambda device, x, axis=-1: LogSoftmax(axis).on(device)(x)},
)
