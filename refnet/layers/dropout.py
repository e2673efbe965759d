import math
from typing import Any, NamedTuple

import numpy as np

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.core.seeds import checked_seed, fresh_seed
from refnet.cpu.dropout import dropout_backward, dropout_forward


@cache_type
class DropoutCache(NamedTuple):
    seed: int | None  # the backward pass draws the mask again from it; None if nothing was dropped
    shape: Shape
    dtype: np.dtype


@register("dropout")
class Dropout(Layer):
    """In training, zeroes each element with probability p and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.fraction(self, "p", p)

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, DropoutCache]:
        x, seed = self.take_input(x), checked_seed(self, seed)
        if not checks.flag(self, "train", train) or self.p == 0:
            return x, DropoutCache(None, x.shape, x.dtype)
        seed = fresh_seed() if seed is None else seed
        y = self.backend.run(dropout_forward, x.reshape(-1), self.p, seed)
        return y.reshape(x.shape), DropoutCache(seed, x.shape, x.dtype)

    def backward(self, dy: Any, cache: DropoutCache) -> Backward:
        check_cache(self, cache, DropoutCache)
        dy = self.take_gradient(dy, cache.shape, cache.dtype)
        if cache.seed is None:
            return (dy,), {}
        dx = self.backend.run(dropout_backward, dy.reshape(-1), self.p, cache.seed)
        return (dx.reshape(cache.shape),), {}

    def output_shape(self, x: Shape) -> Shape:
        return checks.shape(self, "x", x)

    def flops(self, x: Shape) -> int:
        return math.prod(self.output_shape(x))
