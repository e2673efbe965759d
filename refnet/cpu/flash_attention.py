"""FlashAttention-2 (Dao, 2023): attention that never holds more than one tile of its scores.

It is the step between the formula in `attention.py` and the kernels. Its loops are slow in NumPy,
so on this back end the layer runs the formula, on the chunks of `chunked_attention.py`.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from refnet.cpu.attention import apply_mask, visible_keys
from refnet.cpu.primitives import Array

__all__ = ["flash_attention_backward", "flash_attention_forward"]

TILE = 64  # queries, and keys


def flash_attention_forward(
    q: Array,
    k: Array,
    v: Array,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: Array | None,
    which_mask: Array | None,
) -> tuple[Array, tuple[Array, Array]]:
    """The y of `attention_forward`, from one tile of scores at a time (Algorithm 1 of the paper).

    In place of the weights it gives each query's log-sum-exp, from which they follow as
    exp(scores - lse). It is -inf for a query that sees no key. If all of a query's scores are huge,
    as under a mask of -1e9, rounding takes the sum's logarithm out of lse. So `residue` keeps
    that addition's rounding error, as Kahan's compensated summation does.

    lse, residue: (heads, queries). The other arrays are those of `attention_forward`.
    """
    heads, queries, _ = q.shape
    y = np.zeros((heads, queries, v.shape[2]), q.dtype)
    lse, residue = np.zeros((2, heads, queries), q.dtype)
    for head, first_query in product(range(heads), range(0, queries, TILE)):
        key_head, rows = head // (heads // len(k)), slice(first_query, first_query + TILE)
        my_mask = None if mask is None or which_mask is None else mask[which_mask[head]]
        tiles = _score_tiles(q[head], k[key_head], rows, factor, offset, window, my_mask)

        # The maximum starts finite, because a fully masked tile would give -inf - -inf = NaN.
        my_y = y[head, rows]
        row_max = np.full((len(my_y), 1), np.finfo(q.dtype).min)
        sum_exp, sees_a_key = np.zeros_like(row_max), np.zeros(row_max.shape, bool)
        for columns, scores, visible in tiles:
            sees_a_key |= visible.any(axis=1, keepdims=True)
            # Online softmax: when the maximum rises, what has been summed is rescaled to match.
            new_max = np.maximum(row_max, scores.max(axis=1, keepdims=True))
            rescale, row_max = np.exp(row_max - new_max), new_max
            weights = np.exp(scores - row_max)
            sum_exp = rescale * sum_exp + weights.sum(axis=1, keepdims=True)
            my_y = rescale * my_y + weights @ v[key_head, columns]

        sum_exp[sees_a_key & (sum_exp == 0)] = np.nan  # All its scores are -inf: an overflow.
        y[head, rows] = np.where(sum_exp == 0, 0, my_y / sum_exp)
        my_lse = row_max + np.log(sum_exp)
        my_residue = np.where(sum_exp == 0, 0, np.log(sum_exp) - (my_lse - row_max))
        lse[head, rows], residue[head, rows] = my_lse[:, 0], my_residue[:, 0]
    return y, (lse, residue)


def flash_attention_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    lse: Array,
    residue: Array,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: Array | None,
    which_mask: Array | None,
) -> tuple[Array, ...]:
    """The gradients of `attention_backward`, with each tile of weights recomputed (Algorithm 2).

    Softmax's backward pass needs dot = sum(dweights * weights) over all the keys. Since
    dweights = dy @ vᵀ and y = weights @ v, that is sum(dy * y), which needs no weights.

    dy: (heads, queries, values). dq, dk and dv are shaped as q, k and v.
    """
    heads, queries, _ = q.shape
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    dot = (dy * y).sum(axis=2)
    lse = np.maximum(lse, np.finfo(q.dtype).min)  # so that a query that sees no key has weights 0
    for head, first_query in product(range(heads), range(0, queries, TILE)):
        key_head, rows = head // (heads // len(k)), slice(first_query, first_query + TILE)
        my_mask = None if mask is None or which_mask is None else mask[which_mask[head]]
        tiles = _score_tiles(q[head], k[key_head], rows, factor, offset, window, my_mask)

        for columns, scores, _ in tiles:
            weights = np.exp(scores - lse[head, rows, None] - residue[head, rows, None])
            dweights = dy[head, rows] @ v[key_head, columns].T
            dscores = weights * (dweights - dot[head, rows, None])
            dq[head, rows] += dscores @ k[key_head, columns]
            dk[key_head, columns] += dscores.T @ q[head, rows]
            dv[key_head, columns] += weights.T @ dy[head, rows]
    return factor * dq, factor * dk, dv


def _score_tiles(
    q: Array,
    k: Array,
    rows: slice,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: Array | None,
) -> Iterator[tuple[slice, Array, Array]]:
    """Each tile of keys that any of these queries sees, its masked scores, and who sees which."""
    start, stop = visible_keys(np.arange(len(q))[rows, None], len(k), offset, window)
    for first_key in range(start.min(), stop.max(), TILE):
        columns = slice(first_key, first_key + TILE)
        key = np.arange(len(k))[columns]
        scores, visible = factor * (q[rows] @ k[columns].T), (start <= key) & (key < stop)
        if mask is not None:
            entries = np.broadcast_to(mask, (len(q), len(k)))[rows, columns]
            scores, visible = apply_mask(scores, visible, entries)
        yield columns, np.where(visible, scores, -np.inf), visible
