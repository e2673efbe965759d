"""Scaled dot-product attention (Vaswani et al., 2017), as its formula has it.

All the leading axes, such as a batch, are folded into one axis of heads.
"""

from typing import Any

import numpy as np

from refnet.cpu.primitives import Array
from refnet.cpu.softmax import softmax_backward, softmax_forward

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(
    q: Array,
    k: Array,
    v: Array,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: Array | None,
    which_mask: Array | None,
) -> tuple[Array, tuple[Array]]:
    """y = weights @ v, where weights = softmax(factor * q @ kᵀ + mask) over the keys.

    With an offset, query i sees the keys up to i + offset, and with a window only the last `window`
    of those. Head h uses mask[which_mask[h]], in which False or -inf hides a key. A query that sees
    no key has weights of 0. Each group of neighbouring heads shares one head of k and v.

    q: (heads, queries, features). k: (key_heads, keys, features). v: (key_heads, keys, values).
    mask: (masks, queries or 1, keys or 1). which_mask: (heads,).
    weights: (heads, queries, keys). y: (heads, queries, values).
    """
    (heads, queries, _), keys, values = q.shape, k.shape[1], v.shape[2]
    scores = (factor * _grouped(q, k) @ k.mT).reshape(heads, queries, keys)

    visible: Any = np.True_
    if offset is not None:
        start, stop = visible_keys(np.arange(queries)[:, None], keys, offset, window)
        visible = (start <= np.arange(keys)) & (np.arange(keys) < stop)
    if mask is not None:
        scores, visible = apply_mask(scores, visible, mask[which_mask])
    if not visible.all():
        scores = np.where(visible, scores, -np.inf)

    weights = softmax_forward(_rows(scores)).reshape(scores.shape)
    if mask is not None or (offset or 0) < 0:  # Softmax gives NaN for a query that sees no key.
        weights = np.where(visible, weights, 0.0)
    return (_grouped(weights, k) @ v).reshape(heads, queries, values), (weights,)


def visible_keys(query: Any, keys: int, offset: int | None, window: int | None) -> tuple[Any, Any]:
    """A query, or each of an array of them, sees the keys in range(start, stop)."""
    stop = np.minimum(query + (keys if offset is None else offset) + 1, keys)
    return np.maximum(stop - (window or keys), 0), stop


def apply_mask(scores: Array, visible: Any, mask: Array) -> tuple[Array, Any]:
    """A mask of floats is added to the scores. Either kind may hide more keys."""
    if mask.dtype == bool:
        return scores, visible & mask
    return scores + mask, visible & (mask != -np.inf)


def attention_backward(
    dy: Array, q: Array, k: Array, v: Array, weights: Array, factor: float
) -> tuple[Array, ...]:
    """Back through the second product, the softmax and the first product.

    The mask needs no step of its own, because a weight of 0 gives its score a gradient of 0.

    dy: (heads, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    dy, weights = _grouped(dy, k), _grouped(weights, k)
    dv = weights.mT @ dy
    dweights = dy @ v.mT
    dscores = softmax_backward(_rows(dweights), _rows(weights)).reshape(weights.shape)
    dq = (factor * (dscores @ k)).reshape(q.shape)
    dk = factor * (dscores.mT @ _grouped(q, k))
    return dq, dk, dv


def _grouped(x: Array, k: Array) -> Array:
    """The queries of all the heads that share a head of k, as one matrix. Nothing is copied.

    So one product serves a whole group, and the products that give dk and dv also sum over it.
    """
    (heads, queries, width), key_heads = x.shape, k.shape[0]
    return x.reshape(key_heads, heads // max(key_heads, 1) * queries, width)


def _rows(scores: Array) -> Array:
    heads, queries, keys = scores.shape
    return scores.reshape(heads * queries, keys, 1)
