"""What the element-wise activations share."""

import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer
from refnet.layers.checks import Shape


class ActivationCache(NamedTuple):
    x: Tensor


class Activation(Layer):
    _flops_per_element = 1

    def _apply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _pull_back(self, dy: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, ActivationCache]:
        x = self.take_input(x)
        return self._apply(x.reshape(-1)).reshape(x.shape), ActivationCache(x)

    def backward(self, dy: Any, cache: ActivationCache) -> Backward:
        self._check_cache(cache, ActivationCache)
        x = cache.x
        dy = self.take_gradient(dy, x.shape, x.dtype)
        return (self._pull_back(dy.reshape(-1), x.reshape(-1)).reshape(x.shape),), {}

    def output_shape(self, x: Shape) -> Shape:
        return checks.shape(self, "x", x)

    def flops(self, x: Shape) -> int:
        return self._flops_per_element * math.prod(self.output_shape(x))
