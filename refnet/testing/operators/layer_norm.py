from typing import Any

import numpy as np

from refnet.layers.layer_norm import LayerNorm
from refnet.testing.operators.shared.norms import NORM, norm_bugs
from refnet.testing.operators.shared.statistics import one_for_each_row
from refnet.testing.spec import Docs, Example, OnnxNode, Outputs, Peers, Spec


def in_torch(torch: Any, layer: LayerNorm, params: dict[str, Any], x: Any) -> Any:
    shape = x.shape[-len(layer.normalized_shape) :]
    return torch.nn.functional.layer_norm(x, shape, *params.values(), eps=layer.eps)


def from_onnx(
    device: str, x: Any, weight: Any, bias: Any, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    layer = LayerNorm(x.shape[axis:], epsilon)
    layer.load_params({"weight": weight, "bias": bias})
    return layer.on(device)(x)


SPEC = Spec(
    name="layer_norm",
    docs=Docs(pytorch="`nn.LayerNorm`", flops="5 an element, +2 if affine"),
    parameter_count=lambda options: 2 * np.prod(options.normalized_shape),
    inputs=NORM,
    outputs=Outputs(
        statistics={"mean": one_for_each_row("mean"), "rstd": one_for_each_row("rstd")}
    ),
    known_bugs=norm_bugs(subtracts_mean=True),
    examples=lambda rows, cols: [
        Example("affine", [(rows, cols)], {"normalized_shape": cols}),
        Example("two axes", [(2, rows, 5)], {"normalized_shape": (rows, 5), "affine": False}),
    ],
    peers=Peers(
        torch=in_torch,
        to_onnx=lambda layer: OnnxNode("LayerNormalization", {"epsilon": layer.eps}),
        from_onnx={"LayerNormalization": from_onnx},
    ),
)
