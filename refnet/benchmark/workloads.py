"""A layer with inputs to match, from a name and a shape."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refnet.cuda import to_device
from refnet.layers.base import Layer
from refnet.layers.checks import Shape
from refnet.layers.cross_entropy import SoftmaxCrossEntropy
from refnet.layers.reduction import OPS
from refnet.layers.registry import LAYERS, create

_PLAIN = ("softmax", "log_softmax", "softmax_cross_entropy", "layer_norm", "relu", "elu", "sigmoid")
SUITE: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in (*_PLAIN, "tanh", "dropout", "linear", "glu", "grn")},
    **{f"reduction {op}": ("reduction", {"op": op, "axis": 1}) for op in OPS},
}
MATRICES = {"linear": 1, "glu": 2, "grn": 4}  # how many products a forward pass has


def sweep(label: str, place: str) -> list[Shape]:
    """On a GPU every input of a memory-bound layer has 256 MB or more, far beyond its cache."""
    if place == "emulator":
        return [(8, 64)]
    if label in MATRICES:
        return [(1024, 1024), (4096, 4096)] if place == "gpu" else [(1024, 256)]
    if place == "gpu":
        return [(524_288, 128), (16_384, 4096), (8192, 32_768)]
    return [(32_768, 32), (4096, 1024)]


@dataclass(frozen=True)
class Workload:
    name: str
    layer: Layer
    inputs: tuple[Any, ...]
    dy: Any

    def on_device(self) -> "Workload":
        inputs = tuple(map(to_device, self.inputs))
        return replace(self, layer=self.layer.on("cuda"), inputs=inputs, dy=to_device(self.dy))


def workload(
    name: str, shape: Shape, dtype: str, options: dict[str, Any], max_flops: float = math.inf
) -> Workload:
    """Sizes that the constructor needs, and `options` does not give, are the input's last."""
    parameters = inspect.signature(LAYERS[name]).parameters if name in LAYERS else {}
    sizes = {
        n: shape[-1] for n, p in parameters.items() if p.default is p.empty and n not in options
    }
    # Estimated before any weights are made, since they may be what is too large.
    if (
        flops := 2 * MATRICES.get(name, 0) * math.prod(shape) * max([0, *sizes.values()])
    ) > max_flops:
        raise ValueError(
            f"{name} needs {flops:,} operations at that size; the limit is {max_flops:,}"
        )
    seed = {"seed": 0} if "seed" in parameters else {}
    layer = create(name, **sizes | seed | options).astype(dtype)

    rng = np.random.default_rng(0)

    def normal(shape: Shape) -> np.ndarray:
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)

    inputs = [normal(shape)]
    if isinstance(layer, SoftmaxCrossEntropy):
        layer.output_shape(shape)
        inputs.append(rng.integers(0, shape[layer.axis], tuple(np.delete(shape, layer.axis))))
    elif context_dim := options.get("context_dim"):
        inputs.append(normal((*shape[:-1], context_dim)))
    dy = normal(layer.output_shape(*(x.shape for x in inputs)))
    return Workload(name, layer, tuple(inputs), dy)
