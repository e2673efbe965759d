"""One named input, with all that a candidate is called with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.testing.numerics.precision import is_float

STRIDED_LAYOUTS = ("transposed", "padded", "stepped")


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """`forward(*case.arguments)` and `backward(case.dy, *case.arguments)` make its two calls."""

    layer: Any  # a name, an Op, or any other layer
    name: str
    kind: str
    width: int  # the length of a row, or of the longest sum
    dtype: np.dtype
    options: dict[str, Any]  # for the constructor, sizes included
    inputs: tuple[Any, ...]
    params: dict[str, np.ndarray]
    dy: Any  # None where only the forward pass is judged
    seed: int | None = None  # for dropout
    tags: tuple[str, ...] = ()  # other kinds that it belongs to
    layout: str = "contiguous"
    repeats: int = 1  # the inputs are this many copies of `inputs`, one below the other
    asked: dict[str, Any] = field(default_factory=dict)  # the options given to list_cases
    draw: int = 0  # the seed given to list_cases
    sizes: dict[str, int] = field(default_factory=dict)  # by name, such as "rows" and "width"
    outputs: tuple[str, ...] = ()  # what the forward pass returns, if not the layer's output alone
    # The other keywords that list_cases was given. An export does not keep them.
    listed_with: dict[str, Any] = field(default_factory=dict)
    # These come from the layer's spec, which describes them.
    layer_class: type[Layer] | None = None  # if it is not the class in the registry
    counters: Sequence[int] = ()
    in_training: bool = False
    earlier: "Case | None" = None  # The candidate is first called on this, in the same buffers.

    def __repr__(self) -> str:
        return self.name

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Fresh copies of the inputs, in the case's memory layout, and then of the parameters."""
        inputs = (
            int(x) if i in self.counters else self.laid_out(x) for i, x in enumerate(self.inputs)
        )
        return (*inputs, *(param.copy() for param in self.params.values()))

    @property
    def size(self) -> int:
        """The number of elements in all the inputs."""
        return self.repeats * sum(x.size for x in self.inputs if x is not None)

    @property
    def mode(self) -> dict[str, Any]:
        """The keywords with which the reference is called."""
        return {"train": True} if self.in_training else {}

    def build(self) -> Any:
        """The layer, in float64, with the case's parameters."""
        layer = build_layer(self.layer, self.options, self.layer_class).astype(np.float64)
        if self.params:  # A layer that was given as an object may keep its own.
            layer.load_params({name: p.astype(np.float64) for name, p in self.params.items()})
        return layer

    def laid_out(self, x: Any) -> Any:
        """A copy of an input or of dy, in the case's memory layout."""
        if x is None:
            return None
        if self.repeats > 1:
            return np.tile(x, (self.repeats, *[1] * (x.ndim - 1)))
        if self.layout == "contiguous" or x.ndim == 0:
            return x.copy()
        if self.layout == "transposed":
            return x.copy(order="F")
        # Code that ignores the strides reads the gaps, and gets NaN or a wrong label.
        *lead, n = x.shape
        backing = np.full((*lead, 2 * n + 1), np.nan if is_float(x) else 0, x.dtype)
        view = backing[..., 1 : n + 1] if self.layout == "padded" else backing[..., 1::2]
        view[...] = x
        return view


def build_layer(layer: Any, options: dict[str, Any], layer_class: type[Layer] | None) -> Any:
    """A layer as it is, or a new layer of this name."""
    return layer if isinstance(layer, Layer) else (layer_class or LAYERS[layer])(**options)
