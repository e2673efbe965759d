"""What the element-wise activations share."""

import math
from typing import Any, NamedTuple

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward, Layer


@cache_type
class ActivationCache(NamedTuple):
    x: Tensor


class Activation(Layer):
    _flops_per_element = 1

    def _forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _backward(self, dy: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, ActivationCache]:
        x = self.take_input(x)
        return self._forward(x.reshape(-1)).reshape(x.shape), ActivationCache(x)

    def backward(self, dy: Any, cache: ActivationCache) -> Backward:
        check_cache(self, cache, ActivationCache)
        x = cache.x
        dy = self.take_gradient(dy, x.shape, x.dtype)
        return (self._backward(dy.reshape(-1), x.reshape(-1)).reshape(x.shape),), {}

    def output_shape(self, x: Shape) -> Shape:
        return checks.shape(self, "x", x)

    def flops(self, x: Shape) -> int:
        return self._flops_per_element * math.prod(self.output_shape(x))
