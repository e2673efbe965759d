"""The matrix product, tiled twice over.

A block computes a square tile of c, and walks along the shared axis in slabs of SLAB. Each slab of
a and b goes through shared memory, so that it is read from global memory once for the whole tile.
A thread keeps its own small square of c in registers: with 8 × 8, every 16 values that it reads
from shared memory feed 64 multiply-adds.

A *line* is a row of a or a column of b. Seen as lines, the two operands are handled alike.
"""

import math
from functools import cache
from typing import NamedTuple

from numpy import float64, uint32, uint64

from refnet._dtypes import compute_type
from refnet.cuda.reduction import sum_rows
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.dialect import (
    Buffer,
    Real,
    Registers,
    cuda,
    device_function,
    load_pack,
    store_pack,
)
from refnet.cuda.runtime.launch import Kernel, ceil_div, launch

__all__ = ["matmul"]

SLAB = 8
PACK = 4  # each thread fetches one pack of each operand's slab
LARGE, SMALL = (128, 8), (32, 4)  # the side of a block's tile, and of a thread's square
BUSY_BLOCKS = 128  # about one for each multiprocessor of a large GPU
MIN_SPLIT_DEPTH = 256


class Operand(NamedTuple):
    lines: int
    pitch: int  # from one row in memory to the next
    lines_are_rows: int  # 1 if memory runs along a line, 0 if across the lines


def matmul(
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> DeviceArray:
    """c = a @ b + bias, with either operand read transposed where it lies.

    After transposing, a: (m, depth) and b: (depth, n). bias: (n,). c: (m, n).
    For a batch of products, a, b and c all have one more axis in front.
    """
    m, depth = (a.shape[-1], a.shape[-2]) if transpose_a else a.shape[-2:]
    n = b.shape[-2] if transpose_b else b.shape[-1]
    batch = math.prod(a.shape[:-2])
    real = compute_type(a.dtype).type

    # In float64 the large square would not fit in the registers.
    fills_the_gpu = batch * _count_tiles(m, n, LARGE[0]) >= BUSY_BLOCKS
    large = real is not float64 and min(m, n) > 64 and fills_the_gpu
    tile, square = LARGE if large else SMALL
    tiles = batch * _count_tiles(m, n, tile)

    # A weight's gradient, aᵀ @ b, is a small matrix summed over a long batch. Several blocks then
    # take a stretch of the sum each.
    splits = 1
    if transpose_a and bias is None and not large:
        splits = max(1, min(depth // MIN_SPLIT_DEPTH, 8 * BUSY_BLOCKS // max(tiles, 1)))
    stretch = SLAB * ceil_div(depth, SLAB * splits)

    # Two large blocks on a multiprocessor leave 128 registers a thread: too few to convert float16
    # or to find one's place in a batch. The small tile has room, and one kernel serves both cases.
    batched = batch > 1 or not large
    resident = 1 if a.dtype != real or (large and batched) else 2
    c = empty((1, splits, batch * m * n), real if splits > 1 else a.dtype)
    launch(
        _kernel(real, tile, square, batched, resident),
        (tiles, splits),
        (tile // square) ** 2,
        *(a, Operand(m, a.shape[-1], int(not transpose_a))),
        *(b, Operand(n, b.shape[-1], int(transpose_b))),
        *((a, False) if bias is None else (bias, True)),
        *(batch, depth, stretch, c),
        real=real,
    )
    return (sum_rows(c, a.dtype) if splits > 1 else c).reshape(*a.shape[:-2], m, n)


def _count_tiles(m: int, n: int, tile: int) -> int:
    return ceil_div(m, tile) * ceil_div(n, tile)


@cache
def _kernel(real: Real, tile: int, square: int, batched: bool, resident: int) -> Kernel:
    side = tile // square  # threads along each side of the tile
    width = tile + PACK  # the padding puts a transposing store's threads in different banks
    slab_size = SLAB * width
    both_slabs, square_size = 2 * slab_size, square * square

    @device_function
    def accumulate(sums: Registers, a_slabs: Buffer, a_at: int, b_slabs: Buffer, b_at: int) -> None:
        """Add the outer product of this thread's piece of a column of a and of a row of b."""
        my_a = cuda.local.array(square, real)
        my_b = cuda.local.array(square, real)
        # A thread's packs lie `side` packs apart, so that a warp reads neighbouring ones.
        for i in range(0, square, PACK):
            load_pack(my_a, i, a_slabs, a_at + i * side, PACK)
            load_pack(my_b, i, b_slabs, b_at + i * side, PACK)
        for i in range(square):
            for j in range(square):
                sums[i * square + j] += my_a[i] * my_b[j]

    @cuda.jit(launch_bounds=(side * side, resident))
    def kernel(
        a: Buffer,
        a_shape: Operand,
        b: Buffer,
        b_shape: Operand,
        bias: Buffer,
        biased: bool,
        batch: int,
        depth: int,
        stretch: int,
        c: Buffer,
    ) -> None:
        m, n = a_shape.lines, b_shape.lines
        product, top, left = _my_tile(m, n, tile, batched)
        a_start, b_start = product * m * depth, product * n * depth
        my_top, my_left = cuda.threadIdx.x // side * PACK, cuda.threadIdx.x % side * PACK
        k = cuda.blockIdx.y * stretch
        stop = min(k + stretch, depth)

        a_slabs = cuda.shared.array(both_slabs, real, alignment=16)
        b_slabs = cuda.shared.array(both_slabs, real, alignment=16)
        # As stored: converting float16 here would wait for the load that is meant to be hidden.
        next_a = cuda.local.array(PACK, a.dtype)
        next_b = cuda.local.array(PACK, b.dtype)
        sums = cuda.local.array(square_size, real)
        for i in range(square_size):
            sums[i] = real(0)

        # Two slabs take turns: while one is multiplied, the next is on its way from global
        # memory, and one barrier a step is enough.
        slab = 0
        _fetch(next_a, a, a_start, a_shape, tile, top, k, stop)
        _fetch(next_b, b, b_start, b_shape, tile, left, k, stop)
        while k < stop:
            _stash(a_slabs, slab, next_a, a_shape, tile, width)
            _stash(b_slabs, slab, next_b, b_shape, tile, width)
            cuda.syncthreads()
            k += SLAB
            _fetch(next_a, a, a_start, a_shape, tile, top, k, stop)
            _fetch(next_b, b, b_start, b_shape, tile, left, k, stop)
            # The compiler will not unroll a loop this long, so the slab's steps are written out.
            a_at, b_at = slab + my_top, slab + my_left
            accumulate(sums, a_slabs, a_at + 0 * width, b_slabs, b_at + 0 * width)
            accumulate(sums, a_slabs, a_at + 1 * width, b_slabs, b_at + 1 * width)
            accumulate(sums, a_slabs, a_at + 2 * width, b_slabs, b_at + 2 * width)
            accumulate(sums, a_slabs, a_at + 3 * width, b_slabs, b_at + 3 * width)
            accumulate(sums, a_slabs, a_at + 4 * width, b_slabs, b_at + 4 * width)
            accumulate(sums, a_slabs, a_at + 5 * width, b_slabs, b_at + 5 * width)
            accumulate(sums, a_slabs, a_at + 6 * width, b_slabs, b_at + 6 * width)
            accumulate(sums, a_slabs, a_at + 7 * width, b_slabs, b_at + 7 * width)
            slab = slab_size - slab

        my_c = cuda.local.array(PACK, real)
        my_bias = cuda.local.array(PACK, real)
        for j in range(0, square, PACK):
            col = left + my_left + j * side
            _load_up_to(my_bias, bias, col, n - col if biased else 0, True)
            for i in range(square):
                row = top + my_top + i // PACK * PACK * side + i % PACK
                for lane in range(PACK):
                    my_c[lane] = sums[i * square + j + lane] + my_bias[lane]
                offset = ((cuda.blockIdx.y * batch + product) * m + row) * n + col
                _store_up_to(c, offset, my_c, n - col if row < m else 0, n % PACK == 0)

    return kernel


@device_function
def _my_tile(m: int, n: int, tile: int, batched: bool) -> tuple[int, int, int]:
    """Which product of the batch this block works on, and the first row and column of its tile."""
    down, across = (m + tile - 1) // tile, (n + tile - 1) // tile
    band, left = cuda.blockIdx.x // across, cuda.blockIdx.x % across * tile
    return (band // down, band % down * tile, left) if batched else (0, band * tile, left)


@device_function
def _my_pack(shape: Operand, tile: int) -> tuple[int, int]:
    """The line and step at which this thread's pack of a slab starts. Packs follow memory."""
    first = cuda.threadIdx.x * PACK
    if shape.lines_are_rows:
        return first // SLAB, first % SLAB
    return first % tile, first // tile


@device_function
def _fetch(
    values: Registers,
    matrix: Buffer,
    start: int,
    shape: Operand,
    tile: int,
    first_line: int,
    k: int,
    stop: int,
) -> None:
    line, step = _my_pack(shape, tile)
    line, k = first_line + line, k + step
    if shape.lines_are_rows:
        offset, available = line * shape.pitch + k, stop - k if line < shape.lines else 0
    else:
        offset, available = k * shape.pitch + line, shape.lines - line if k < stop else 0
    _load_up_to(values, matrix, start + offset, available, shape.pitch % PACK == 0)


@device_function
def _stash(
    slabs: Buffer, slab: int, values: Registers, shape: Operand, tile: int, width: int
) -> None:
    """Store a pack in shared memory, where the lines always lie side by side."""
    line, step = _my_pack(shape, tile)
    at = slab + step * width + line
    if shape.lines_are_rows:
        for lane in range(PACK):
            slabs[uint32(at + lane * width)] = values[lane]
    else:
        store_pack(values, 0, slabs, at, PACK)


@device_function
def _load_up_to(values: Registers, x: Buffer, offset: int, available: int, aligned: bool) -> None:
    """A pack, with zeros for what lies beyond the matrix's edge."""
    if aligned and available >= PACK:
        load_pack(values, 0, x, offset, PACK)
    else:
        for lane in range(PACK):
            values[lane] = 0
            if lane < available:
                values[lane] = x[uint64(offset + lane)]


@device_function
def _store_up_to(y: Buffer, offset: int, values: Registers, room: int, aligned: bool) -> None:
    if aligned and room >= PACK:
        store_pack(values, 0, y, offset, PACK)
    else:
        for lane in range(PACK):
            if lane < room:
                y[uint64(offset + lane)] = values[lane]
