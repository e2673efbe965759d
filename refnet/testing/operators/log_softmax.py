import numpy as np
import scipy

from refnet.layers.log_softmax import LogSoftmax
from refnet.testing.conventions import MASKED_ROW
from refnet.testing.operators.shared.logits import LOGITS, logit_bugs
from refnet.testing.operators.shared.statistics import lse_of_the_logits
from refnet.testing.spec import Docs, Example, OnnxNode, Outputs, Peers, Spec

SPEC = Spec(
    name="log_softmax",
    docs=Docs(pytorch="`F.log_softmax(x, axis)`", flops="4 an element"),
    inputs=LOGITS,
    outputs=Outputs(statistics={"lse": lse_of_the_logits}),
    conventions=[MASKED_ROW],
    known_bugs=logit_bugs(lambda layer, p: np.log(p)),
    examples=lambda rows, cols: [
        Example("last axis", [(rows, cols)]),
        Example("middle axis", [(2, rows, 5)], {"axis": 1}),
    ],
    peers=Peers(
        torch=lambda torch, layer, params, x: torch.log_softmax(x, layer.axis),
        scipy=lambda layer, x: scipy.special.log_softmax(x, layer.axis),
        to_onnx=lambda layer: OnnxNode("LogSoftmax", {"axis": layer.axis}),
        from_onnx={"LogSoftmax": lambda device, x, axis=-1: LogSoftmax(axis).on(device)(x)},
    ),
)
