import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer
from refnet.layers.checks import Shape, complaint
from refnet.layers.intake import as_numbers, own_float_type
from refnet.layers.registry import register


class AttentionCache(NamedTuple):
    weights: Tensor  # (..., queries, keys); each query's add up to 1
    q: Tensor
    k: Tensor
    v: Tensor


@register("attention")
class Attention(Layer):
    """softmax(scale * q @ kᵀ) @ v. The scale is 1 / sqrt(features) unless it is given.

    q: (..., queries, features). k: (..., keys, features). v: (..., keys, values).
    If `causal`, query i sees the keys up to i + query_offset.
    """

    def __init__(
        self, causal: bool = False, scale: float | None = None, query_offset: int = 0
    ) -> None:
        self.causal = checks.flag(self, "causal", causal)
        self.scale = None if scale is None else checks.number(self, "scale", scale)
        self.query_offset = checks.integer(self, "query_offset", query_offset, least=0)

    def forward(
        self, q: Any, k: Any, v: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, AttentionCache]:
        q = self.take_input(q, "q")
        k, v = self._take_like(q, k, "k"), self._take_like(q, v, "v")
        shape, keys = self.output_shape(q.shape, k.shape, v.shape), k.shape[-2]
        offset = min(self.query_offset, keys) if self.causal else None
        y, (weights,) = self.backend.attention_forward(*_batched(q, k, v), self._factor(q), offset)
        return y.reshape(shape), AttentionCache(weights.reshape(*shape[:-1], keys), q, k, v)

    def backward(self, dy: Any, cache: AttentionCache) -> Backward:
        self._check_cache(cache, AttentionCache)
        weights, q, k, v = cache
        dy = self.take_gradient(dy, self.output_shape(q.shape, k.shape, v.shape), q.dtype)
        dq, dk, dv = self.backend.attention_backward(
            *_batched(dy, q, k, v, weights), self._factor(q)
        )
        return (dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)), {}

    def _take_like(self, q: Tensor, value: Any, name: str) -> Tensor:
        array = as_numbers(self, name, value, self.backend)
        if (found := own_float_type(value, array)) is not None and found != q.dtype:
            expected = f"{q.dtype}, as q has. Write {name}.astype(np.{q.dtype})"
            raise TypeError(complaint(self, name, f"has dtype {found}", expected))
        return self.backend.asarray(array, q.dtype)

    def _factor(self, q: Tensor) -> float:
        return 1 / math.sqrt(q.shape[-1]) if self.scale is None else self.scale

    def output_shape(self, q: Shape, k: Shape, v: Shape) -> Shape:
        q = checks.matching(self, "q", q, ..., "queries", "features")
        if q[-1] == 0:
            raise ValueError(complaint(self, "q", f"has shape {q}", "at least one feature"))
        k = checks.matching(self, "k", k, *q[:-2], "keys", q[-1])
        v = checks.matching(self, "v", v, *k[:-1], "values")
        return (*q[:-1], v[-1])

    def flops(self, q: Shape, k: Shape, v: Shape) -> int:
        y = self.output_shape(q, k, v)
        scores = math.prod(y[:-1]) * k[-2]
        return math.prod(q) + scores * (2 * q[-1] + 4 + 2 * v[-1])


def _batched(*arrays: Tensor) -> list[Tensor]:
    return [x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in arrays]
