from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward
from refnet.core.registry import register
from refnet.cpu.avg_pool2d import avg_pool2d_backward, avg_pool2d_forward
from refnet.layers.pool2d_base import Pool2d, as_planes


@cache_type
class AvgPool2dCache(NamedTuple):
    shape: Shape  # of x
    dtype: np.dtype


@register("avg_pool2d")
class AvgPool2d(Pool2d):
    """The mean of each window. With `count_include_pad`, the padding counts as zeros.

    x: (batch, channels, height, width), or one image without the batch axis.
    A size is one integer or a pair, (height, width). The stride is by default the kernel_size.
    """

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = checks.flag(self, "count_include_pad", count_include_pad)

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, AvgPool2dCache]:
        x = self.take_input(x)
        rows, cols = self._windows(x.shape)
        y = self.backend.run(avg_pool2d_forward, as_planes(x), rows, cols, self.count_include_pad)
        cache = AvgPool2dCache(x.shape, x.dtype)
        return y.reshape(self.output_shape(x.shape)), cache

    def backward(self, dy: Any, cache: AvgPool2dCache) -> Backward:
        check_cache(self, cache, AvgPool2dCache)
        dy = as_planes(self.take_gradient(dy, self.output_shape(cache.shape), cache.dtype))
        rows, cols = self._windows(cache.shape)
        dx = self.backend.run(avg_pool2d_backward, dy, rows, cols, self.count_include_pad)
        return (dx.reshape(cache.shape),), {}
