"""What softmax and log-softmax share: an axis, and a backward pass that needs only y."""

import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward, Layer


@cache_type
class SoftmaxCache(NamedTuple):
    y: Tensor


class SoftmaxBase(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = checks.integer(self, "axis", axis)

    def _forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _backward(self, dy: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, SoftmaxCache]:
        x = self.take_input(x)
        y = self._forward(x.reshape(self._fold(x.shape))).reshape(x.shape)
        return y, SoftmaxCache(y)

    def backward(self, dy: Any, cache: SoftmaxCache) -> Backward:
        check_cache(self, cache, SoftmaxCache)
        y, folded = cache.y, self._fold(cache.y.shape)
        dy = self.take_gradient(dy, y.shape, y.dtype)
        return (self._backward(dy.reshape(folded), y.reshape(folded)).reshape(y.shape),), {}

    def _fold(self, shape: Shape) -> Shape:
        axis = checks.axis_of(self, "axis", self.axis, shape)
        return checks.fold(shape, axis, axis)

    def output_shape(self, x: Shape) -> Shape:
        x = checks.shape(self, "x", x)
        self._fold(x)
        return x

    def flops(self, x: Shape) -> int:
        return 4 * math.prod(self.output_shape(x))
