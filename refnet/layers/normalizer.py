"""What softmax and log-softmax share: they normalise along one axis, and need only y to go back."""

import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer
from refnet.layers.checks import Shape


class NormalizerCache(NamedTuple):
    y: Tensor


class Normalizer(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = checks.integer(self, "axis", axis)

    def _apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _pull_back(self, dy: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, NormalizerCache]:
        x = self.take_input(x)
        y = self._apply(x.reshape(self._fold(x.shape))).reshape(x.shape)
        return y, NormalizerCache(y)

    def backward(self, dy: Any, cache: NormalizerCache) -> Backward:
        self._check_cache(cache, NormalizerCache)
        y, folded = cache.y, self._fold(cache.y.shape)
        dy = self.take_gradient(dy, y.shape, y.dtype)
        return (self._pull_back(dy.reshape(folded), y.reshape(folded)).reshape(y.shape),), {}

    def _fold(self, shape: Shape) -> Shape:
        axis = checks.axis_of(self, "axis", self.axis, shape)
        return checks.fold(shape, axis, axis)

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        self._fold(x)
        return x

    def flops(self, x: Shape) -> int:
        return 4 * math.prod(self.output_shape(x))
