"""Attention for one chunk of queries at a time, in memory that is linear in the length.

The kernels are those of `attention.py`. Every chunk goes through all the keys, so weights that are
to be kept need no chunks.
"""

from refnet.cuda.arrange import concatenate, split
from refnet.cuda.attention import attention_forward
from refnet.cuda.runtime.arrays import DeviceArray

__all__ = ["chunked_attention_forward"]

CHUNK = 256  # queries


def chunked_attention_forward(
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    factor: float,
    offset: int | None,
    window: int | None,
    mask: DeviceArray | None,
    which_mask: DeviceArray | None,
    keep_weights: bool,
) -> tuple[DeviceArray, tuple[DeviceArray | None]]:
    queries = q.shape[1]
    if queries <= CHUNK or keep_weights:
        return attention_forward(q, k, v, factor, offset, window, mask, which_mask)

    firsts = range(0, queries, CHUNK)
    sizes = tuple(min(CHUNK, queries - first) for first in firsts)
    masks = [mask] * len(sizes) if mask is None or mask.shape[1] == 1 else split(mask, sizes)
    chunks = []
    for first, my_q, my_mask in zip(firsts, split(q, sizes), masks, strict=True):
        my_offset = None if offset is None else offset + first
        chunks.append(
            attention_forward(my_q, k, v, factor, my_offset, window, my_mask, which_mask)[0]
        )
    return concatenate(*chunks), (None,)
