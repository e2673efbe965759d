"""The attention of a decoder, between its projections, and the cache of keys and values."""

import math
from typing import Any

import numpy as np

from refnet.core.backends import Tensor
from refnet.core.layer import Layer
from refnet.core.tape import Tape, TapeCache
from refnet.core.variable import Variable
from refnet.layers.attention import Attention
from refnet.layers.dropout import Dropout
from refnet.layers.rotary import RotaryEmbedding
from refnet.layers.softmax import Softmax


class KeyValueCache:
    """The keys and values of the tokens so far. Later tokens do not change them, so they are kept.

    With it, each new token costs one position's pass through the model, and not the whole text's.
    """

    def __init__(self) -> None:
        self.length = 0
        self._arrays: dict[tuple[Layer, str], Tensor] = {}

    def extend(self, layer: Layer, name: str, new: Variable) -> Variable:
        """The layer's keys or values, old and new. Each: (batch, heads, time, features)."""
        if (old := self._arrays.get((layer, name))) is not None:
            new = new.tape.concatenate([new.tape.constant(old), new], axis=2)
        self._arrays[layer, name] = new.value
        return new


def positions(time: int, past: KeyValueCache | None) -> np.ndarray:
    return np.arange(time) + (past.length if past else 0)


class CausalSelfAttention(Layer):
    """Splits q, k and v into heads, lets each position attend to those up to it, and joins heads.

    q, y: (batch, time, heads * head_dim). k, v: (batch, time, key_heads * head_dim).
    """

    def __init__(
        self, head_dim: int, scale: float, dropout: Dropout, rotary: RotaryEmbedding | None = None
    ) -> None:
        self.head_dim, self.scale, self.dropout, self.rotary = head_dim, scale, dropout, rotary
        self.attention = Attention(causal=True, scale=scale, query_offset="end")
        self.softmax = Softmax()

    def forward(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        past: KeyValueCache | None = None,
        train: bool = False,
        seed: int | None = None,
    ) -> tuple[Tensor, TapeCache]:
        tape = Tape(self, train, seed)
        q, k, v = tape.input(q, "q"), tape.input(k, "k"), tape.input(v, "v")
        shape = q.shape
        q, k, v = map(self._split_heads, (q, k, v))
        if self.rotary:
            where = tape.constant(positions(shape[1], past))
            q, k = self.rotary(q, where), self.rotary(k, where)
        if past:
            k, v = past.extend(self, "keys", k), past.extend(self, "values", v)
        drops = train and self.dropout.p > 0
        y = self._with_dropout(tape, q, k, v) if drops else self.attention(q, k, v)
        return tape.finish((y if shape[1] == 1 else y.swapaxes(1, 2)).reshape(shape))

    def _split_heads(self, x: Variable) -> Variable:
        batch, time, width = x.shape
        if time == 1:  # With one position, swapping the axes would move no element.
            return x.reshape(batch, width // self.head_dim, 1, self.head_dim)
        return x.reshape(batch, time, width // self.head_dim, self.head_dim).swapaxes(1, 2)

    def _with_dropout(self, tape: Tape, q: Variable, k: Variable, v: Variable) -> Variable:
        """Attention step by step, since dropout comes between the softmax and the last product."""
        (batch, heads, queries, features), (_, key_heads, keys, _) = q.shape, k.shape
        group = heads // key_heads  # The heads that share their keys go through one product.
        k, v = (x.reshape(batch * key_heads, keys, features) for x in (k, v))
        grouped = q.reshape(batch * key_heads, group * queries, features)
        visible = np.tile(np.tri(queries, keys, keys - queries, dtype=bool), (group, 1))
        mask = tape.constant(np.where(visible, 0, -math.inf))
        scores = tape.matmul(grouped * self.scale, k, transpose_b=True) + mask
        return tape.matmul(self.dropout(self.softmax(scores)), v).reshape(q.shape)
