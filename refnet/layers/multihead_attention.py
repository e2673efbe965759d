from typing import Any

from refnet.core import checks
from refnet.core.backends import Tensor
from refnet.core.checks import Shape, error_message
from refnet.core.initializers import Initializer, Seed, options_for_children
from refnet.core.layer import Backward, Layer
from refnet.core.registry import register
from refnet.core.tape import Tape, TapeCache
from refnet.core.variable import Variable
from refnet.cpu.linear import linear_backward, linear_forward
from refnet.layers.attention import Attention
from refnet.layers.linear import Linear, LinearCache


@register("multihead_attention")
class MultiheadAttention(Layer):
    """Multi-head attention (Vaswani et al., 2017), as PyTorch's with `batch_first=True`.

    The inputs are projected, and their features divided among the heads. Each head attends by
    itself, and `out_proj` mixes the results. `in_proj_weight` holds the three projections, one
    below the other: those of the query, the key and the value.

    query, y: (batch, queries, embed_dim). key, value: (batch, keys, embed_dim). The key is the
    query unless it is given, and the value is the key. In the mask, True means "may attend".
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        causal: bool = False,
        *,
        weight_init: Initializer = "xavier",
        bias_init: Initializer = 0.0,
        seed: Seed = None,
    ) -> None:
        self.embed_dim = checks.integer(self, "embed_dim", embed_dim, least=1)
        self.num_heads = checks.integer(self, "num_heads", num_heads, least=1)
        self.causal = checks.flag(self, "causal", causal)
        if embed_dim % num_heads:
            expected = f"a multiple of num_heads, {num_heads}"
            raise ValueError(error_message(self, "embed_dim", f"is {embed_dim}", expected))

        init = options_for_children(self, weight_init, bias_init, seed)
        stacked = Linear(embed_dim, 3 * embed_dim, **init).params
        self.params = {f"in_proj_{name}": param for name, param in stacked.items()}
        self.in_proj = _Projection()
        self.attention = Attention(causal)
        self.out_proj = Linear(embed_dim, embed_dim, **init)

    def forward(
        self,
        query: Any,
        key: Any = None,
        value: Any = None,
        mask: Any = None,
        *,
        train: bool = False,
        seed: int | None = None,
    ) -> tuple[Tensor, TapeCache]:
        tape = Tape(self, train, seed)
        query = tape.input(query, "query")
        # `backward` returns an entry for each argument, up to the last one that was given.
        if key is not None or value is not None or mask is not None:
            key = tape.input(key, "key")
        if value is not None or mask is not None:
            value = tape.input(value, "value")
        if mask is not None:
            mask = tape.labels(mask, "mask")
        self.output_shape(*checks.shapes_of(query, key, value, mask))

        weight, bias = tape.param("in_proj_weight"), tape.param("in_proj_bias")
        thirds = [self.embed_dim] * 3
        if key is None and value is None:  # Self-attention takes one matrix product for all three.
            q, k, v = self.in_proj(query, weight, bias).split(thirds, axis=-1)
        else:
            key = query if key is None else key
            inputs = query, key, key if value is None else value
            q, k, v = map(self.in_proj, inputs, weight.split(thirds), bias.split(thirds))

        heads = self.attention(*map(self._separate_heads, (q, k, v)), mask)
        return tape.finish(self.out_proj(heads.swapaxes(-3, -2).reshape(query.shape)))

    def _separate_heads(self, x: Variable) -> Variable:
        return x.reshape(*x.shape[:-1], *self._per_head()).swapaxes(-3, -2)

    def _per_head(self) -> tuple[int, int]:
        return self.num_heads, self.embed_dim // self.num_heads

    def _shape_in_heads(self, x: Shape) -> Shape:
        """From (batch, time, embed_dim) to (batch, heads, time, features)."""
        heads, features = self._per_head()
        return (*x[:-2], heads, x[-2], features)

    def output_shape(
        self,
        query: Shape,
        key: Shape | None = None,
        value: Shape | None = None,
        mask: Shape | None = None,
    ) -> Shape:
        query = checks.matching(self, "query", query, ..., "queries", self.embed_dim)
        key = query if key is None else key
        key = checks.matching(self, "key", key, *query[:-2], "keys", self.embed_dim)
        checks.matching(self, "value", key if value is None else value, *key)
        if mask is not None:
            q, k = map(self._shape_in_heads, (query, key))
            # Broadcasting would take the first axis of (batch, queries, keys) for the heads.
            if 2 < len(mask := checks.shape(self, "mask", mask)) < len(q):
                expected = "(queries, keys), or an axis for the heads: (batch, 1, queries, keys)"
                raise ValueError(error_message(self, "mask", f"has shape {mask}", expected))
            self.attention.output_shape(q, k, k, mask)
        return query

    def flops(
        self,
        query: Shape,
        key: Shape | None = None,
        value: Shape | None = None,
        mask: Shape | None = None,
    ) -> int:
        query = self.output_shape(query, key, value, mask)
        key = query if key is None else key
        q, k = map(self._shape_in_heads, (query, key))
        projections = 2 * self.out_proj.flops(query) + 2 * self.out_proj.flops(key)
        return projections + self.attention.flops(q, k, k)


class _Projection(Layer):
    """A linear layer whose weight and bias are inputs, so that they can be parts of a parameter."""

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, **mode: Any
    ) -> tuple[Tensor, LinearCache]:
        y = self.backend.run(linear_forward, x.reshape(-1, x.shape[-1]), weight, bias)
        return y.reshape(*x.shape[:-1], weight.shape[0]), LinearCache(x, weight)

    def backward(self, dy: Tensor, cache: LinearCache) -> Backward:
        x, weight = cache
        rows = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        has_bias = True
        dx, dweight, dbias = self.backend.run(linear_backward, *rows, weight, has_bias)
        return (dx.reshape(x.shape), dweight, dbias), {}
