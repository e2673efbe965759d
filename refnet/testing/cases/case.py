"""One named input, with all that a candidate is called with."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refnet.layers.registry import create

STRIDED_LAYOUTS = ("transposed", "padded", "stepped")


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """`forward(*case.arguments)` and `backward(case.dy, *case.arguments)` make its two calls."""

    layer: str  # in the registry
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
    asked: dict[str, Any] = field(default_factory=dict)  # list_cases's options
    draw: int = 0  # and its seed

    def __repr__(self) -> str:
        return self.name

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Fresh copies of the inputs, in the case's memory layout, and then of the parameters."""
        return (*map(self.laid_out, self.inputs), *(param.copy() for param in self.params.values()))

    @property
    def size(self) -> int:
        return self.repeats * sum(x.size for x in self.inputs if x is not None)

    def build(self) -> Any:
        """The layer, in float64, with the case's parameters."""
        layer = create(self.layer, **self.options).astype(np.float64)
        layer.load_params({name: param.astype(np.float64) for name, param in self.params.items()})
        return layer

    def laid_out(self, x: Any) -> Any:
        if x is None:
            return None
        if self.repeats > 1:
            return np.tile(x, (self.repeats, *[1] * (x.ndim - 1)))
        if self.layout == "contiguous" or x.ndim == 0:
            return x.copy()
        if self.layout == "transposed":
            return x.copy(order="F")
        # Whoever reads the gaps gets NaN, or a wrong label.
        *lead, n = x.shape
        backing = np.full((*lead, 2 * n + 1), 0 if x.dtype.kind == "i" else np.nan, x.dtype)
        view = backing[..., 1 : n + 1] if self.layout == "padded" else backing[..., 1::2]
        view[...] = x
        return view
