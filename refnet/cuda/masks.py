"""Which keys a query sees. Every kind of mask becomes one record, so a kernel has one rule."""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty


class Mask(NamedTuple):
    offset: int  # Query i sees the keys up to i + offset,
    window: int  # and only this many of them.
    terms: Array  # (masks, queries or 1, keys or 1), added to the scores. -inf hides a key.
    which: Array  # (heads,): each head's place in `terms`


def as_mask(
    q: DeviceArray,
    k: DeviceArray,
    offset: int | None,
    window: int | None,
    mask: DeviceArray | None,
    which_mask: DeviceArray | None,
) -> Mask:
    """No mask is one that adds 0, and no offset or window is one that takes in all the keys."""
    keys = k.shape[1]
    if mask is None:
        terms, which_mask = full((1, 1, 1), 0, q.dtype), full((len(q),), 0, np.int64)
    elif mask.dtype == bool:
        terms = empty(mask.shape, q.dtype)
        blocks, threads = cover(mask.size)
        launch(mask_terms_kernel)[blocks, threads](mask.reshape(-1), terms.reshape(-1))
    else:
        terms = mask
    return Mask(keys if offset is None else offset, window or keys, terms, which_mask)


@cuda.jit
def mask_terms_kernel(may_attend: Array, terms: Array) -> None:
    i = cuda.grid(1)
    if i < len(terms):
        terms[i] = 0 if may_attend[i] else -math.inf


@cuda.jit(device=True)
def mask_term(mask: Mask, head: int, query: int, key: int, keys: int) -> float:
    """What is added to one score, which is -inf if the query does not see the key."""
    stop = min(query + mask.offset + 1, keys)
    if not stop - mask.window <= key < stop:
        return -math.inf
    terms = mask.terms[mask.which[head]]
    return terms[query if terms.shape[0] > 1 else 0, key if terms.shape[1] > 1 else 0]
