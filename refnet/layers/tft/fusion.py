from typing import Any, NamedTuple

import numpy as np

from refnet.layers.backends import Tensor
from refnet.layers.base import Backward, Layer, nested
from refnet.layers.checks import Shape
from refnet.layers.gate_add_norm import GateAddNorm, GateAddNormCache
from refnet.layers.grn import GatedResidualNetwork, GRNCache
from refnet.layers.interpretable_attention import (
    InterpretableAttentionCache,
    InterpretableMultiHeadAttention,
)
from refnet.layers.seeds import child_seed


class FusionCache(NamedTuple):
    history: int
    enrichment: GRNCache
    attention: InterpretableAttentionCache
    attention_gate: GateAddNormCache
    feed_forward: GRNCache
    output_gate: GateAddNormCache


class Fusion(Layer):
    """Lets each future step look back at any step before it.

    sequence: (batch, history + horizon, width). context: (batch, width) or None.
    y: (batch, horizon, width).
    """

    def __init__(
        self,
        width: int,
        heads: int,
        context_dim: int | None,
        dropout: float,
        rng: np.random.Generator,
    ) -> None:
        grn: dict[str, Any] = {"dropout": dropout, "eps": 1e-5, "affine": True, "seed": rng}
        self.enrichment = GatedResidualNetwork(width, width, width, context_dim, **grn)
        self.attention = InterpretableMultiHeadAttention(width, heads, causal=True, seed=rng)
        self.attention_gate = GateAddNorm(width, dropout, seed=rng)
        self.feed_forward = GatedResidualNetwork(width, width, width, **grn)
        self.output_gate = GateAddNorm(width, seed=rng)

    def forward(
        self, sequence: Tensor, context: Tensor, history: int, *, train: bool, seed: int | None
    ) -> tuple[Tensor, FusionCache]:
        mode: list[Any] = [{"train": train, "seed": child_seed(seed, n)} for n in range(3)]
        enriched, enrichment = self.enrichment.forward(sequence, context, **mode[0])
        queries = self._drop_past(enriched, history)
        y, attention = self.attention.forward(queries, enriched, enriched)
        y, attention_gate = self.attention_gate.forward(y, queries, **mode[1])
        y, feed_forward = self.feed_forward.forward(y, **mode[2])
        y, output_gate = self.output_gate.forward(y, self._drop_past(sequence, history))
        caches = (enrichment, attention, attention_gate, feed_forward, output_gate)
        return y, FusionCache(history, *caches)

    def backward(self, dy: Tensor, cache: FusionCache) -> Backward:
        add, history = self.backend.add, cache.history
        (dy, dskipped), output_gate = self.output_gate.backward(dy, cache.output_gate)
        (dy,), feed_forward = self.feed_forward.backward(dy, cache.feed_forward)
        (dy, dqueries), attention_gate = self.attention_gate.backward(dy, cache.attention_gate)
        (dq, dk, dv), attention = self.attention.backward(dy, cache.attention)
        denriched = add(add(dk, dv), self._pad_past(add(dq, dqueries), history))
        (dsequence, *dcontext), enrichment = self.enrichment.backward(denriched, cache.enrichment)

        dsequence = add(dsequence, self._pad_past(dskipped, history))
        grads = nested(enrichment=enrichment, attention=attention, attention_gate=attention_gate)
        grads |= nested(feed_forward=feed_forward, output_gate=output_gate)
        return (dsequence, dcontext[0] if dcontext else None), grads

    def _drop_past(self, sequence: Tensor, history: int) -> Tensor:
        return self.backend.split(sequence, (history, sequence.shape[1] - history))[1]

    def _pad_past(self, dfuture: Tensor, history: int) -> Tensor:
        """The backward pass of `_drop_past`: what was dropped has no gradient."""
        batch, _, width = dfuture.shape
        dpast = self.backend.zeros((batch, history, width), dfuture.dtype)
        return self.backend.concatenate(dpast, dfuture)

    def flops(self, sequence: Shape, context: Shape | None, y: Shape) -> int:
        total = self.enrichment.flops(sequence, context)
        total += self.attention.flops(y, sequence, sequence) + self.attention_gate.flops(y, y)
        return total + self.feed_forward.flops(y) + self.output_gate.flops(y, y)
