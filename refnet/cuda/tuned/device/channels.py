"""A channel of a `(batch, channels, pixels)` array, taken as one row. `rows.py` explains rows.

The row is not contiguous: it has a run of `pixels` elements in each image of the batch.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import int64, uint64

from refnet.cuda.language import Registers, device_function, load_vector, store_vector, vec_size_of
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.runtime.launch import CACHED_PLANS
from refnet.cuda.tuned.device.layout import MIN_PER_THREAD, RowPlan, plan_rows
from refnet.cuda.tuned.device.rows import Row, column_of, in_bounds

Image = tuple[int, int]  # the channels, and the pixels of each


@lru_cache(CACHED_PLANS)
def plan_channels(shape: tuple[int, ...], dtype: np.dtype) -> RowPlan:
    batch, channels, pixels = shape
    plan = plan_rows((channels, batch * pixels), dtype, registers=MIN_PER_THREAD)
    # A vector must not reach from one image into the next.
    return plan if pixels % plan.vec_size == 0 else replace(plan, vec_size=1)


@device_function
def load_channel(values: Registers, x: Buffer, image: Image, row: Row, tile: int) -> None:
    """Load this thread's fragment of a tile, with 0 past the channel's end."""
    for k in range(len(values)):
        values[k] = 0
    for k in range(0, len(values), vec_size_of(x) if row.vec_size > 1 else 1):
        if in_bounds(values, row, tile, k):
            offset = _offset(image, row, column_of(values, row, tile, k))
            if row.vec_size > 1:
                load_vector(values, k, x, offset, vec_size_of(x))
            else:
                values[k] = x[uint64(offset)]


@device_function
def store_channel(y: Buffer, values: Registers, image: Image, row: Row, tile: int) -> None:
    for k in range(0, len(values), vec_size_of(y) if row.vec_size > 1 else 1):
        if in_bounds(values, row, tile, k):
            offset = _offset(image, row, column_of(values, row, tile, k))
            if row.vec_size > 1:
                store_vector(values, k, y, offset, vec_size_of(y))
            else:
                y[uint64(offset)] = values[k]


@device_function
def _offset(image: Image, row: Row, column: int) -> int:
    channels, pixels = image
    earlier_images: Any = int64(uint64(column) // uint64(pixels))
    # For each earlier image of the batch, skip the pixels of all its other channels.
    return row.number * pixels + column + earlier_images * (channels - 1) * pixels
