"""Looking up rows of a table.

In the plain backward kernel every element of dweight searches all the indices, so the work grows as
the table's size times their number. Here a merge sort brings equal indices together, and a
segmented sum then reads each row of dy once. The plain forward kernel reads an index for every
element that it copies. Here a warp shares one read by a shuffle, and copies with vectorised loads.
"""

from functools import cache

from numpy import int64

from refnet.cuda.language import Real, Registers, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import launch_each, thread_index
from refnet.cuda.tuned.device.fragments import add_to, fill
from refnet.cuda.tuned.device.layout import (
    MIN_PER_THREAD,
    STREAMING_THREADS,
    Layout,
    plan_streaming,
)
from refnet.cuda.tuned.device.rows import Row, find_row, load_row, read_scalar, row_at, store_row
from refnet.cuda.tuned.sorting import lower_bound, sort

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
def _forward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def embedding_forward_kernel(
        layout: Layout, weight: Buffer, indices: Buffer, y: Buffer
    ) -> None:
        row = find_row(layout, vec_size)
        entry = row_at(row, read_scalar(indices, row, zero=int64(0)))
        values = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, weight, entry, tile, padding=0)
            store_row(y, values, row, tile)

    return embedding_forward_kernel


def embedding_backward(
    dy: DeviceArray, weight: DeviceArray, indices: DeviceArray, padding_idx: int
) -> DeviceArray:
    """dweight[entry] = the sum of dy over the positions that looked that entry up.

    This is a scatter-add. Sorting the indices turns it into a segmented sum, with a fixed order.
    The entry `padding_idx` gets zeros, and -1 stands for none.

    dy: (count, cols). weight, dweight: (entries, cols). indices: (count,).
    """
    count, cols = dy.shape
    entries, positions = sort(indices)
    starts = empty((weight.shape[0] + 1,), int64)  # Each segment stops where the next starts.
    launch_each(embedding_find_starts_kernel, starts.size, entries, count, starts)

    # One thread group sums each entry's segment. To balance the load when one entry is very
    # frequent, a first launch sums every chunk of the sorted rows that lies within one segment.
    # With chunks of about √count rows, no group makes more than a few times √count additions.
    chunk_size = 1 << (count.bit_length() + 1) // 2
    plan = plan_streaming((count // chunk_size, cols), dy.dtype)
    chunk_sums = empty((count // chunk_size, cols), plan.real)
    args = (dy, positions, chunk_size, chunk_sums)
    plan.launch(_sum_chunks, *args, entries, splits=plan.useful_splits)

    dweight = empty_like(weight)
    plan = plan_streaming(weight.shape, dy.dtype)
    plan.launch(_sum_segments, *args, starts, padding_idx, dweight, splits=plan.useful_splits)
    return dweight


@cuda.jit
def embedding_find_starts_kernel(entries: Buffer, count: int, starts: Buffer) -> None:
    entry = thread_index()
    if entry < len(starts):
        starts[entry] = lower_bound(entry, entries, start=0, stop=count)


@cache
def _sum_chunks(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def embedding_sum_chunks_kernel(
        layout: Layout,
        dy: Buffer,
        positions: Buffer,
        chunk_size: int,
        chunk_sums: Buffer,
        entries: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        start, stop = row.number * chunk_size, (row.number + 1) * chunk_size
        if not row.exists or entries[start] != entries[stop - 1]:
            return

        acc = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            fill(acc, 0)
            for at in range(start, stop):
                _add_row(acc, dy, row_at(row, positions[at]), tile)
            store_row(chunk_sums, acc, row, tile)

    return embedding_sum_chunks_kernel


@cache
def _sum_segments(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def embedding_sum_segments_kernel(
        layout: Layout,
        dy: Buffer,
        positions: Buffer,
        chunk_size: int,
        chunk_sums: Buffer,
        starts: Buffer,
        padding_idx: int,
        dweight: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        start = read_scalar(starts, row, zero=int64(0))
        stop = read_scalar(starts, row_at(row, row.number + 1), zero=int64(0))
        if row.number == padding_idx:
            stop = start

        acc = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            fill(acc, 0)
            at = start
            while at < stop:
                if at & (chunk_size - 1) == 0 and at + chunk_size <= stop:
                    _add_row(acc, chunk_sums, row_at(row, at // chunk_size), tile)
                    at += chunk_size
                else:
                    _add_row(acc, dy, row_at(row, positions[at]), tile)
                    at += 1
            store_row(dweight, acc, row, tile)

    return embedding_sum_segments_kernel


@device_function
def _add_row(acc: Registers, x: Buffer, row: Row, tile: int) -> None:
    values = cuda.local.array(MIN_PER_THREAD, acc.dtype)
    load_row(values, x, row, tile, padding=0)
    add_to(acc, values)
