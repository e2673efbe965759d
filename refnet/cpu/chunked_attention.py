"""Attention for one chunk of queries at a time, in memory that is linear in the length.

Each query's softmax is its own, so the formula can be run on any part of the queries. Only that
part's scores then exist at once. A chunk also skips the keys that none of its queries sees, so with
a window the time is linear too.
"""

from functools import singledispatch

import numpy as np

from refnet.cpu.attention import attention_forward, visible_keys
from refnet.cpu.primitives import Array

__all__ = ["chunked_attention_forward"]

CHUNK = 64  # queries


@singledispatch  # refnet.testing registers its own, which tracks the formula's rounding errors.
def chunked_attention_forward(
    q: Array,
    k: Array,
    v: Array,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: Array | None,
    which_mask: Array | None,
    keep_weights: bool,
) -> tuple[Array, tuple[Array | None]]:
    """What `attention_forward` gives. Without `keep_weights` the weights may be None.

    y has the same bits either way. The arrays are those of `attention_forward`.
    """
    (heads, queries, _), keys = q.shape, k.shape[1]
    if queries <= CHUNK:
        return attention_forward(q, k, v, factor, offset, window, mask, which_mask)

    y = np.empty((heads, queries, v.shape[2]), q.dtype)
    weights = np.zeros((heads, queries, keys), q.dtype) if keep_weights else None
    starts, stops = visible_keys(np.arange(queries), keys, offset, window)
    if not all(np.isfinite(x).all() for x in (q, k, v)):
        starts[:], stops[:] = 0, keys  # 0 * NaN is NaN, so skipping a key would change the result.
    for first in range(0, queries, CHUNK):
        rows = slice(first, first + CHUNK)
        start, stop = int(starts[first]), max(0, int(stops[rows][-1]))
        columns = slice(start, stop)
        inputs = q[:, rows], k[:, columns], v[:, columns]
        my_offset = None if offset is None else offset + first - start
        my_mask = None if mask is None else _part_of(mask, rows, columns)
        y[:, rows], (my_weights,) = attention_forward(
            *inputs, factor, my_offset, window, my_mask, which_mask
        )
        if weights is not None:
            weights[:, rows, columns] = my_weights
    return y, (weights,)


def _part_of(mask: Array, rows: slice, columns: slice) -> Array:
    """An axis of size 1 is broadcast, and so stays whole."""
    whole = slice(None)
    return mask[:, rows if mask.shape[1] > 1 else whole, columns if mask.shape[2] > 1 else whole]
