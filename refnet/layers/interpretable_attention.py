import math
from typing import Any, NamedTuple

from refnet.layers import checks
from refnet.layers.attention import Attention, AttentionCache
from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape, complaint
from refnet.layers.initializers import Initializer, Seed, options_for_children
from refnet.layers.linear import Linear, LinearCache
from refnet.layers.registry import register


class InterpretableAttentionCache(NamedTuple):
    query: LinearCache
    key: LinearCache
    value: LinearCache
    attention: AttentionCache  # its weights are (batch, heads, queries, keys)
    out: LinearCache


@register("interpretable_attention")
class InterpretableMultiHeadAttention(Layer):
    """The Temporal Fusion Transformer's attention: the heads share their values, and are averaged.

        y = out(mean(attention(query[head](q), key[head](k), value(v))))

    So the heads' mean weights say how much each key counted. If `causal`, the queries stand for the
    last time steps of the keys, and each sees its own step and those before.

    q, y: (batch, queries, features). k, v: (batch, keys, features).
    """

    def __init__(
        self,
        features: int,
        heads: int = 1,
        causal: bool = False,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.features = checks.integer(self, "features", features, least=1)
        self.heads = checks.integer(self, "heads", heads, least=1)
        self.causal = checks.flag(self, "causal", causal)

        init = options_for_children(self, weight_init, bias_init, seed)
        self.query = Linear(features, heads * features, **init)
        self.key = Linear(features, heads * features, **init)
        self.value = Linear(features, features, **init)
        self.out = Linear(features, features, **init)

    def forward(
        self, q: Any, k: Any, v: Any, *, train: bool = False, seed: int | None = None
    ) -> tuple[Tensor, InterpretableAttentionCache]:
        q, k, v = self.take_input(q, "q"), self.take_input(k, "k"), self.take_input(v, "v")
        self.output_shape(q.shape, k.shape, v.shape)

        q, query = self.query.forward(q)
        k, key = self.key.forward(k)
        v, value = self.value.forward(v)
        by_head, attention = self._attention(q.shape[1], k.shape[1]).forward(
            self._separate_heads(q), self._separate_heads(k), self._copy_to_heads(v)
        )
        y, out = self.out.forward(self._sum_heads(by_head, 1 / self.heads))
        return y, InterpretableAttentionCache(query, key, value, attention, out)

    def backward(self, dy: Any, cache: InterpretableAttentionCache) -> Backward:
        self._check_cache(cache, InterpretableAttentionCache)
        dy = self.take_gradient(dy, cache.out.x.shape, cache.out.x.dtype)

        (dmean,), out = self.out.backward(dy, cache.out)
        dby_head = self._copy_to_heads(self.backend.scale(dmean, 1 / self.heads))
        attention = self._attention(*cache.attention.weights.shape[2:])
        (dq, dk, dv), _ = attention.backward(dby_head, cache.attention)
        (dv,), value = self.value.backward(self._sum_heads(dv), cache.value)
        (dk,), key = self.key.backward(self._join_heads(dk), cache.key)
        (dq,), query = self.query.backward(self._join_heads(dq), cache.query)
        return (dq, dk, dv), nested(query=query, key=key, value=value, out=out)

    def weights(self, cache: InterpretableAttentionCache) -> Tensor:
        """How much each key counted for each query, over all heads: (batch, queries, keys)."""
        self._check_cache(cache, InterpretableAttentionCache)
        return self._sum_heads(cache.attention.weights, 1 / self.heads)

    def _attention(self, queries: int, keys: int) -> Attention:
        """Made for each call, since the length of the history may change. It has no parameters."""
        attention = Attention(self.causal, query_offset=keys - queries if self.causal else 0)
        attention.backend = self.backend
        return attention

    def _separate_heads(self, x: Tensor) -> Tensor:
        """From (batch, time, heads * features) to (batch, heads, time, features)."""
        return self.backend.swap_axes(x.reshape(*x.shape[:2], self.heads, self.features))

    def _join_heads(self, x: Tensor) -> Tensor:
        batch, heads, time, features = x.shape
        return self.backend.swap_axes(x).reshape(batch, time, heads * features)

    def _copy_to_heads(self, x: Tensor) -> Tensor:
        """From (batch, time, features) to (batch, heads, time, features)."""
        batch, time, features = x.shape
        return self.backend.concatenate(*[x] * self.heads).reshape(
            batch, self.heads, time, features
        )

    def _sum_heads(self, x: Tensor, factor: float = 1.0) -> Tensor:
        batch, heads, time, width = x.shape
        total = self.backend.reduction_forward(x.reshape(batch, heads, time * width), "sum", factor)
        return total.reshape(batch, time, width)

    def output_shape(self, q: Shape, k: Shape, v: Shape) -> Shape:
        q = checks.matching(self, "q", q, "batch", "queries", self.features)
        k = checks.matching(self, "k", k, q[0], "keys", self.features)
        checks.matching(self, "v", v, *k)
        if self.causal and k[1] < q[1]:
            expected = f"a key for each of the {q[1]} queries, at least, since it is causal"
            raise ValueError(complaint(self, "k", f"has shape {k}", expected))
        return q

    def flops(self, q: Shape, k: Shape, v: Shape) -> int:
        y = self.output_shape(q, k, v)
        queries, keys = ((x[0], self.heads, *x[1:]) for x in (q, k))
        linear = self.query.flops(q) + self.key.flops(k) + self.value.flops(v) + self.out.flops(y)
        return linear + Attention().flops(queries, keys, keys) + math.prod(queries)
