from typing import Any

import numpy as np

from refnet.layers.rms_norm import RMSNorm
from refnet.testing.operators.shared.norms import NORM, norm_bugs
from refnet.testing.operators.shared.statistics import one_for_each_row
from refnet.testing.spec import Docs, Example, OnnxNode, Outputs, Peers, Spec


def in_torch(torch: Any, layer: RMSNorm, params: dict[str, Any], x: Any) -> Any:
    return torch.nn.functional.rms_norm(x, params["weight"].shape, params["weight"], layer.eps)


def from_onnx(device: str, x: Any, weight: Any, axis: int = -1, epsilon: float = 1e-5) -> Any:
    layer = RMSNorm(x.shape[axis:], epsilon)
    layer.load_params({"weight": weight})
    return layer.on(device)(x)


SPEC = Spec(
    name="rms_norm",
    docs=Docs(pytorch="`nn.RMSNorm`, whose default `eps` differs", flops="4 an element"),
    parameter_count=lambda options: np.prod(options.normalized_shape),
    inputs=NORM,
    outputs=Outputs(statistics={"rstd": one_for_each_row("rrms")}),
    known_bugs=norm_bugs(subtracts_mean=False),
    examples=lambda rows, cols: [Example("", [(rows, cols)], {"normalized_shape": cols})],
    peers=Peers(
        torch=in_torch,
        to_onnx=lambda layer: OnnxNode("RMSNormalization", {"epsilon": layer.eps}),
        from_onnx={"RMSNormalization": from_onnx},
    ),
)
