"""Attention for one chunk of queries at a time, in memory that is linear in the length.

The plain version is slow only as the plain kernels of `attention.py` are, with a thread for each
dot product. The chunks here are the same, but run on the tuned `attention.py`, with its tiled
products and warp reductions. Each chunk of q and of the mask is copied only when its turn comes.

Each query's softmax is its own, so the formula can be run on any part of the queries. Only that
part's scores then exist at once. Every chunk goes through all the keys, so each sum has the order
that it has in the whole, and weights that are to be kept need no chunks.
"""

from refnet._util.dtypes import compute_type
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.arrange import concatenate
from refnet.cuda.tuned.attention import attention_forward
from refnet.cuda.tuned.convert import cast, cast_all, gather

__all__ = ["chunked_attention_forward"]

CHUNK = 256  # queries. A GPU needs more work in each launch than NumPy does in each call.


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
    """What `attention_forward` gives. Without `keep_weights` the weights may be None.

    y has the same bits either way. The arrays are those of `attention_forward`.
    """
    queries, storage = q.shape[1], q.dtype
    if queries <= CHUNK or keep_weights:
        return attention_forward(q, k, v, factor, offset, window, mask, which_mask)

    q, k, v = cast_all(compute_type(storage), q, k, v)  # once, and not for every chunk
    chunks = []
    for first in range(0, queries, CHUNK):
        my_offset = None if offset is None else offset + first
        my_mask = mask if mask is None or mask.shape[1] == 1 else _chunk_of(mask, first)
        inputs = _chunk_of(q, first), k, v
        chunks.append(attention_forward(*inputs, factor, my_offset, window, my_mask, which_mask)[0])
    return cast(concatenate(*chunks), storage), (None,)


def _chunk_of(x: DeviceArray, first: int) -> DeviceArray:
    """A copy of x[:, first : first + CHUNK]."""
    heads, queries, width = x.shape
    shape, strides = (heads, min(CHUNK, queries - first), width), (queries * width, width, 1)
    return gather(x, first * width, shape, strides, x.dtype)
