"""Looking up rows of a table."""

from functools import cache

from numpy import int64

from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, Registers, cuda, device_function
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import MIN_PER_THREAD, STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.runtime.rows import Row, find_row, load_row, read_scalar, row_at, store_row
from refnet.cuda.runtime.shares import launch_each, thread_index
from refnet.cuda.runtime.sorting import first_at_least, sort

__all__ = ["embedding_backward", "embedding_forward"]


def embedding_forward(weight: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """y[i] = weight[indices[i]].

    weight: (entries, cols). indices: (count,), int64 and in range. y: (count, cols).
    """
    y = empty((indices.size, weight.shape[1]), weight.dtype)
    plan = plan_streaming(y.shape, y.dtype)
    plan.launch(_forward, weight, indices, y, splits=plan.useful_splits)
    return y


@cache
def _forward(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def kernel(layout: Layout, weight: Buffer, indices: Buffer, y: Buffer) -> None:
        row = find_row(layout, pack)
        entry = row_at(row, read_scalar(indices, row, int64(0)))
        values = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, weight, entry, tile, real(0))
            store_row(y, values, row, tile)

    return kernel


def embedding_backward(dy: DeviceArray, weight: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """dweight[entry] = the sum of dy over the positions that looked that entry up.

    Sorting the indices brings those positions together, so that each sum has a fixed order.

    dy: (count, cols). weight, dweight: (entries, cols). indices: (count,).
    """
    count, cols = dy.shape
    entries, positions = sort(indices)
    starts = empty((weight.shape[0] + 1,), int64)  # and so stops, one entry on
    launch_each(_find_starts, starts.size, entries, count, starts)

    # One team adds up each entry's rows. So that a popular entry does not hold the rest up, other
    # teams first add each strip of the sorted rows that belongs to a single entry. With strips of
    # about √count rows, no team makes more than a few times √count additions.
    strip = 1 << (count.bit_length() + 1) // 2
    plan = plan_streaming((count // strip, cols), dy.dtype)
    strip_sums = empty((count // strip, cols), plan.real)
    args = (dy, positions, strip, strip_sums)
    plan.launch(_sum_strips, *args, entries, splits=plan.useful_splits)

    dweight = empty_like(weight)
    plan = plan_streaming(weight.shape, dy.dtype)
    plan.launch(_sum_entries, *args, starts, dweight, splits=plan.useful_splits)
    return dweight


@cuda.jit
def _find_starts(entries: Buffer, count: int, starts: Buffer) -> None:
    entry = thread_index()
    if entry < len(starts):
        starts[entry] = first_at_least(entry, entries, 0, count)


@cache
def _sum_strips(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def kernel(
        layout: Layout,
        dy: Buffer,
        positions: Buffer,
        strip: int,
        strip_sums: Buffer,
        entries: Buffer,
    ) -> None:
        row = find_row(layout, pack)
        start, stop = row.number * strip, (row.number + 1) * strip
        if not row.exists or entries[start] != entries[stop - 1]:
            return

        total = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            for k in range(per_thread):
                total[k] = real(0)
            for at in range(start, stop):
                _add_row(total, dy, row_at(row, positions[at]), tile)
            store_row(strip_sums, total, row, tile)

    return kernel


@cache
def _sum_entries(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def kernel(
        layout: Layout,
        dy: Buffer,
        positions: Buffer,
        strip: int,
        strip_sums: Buffer,
        starts: Buffer,
        dweight: Buffer,
    ) -> None:
        row = find_row(layout, pack)
        start = read_scalar(starts, row, int64(0))
        stop = read_scalar(starts, row_at(row, row.number + 1), int64(0))

        total = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            for k in range(per_thread):
                total[k] = real(0)
            at = start
            while at < stop:
                if at & (strip - 1) == 0 and at + strip <= stop:
                    _add_row(total, strip_sums, row_at(row, at // strip), tile)
                    at += strip
                else:
                    _add_row(total, dy, row_at(row, positions[at]), tile)
                    at += 1
            store_row(dweight, total, row, tile)

    return kernel


@device_function
def _add_row(total: Registers, x: Buffer, row: Row, tile: int) -> None:
    values = cuda.local.array(MIN_PER_THREAD, total.dtype)
    load_row(values, x, row, tile, 0)
    for k in range(MIN_PER_THREAD):
        total[k] += values[k]
