import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer
from refnet.layers.checks import Shape
from refnet.layers.registry import register


class RMSNormCache(NamedTuple):
    x: Tensor
    weight: Tensor
    rrms: Tensor  # (rows, 1)


@register("rms_norm")
class RMSNorm(Layer):
    """x / sqrt(mean(x²) + eps) * weight, over the trailing `normalized_shape`."""

    def __init__(self, normalized_shape: int | Iterable[int], eps: float = 1e-6) -> None:
        self.normalized_shape = checks.normalized_shape(self, normalized_shape)
        self.eps = checks.not_negative(self, "eps", eps)
        self.params = {"weight": np.ones(self.normalized_shape, "float32")}

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, RMSNormCache]:
        x = self.take_input(x)
        shape = self.output_shape(x.shape)
        weight = self.params["weight"].reshape(-1)
        y, (rrms,) = self.backend.rms_norm_forward(self._rows(x), weight, self.eps)
        return y.reshape(shape), RMSNormCache(x, weight, rrms)

    def backward(self, dy: Any, cache: RMSNormCache) -> Backward:
        self._check_cache(cache, RMSNormCache)
        x, weight, rrms = cache
        dy = self.take_gradient(dy, self.output_shape(x.shape), x.dtype)
        dx, dweight = self.backend.rms_norm_backward(self._rows(dy), self._rows(x), weight, rrms)
        return (dx.reshape(x.shape),), {"weight": dweight.reshape(self.normalized_shape)}

    def _rows(self, array: Tensor) -> Tensor:
        return array.reshape(-1, math.prod(self.normalized_shape))

    def output_shape(self, x: Shape) -> Shape:
        return checks.ending_in(self, x, self.normalized_shape)

    def flops(self, x: Shape) -> int:
        return 4 * math.prod(self.output_shape(x))
