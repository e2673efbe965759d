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
from refnet.cpu.layer_norm import layer_norm_backward, layer_norm_forward


@cache_type
class LayerNormCache(NamedTuple):
    x: Tensor
    weight: Tensor | None
    mean: Tensor  # these three are (rows, 1)
    residue: Tensor  # the mean's rounding error: the true mean is mean + residue
    rstd: Tensor  # the reciprocal of the standard deviation


@register("layer_norm")
class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the trailing `normalized_shape`."""

    def __init__(
        self, normalized_shape: int | Iterable[int], eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.normalized_shape = shape = checks.normalized_shape(self, normalized_shape)
        self.eps = checks.not_negative(self, "eps", eps)
        self.affine = checks.flag(self, "affine", affine)
        if affine:
            self.params = {"weight": np.ones(shape, "float32"), "bias": np.zeros(shape, "float32")}

    def forward(
        self, x: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, LayerNormCache]:
        x = self.take_input(x)
        shape = self.output_shape(x.shape)
        weight = bias = None
        if self.affine:
            weight, bias = self._param("weight").reshape(-1), self._param("bias").reshape(-1)
        y, statistics = self.backend.run(layer_norm_forward, self._rows(x), weight, bias, self.eps)
        return y.reshape(shape), LayerNormCache(x, weight, *statistics)

    def backward(self, dy: Any, cache: LayerNormCache) -> Backward:
        check_cache(self, cache, LayerNormCache)
        x, weight, *statistics = cache
        dy = self.take_gradient(dy, self.output_shape(x.shape), x.dtype)
        dx, dweight, dbias = self.backend.run(
            layer_norm_backward, self._rows(dy), self._rows(x), weight, tuple(statistics)
        )
        grads = {}
        if dweight is not None and dbias is not None:
            shape = self.normalized_shape
            grads = {"weight": dweight.reshape(shape), "bias": dbias.reshape(shape)}
        return (dx.reshape(x.shape),), grads

    def _rows(self, array: Tensor) -> Tensor:
        return array.reshape(-1, math.prod(self.normalized_shape))

    def output_shape(self, x: Shape) -> Shape:
        return checks.ending_in(self, x, self.normalized_shape)

    def flops(self, x: Shape) -> int:
        return (7 if self.affine else 5) * math.prod(self.output_shape(x))
