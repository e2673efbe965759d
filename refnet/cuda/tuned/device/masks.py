"""Which keys a query sees, for the attention kernels.

Causal attention with a window sees a band of the matrix of scores. With an offset of 1 and a window
of 3 it is this:

    key       0 1 2 3 4
    query 0   x x . . .
    query 1   x x x . .
    query 2   . x x x .

Three numbers describe a band, so it needs no array. A mask is an array, and is never expanded.
Along an axis over which it is broadcast, it is read with a stride of 0.
"""

from functools import cache
from typing import Any, NamedTuple

from numpy import uint64

from refnet.cuda.language import DeviceFunction, Real, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray

Mask = Any  # the tuple from `mask_argument`


class Band(NamedTuple):
    keys: int
    offset: int
    window: int


def band_of(keys: int, offset: int | None, window: int | None) -> Band:
    """Without an offset or a window, the band is so wide on that side that it hides nothing."""
    return Band(keys, keys if offset is None else offset, window or keys)


@device_function
def visible_keys(band: Band, query: int) -> tuple[int, int]:
    """The query sees the keys in range(start, stop)."""
    stop = max(0, min(query + band.offset + 1, band.keys))
    return max(0, stop - band.window), stop


@device_function
def attending_queries(band: Band, queries: int, first_key: int, last_key: int) -> tuple[int, int]:
    """The queries in range(start, stop) are those that see any of these keys."""
    start, stop = max(0, first_key - band.offset), queries
    if last_key + band.window < band.keys:  # Otherwise the keys never leave the window.
        stop = min(queries, last_key + band.window - band.offset)
    return start, max(start, stop)


def mask_argument(mask: DeviceArray, which_mask: DeviceArray | None) -> Mask:
    """What a kernel needs to read a mask of (masks, queries or 1, keys or 1)."""
    _, rows, columns = mask.shape
    return mask, which_mask, rows * columns, columns if rows > 1 else 0, int(columns > 1)


@cache
def mask_reader(real: Real, is_boolean: bool) -> DeviceFunction:
    """A function that gives what the mask adds to one score. True adds 0, and False -inf."""

    @device_function
    def read_mask(mask: Mask, head: int, query: int, key: int) -> Real:
        entries, which_mask, mask_stride, query_stride, key_stride = mask
        at = which_mask[uint64(head)] * mask_stride + query * query_stride + key * key_stride
        if is_boolean:
            return real(0) if entries[uint64(at)] else real(-math.inf)
        return real(entries[uint64(at)])

    return read_mask
