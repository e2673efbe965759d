"""Copies that rearrange an array. Concatenating and splitting are each other's backward pass.

The plain kernels divide to find the coordinates of every element that they copy. But each of these
copies moves whole rows of `inner` elements. So here a thread finds its row once, and copies its
part of it with vectorised loads and stores. One kernel with strides serves all three functions.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

from refnet.cuda.language import Real, cuda
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.tuned.device.rows import find_row, load_row, row_at, store_row

__all__ = ["concatenate", "split", "swap_axes"]


class StridedView(NamedTuple):
    """A view in which row (o, i, j) is the array's row offset + o * outer + i * m + j * n."""

    offset: int
    outer: int  # the stride of each axis, in rows
    m: int
    n: int


def concatenate(*parts: DeviceArray) -> DeviceArray:
    """The parts one after another along n.

    Each part: (outer, its own n, inner).
    """
    outer, _, inner = parts[0].shape
    sizes = [part.shape[1] for part in parts]
    whole = empty((outer, sum(sizes), inner), parts[0].dtype)
    for part, size, stop in zip(parts, sizes, accumulate(sizes), strict=True):
        in_part = StridedView(offset=0, outer=size, m=0, n=1)
        in_whole = StridedView(offset=stop - size, outer=whole.shape[1], m=0, n=1)
        _copy((outer, 1, size, inner), part, in_part, whole, in_whole)
    return whole


def split(x: DeviceArray, sizes: tuple[int, ...]) -> tuple[DeviceArray, ...]:
    """x cut along n into parts of these sizes, which add up to n.

    x: (outer, n, inner). Each part: (outer, size, inner).
    """
    outer, n, inner = x.shape
    parts = tuple(empty((outer, size, inner), x.dtype) for size in sizes)
    for part, size, stop in zip(parts, sizes, accumulate(sizes), strict=True):
        in_part = StridedView(offset=0, outer=size, m=0, n=1)
        in_whole = StridedView(offset=stop - size, outer=n, m=0, n=1)
        _copy((outer, 1, size, inner), x, in_whole, part, in_part)
    return parts


def swap_axes(x: DeviceArray) -> DeviceArray:
    """y[o, j, i] = x[o, i, j]. It is its own backward pass.

    x: (outer, m, n, inner). y: (outer, n, m, inner).
    """
    outer, m, n, inner = x.shape
    y = empty((outer, n, m, inner), x.dtype)
    in_x = StridedView(offset=0, outer=m * n, m=n, n=1)
    in_y = StridedView(offset=0, outer=m * n, m=1, n=m)
    _copy(x.shape, x, in_x, y, in_y)
    return y


def _copy(
    shape: tuple[int, ...],
    source: DeviceArray,
    read: StridedView,
    target: DeviceArray,
    write: StridedView,
) -> None:
    outer, m, n, inner = shape
    plan = plan_streaming((outer * m * n, inner), source.dtype)
    plan.launch(_copy_rows, m, n, source, read, target, write, splits=plan.useful_splits)


@cache
def _copy_rows(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def copy_rows_kernel(
        layout: Layout,
        m: int,
        n: int,
        source: Buffer,
        read: StridedView,
        target: Buffer,
        write: StridedView,
    ) -> None:
        row = find_row(layout, vec_size)
        o, i, j = row.number // n // m, row.number // n % m, row.number % n
        from_row = row_at(row, read.offset + o * read.outer + i * read.m + j * read.n)
        to_row = row_at(row, write.offset + o * write.outer + i * write.m + j * write.n)
        values = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, source, from_row, tile, padding=0)
            store_row(target, values, to_row, tile)

    return copy_rows_kernel
