from typing import Any, NamedTuple

import numpy as np

from refnet.core.backends import Tensor
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import Shape
from refnet.core.layer import Backward
from refnet.core.registry import register
from refnet.cpu.max_pool2d import max_pool2d_backward, max_pool2d_forward
from refnet.layers.pool2d_base import Pool2d, as_planes


@cache_type
class MaxPool2dCache(NamedTuple):
    argmax: Tensor  # (planes, out height, out width): the winning tap, counted along the rows
    shape: Shape  # of x
    dtype: np.dtype


@register("max_pool2d")
class MaxPool2d(Pool2d):
    """The maximum of each window. The padding never wins, and of equal values the first does.

    x: (batch, channels, height, width), or one image without the batch axis.
    A size is one integer or a pair, (height, width). The stride is by default the kernel_size.
    """

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, MaxPool2dCache]:
        x = self.take_input(x)
        shape = self.output_shape(x.shape)
        y, (argmax,) = self.backend.run(max_pool2d_forward, as_planes(x), *self._windows(x.shape))
        return y.reshape(shape), MaxPool2dCache(argmax, x.shape, x.dtype)

    def backward(self, dy: Any, cache: MaxPool2dCache) -> Backward:
        check_cache(self, cache, MaxPool2dCache)
        argmax, shape, dtype = cache
        dy = self.take_gradient(dy, self.output_shape(shape), dtype)
        dx = self.backend.run(max_pool2d_backward, as_planes(dy), argmax, *self._windows(shape))
        return (dx.reshape(shape),), {}
