"""A layer with inputs to match, from a name and a shape."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refnet.cuda import to_device
from refnet.layers.attention import Attention
from refnet.layers.base import Layer
from refnet.layers.checks import Shape
from refnet.layers.cross_entropy import SoftmaxCrossEntropy
from refnet.layers.embedding import Embedding
from refnet.layers.quantile_loss import QuantileLoss
from refnet.layers.reduction import OPS
from refnet.layers.registry import LAYERS, create
from refnet.testing.examples import Labels

# One shape does not describe these layers' inputs.
WITHOUT_WORKLOAD = ("gate_add_norm", "variable_selection", "interpretable_attention", "tft")
_BUILT_IN = {name for name, cls in LAYERS.items() if cls.__module__.startswith("refnet.layers.")}
SUITE: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in sorted(_BUILT_IN - {"reduction", *WITHOUT_WORKLOAD})},
    **{f"reduction {op}": ("reduction", {"op": op, "axis": 1}) for op in OPS},
}
# The layers that multiply matrices, and about how many square ones a forward pass goes through.
MATRICES = {"linear": 1, "glu": 2, "attention": 2, "grn": 4, "lstm": 8}
# The layers that take sequences, and the longest into which they cut the rows of a 2-D shape.
STEPS = {"attention": 256, "lstm": 32}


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
    moving: int  # how many of the inputs, from the first, have a gradient

    def on_device(self) -> "Workload":
        dy = (to_device(self.dy[0]), None, None) if self.name == "lstm" else to_device(self.dy)
        inputs = tuple(map(to_device, self.inputs))
        return replace(self, layer=self.layer.on("cuda"), inputs=inputs, dy=dy)


def first_of(y: Any) -> Any:
    """An output, or its gradient, without the states that an LSTM adds."""
    return y[0] if isinstance(y, tuple) else y


def workload(
    name: str, shape: Shape, dtype: str, options: dict[str, Any], max_flops: float = math.inf
) -> Workload:
    """`shape` is the first input's, or an embedding's output's."""
    if name in WITHOUT_WORKLOAD:
        advice = "call it on your own inputs, inside refnet.emulator.profile()"
        raise ValueError(f"one shape does not describe the inputs of {name}; {advice}")
    if name in STEPS and len(shape) == 2:
        steps = math.gcd(shape[0], STEPS[name])
        shape = (shape[0] // steps, steps, shape[1])
    options = _options_for(name, shape) | options

    # Estimated before any weights are made, since they may be what is too large.
    depth = max(shape[-2:]) if name == "attention" else shape[-1]
    if (flops := 2 * MATRICES.get(name, 0) * math.prod(shape) * depth) > max_flops:
        raise ValueError(
            f"{name} needs {flops:,} operations at that size; the limit is {max_flops:,}"
        )
    layer = create(name, **options).astype(dtype)

    rng = np.random.default_rng(0)
    moving, fixed = _input_shapes(layer, shape)

    def draw(spec: Shape | Labels) -> np.ndarray:
        if isinstance(spec, Labels):
            return rng.integers(0, spec.classes, spec.shape)
        return np.asarray(rng.standard_normal(spec, np.float32), dtype)

    inputs = tuple(map(draw, moving + fixed))
    y: Any = layer.output_shape(*(x.shape for x in inputs))
    dy = (draw(y[0]), None, None) if name == "lstm" else draw(y)
    return Workload(name, layer, inputs, dy, len(moving))


def _options_for(name: str, shape: Shape) -> dict[str, Any]:
    """A size that the constructor needs is the last of the shape, unless it says otherwise here."""
    parameters = inspect.signature(LAYERS[name]).parameters if name in LAYERS else {}
    options: dict[str, Any] = {n: shape[-1] for n, p in parameters.items() if p.default is p.empty}
    special = {
        "seed": 0,
        "num_embeddings": math.prod(shape[:-1]),
        "quantiles": ((n + 0.5) / shape[-1] for n in range(shape[-1])),
    }
    return options | {option: value for option, value in special.items() if option in parameters}


def _input_shapes(layer: Layer, shape: Shape) -> tuple[list[Any], list[Any]]:
    """The inputs that have a gradient, and those that have none."""
    match layer:
        case SoftmaxCrossEntropy():
            layer.output_shape(shape)
            return [shape], [Labels(tuple(np.delete(shape, layer.axis)), shape[layer.axis])]
        case QuantileLoss():
            return [shape], [shape[:-1]]
        case Embedding():
            return [], [Labels(shape[:-1], layer.num_embeddings)]
        case Attention():
            return [shape] * 3, []
    context_dim = getattr(layer, "context_dim", None)
    return [shape, (*shape[:-1], context_dim)] if context_dim else [shape], []
