import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.cpu.rms_norm import rms_norm_backward, rms_norm_forward


@cache_type
class RMSNormCache(NamedTuple):
    x: Tensor
    weight: Tensor
    rrms: Tensor  # (rows, 1): the reciprocal of the root mean square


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
        shape = checks.ending_in(self, x.shape, self.normalized_shape)
        weight = self._param("weight").reshape(-1)
        y, (rrms,) = self.backend.run(
            rms_norm_forward, x.reshape(-1, weight.size), weight, self.eps
        )
        return y.reshape(shape), RMSNormCache(x, weight, rrms)

    def backward(self, dy: Any, cache: RMSNormCache) -> Backward:
        check_cache(self, cache, RMSNormCache)
        x, weight, rrms = cache
        dy = self.take_gradient(dy, self.output_shape(x.shape), x.dtype)
        dy_rows, x_rows = dy.reshape(-1, weight.size), x.reshape(-1, weight.size)
        dx, dweight = self.backend.run(rms_norm_backward, dy_rows, x_rows, weight, rrms)
        return (dx.reshape(x.shape),), {"weight": dweight.reshape(self.normalized_shape)}

    def output_shape(self, x: Shape) -> Shape:
        return checks.ending_in(self, x, self.normalized_shape)

    def flops(self, x: Shape) -> int:
        return 4 * math.prod(self.output_shape(x))
