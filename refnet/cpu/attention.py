"""Scaled dot-product attention."""

import numpy as np

from refnet.cpu.arithmetic import scale
from refnet.cpu.matmul import matmul
from refnet.cpu.runtime import Array
from refnet.cpu.softmax import softmax_backward, softmax_forward

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(
    q: Array, k: Array, v: Array, factor: float, offset: int | None
) -> tuple[Array, tuple[Array]]:
    """y = weights @ v, where weights = softmax(factor * q @ kᵀ) over the keys.

    With an offset, query i sees the keys up to i + offset, and the others get no weight at all.

    q: (batch, queries, features). k: (batch, keys, features). v: (batch, keys, values).
    weights: (batch, queries, keys). y: (batch, queries, values).
    """
    scores = matmul(scale(q, factor), k, transpose_b=True)
    if offset is not None:
        scores = _mask(scores, offset)
    weights = softmax_forward(_rows(scores)).reshape(scores.shape)
    return matmul(weights, v), (weights,)


def _mask(scores: Array, offset: int) -> Array:
    _, queries, keys = scores.shape
    query, key = np.arange(queries)[:, None], np.arange(keys)
    return np.where(key > query + offset, -np.inf, scores)


def attention_backward(
    dy: Array, q: Array, k: Array, v: Array, weights: Array, factor: float
) -> tuple[Array, ...]:
    """Back through the second product, the softmax and the first. No weight means no gradient.

    dy: (batch, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    dv = matmul(weights, dy, transpose_a=True)
    dweights = matmul(dy, v, transpose_b=True)
    dscores = softmax_backward(_rows(dweights), _rows(weights)).reshape(weights.shape)
    dq = scale(matmul(dscores, k), factor)
    dk = scale(matmul(dscores, q, transpose_a=True), factor)
    return dq, dk, dv


def _rows(scores: Array) -> Array:
    batch, queries, keys = scores.shape
    return scores.reshape(batch * queries, keys, 1)
