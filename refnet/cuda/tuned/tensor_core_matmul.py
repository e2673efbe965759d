"""The matrix product on tensor cores, which `matmul` uses for float16 and bfloat16.

The plain kernel widens its operands to float32 in launches of their own, and each of its threads
does one multiply-add at a time. Here the operands stay in 16 bits, and one mma instruction does
2,048 multiply-adds for a warp. Asynchronous copies and swizzled shared memory keep it supplied.

It is tiled at three levels, as in CUTLASS's "Efficient GEMM in CUDA". A block computes a square
block tile of c. Each of its four warps keeps a quarter of that in float32 accumulators. Each mma
instruction adds to 16 × 8 of those.

                        ┌──────────────┐
                        │ K tile of b  │
                        └──────────────┘
            ┌────────┐  ┌──────┬───────┐
            │ K tile │  │warp 0│warp 1 │
            │  of a  │  ├──────┼───────┤
            │        │  │warp 2│warp 3 │
            └────────┘  └──────┴───────┘

Tensor cores finish a K tile sooner than global memory can deliver one. So shared memory is a ring
of buffers, or *stages*: while one is multiplied, the next are being filled. With two stages this is
double buffering, and a third gives each copy twice as long to arrive.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy import float32, uint32

from refnet.compiler.notices import slow_to_compile
from refnet.cuda.language import Registers, cuda, device_function, unrolled
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.runtime.launch import CACHED_PLANS, ceil_div, launch
from refnet.cuda.tuned.device.accumulators import fill
from refnet.cuda.tuned.device.instructions import commit_copies, wait_for_copies
from refnet.cuda.tuned.device.layout import WARP
from refnet.cuda.tuned.device.tensor_cores import (
    column_of,
    fragment_shape,
    load_fragment,
    mma_AB,
    mma_ABt,
    store_fragment,
)
from refnet.cuda.tuned.device.tiles import Matrix, Tile, copy_tile
from refnet.cuda.tuned.reduction import sum_rows

__all__: list[str] = []  # NumPy's twin of this file is cpu/matmul.py.

THREADS = 4 * WARP
STAGES = 3
STILL_IN_FLIGHT = STAGES - 2  # the later K tiles that may still be arriving while one is multiplied
# The side of a block tile, and the depth of a K tile. Either way the stages fill Numba's 48 KB.
LARGE, SMALL = (128, 32), (64, 64)
BUSY_BLOCKS = 128  # about one for each multiprocessor of a large GPU
# Blocks are numbered in groups of this many rows of block tiles, so that the 256 or so blocks that
# run at once cover a square part of c.
GROUP_ROWS = 16
MIN_K_PER_SPLIT = 256


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    k_per_split: int


def tensor_core_matmul(
    dtype: np.dtype,
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None,
    transpose_a: bool,
    transpose_b: bool,
) -> DeviceArray:
    """`matmul` for 16-bit arrays. The result has `dtype`, which is theirs or float32."""
    has_bias = bias is not None
    kernel, grid, sizes = _plan(a.shape, b.shape, has_bias, transpose_a, transpose_b)
    shape, splits = (*a.shape[:-2], sizes.m, sizes.n), grid[1]
    c = empty(shape, dtype) if splits == 1 else empty((1, splits, math.prod(shape)), float32)
    launch(kernel, grid, THREADS, a, b, bias if has_bias else a, has_bias, sizes, c, real=float32)
    return c if splits == 1 else sum_rows(c, dtype).reshape(shape)


@lru_cache(CACHED_PLANS)
def _plan(
    a_shape: tuple[int, ...],
    b_shape: tuple[int, ...],
    has_bias: bool,
    transpose_a: bool,
    transpose_b: bool,
) -> tuple[Kernel, tuple[int, int], Sizes]:
    *batch_shape, a_rows, a_cols = map(int, a_shape)
    m, k = (a_cols, a_rows) if transpose_a else (a_rows, a_cols)
    n, batch = int(b_shape[-2 if transpose_b else -1]), math.prod(batch_shape)

    def count_tiles(block_tile: int) -> int:
        return batch * ceil_div(m, block_tile) * ceil_div(n, block_tile)

    large = min(m, n) > SMALL[0] and count_tiles(LARGE[0]) >= BUSY_BLOCKS
    block_tile, block_k = LARGE if large else SMALL
    tiles = count_tiles(block_tile)

    # Split-K for a weight's gradient, as in matmul.py. The partial results stay in float32.
    splits = 1
    if transpose_a and not has_bias and not large:
        splits = max(1, min(k // MIN_K_PER_SPLIT, 4 * BUSY_BLOCKS // max(tiles, 1)))
    sizes = Sizes(batch, m, n, k, k_per_split=block_k * ceil_div(k, block_k * splits))
    return _kernel(block_tile, block_k, transpose_a, transpose_b), (tiles, splits), sizes


@cache
def _kernel(block_tile: int, block_k: int, transpose_a: bool, transpose_b: bool) -> Kernel:
    # A tile lies in shared memory as it does in global memory, and ldmatrix does any transposing.
    a_stages = (STAGES, block_k, block_tile) if transpose_a else (STAGES, block_tile, block_k)
    b_stages = (STAGES, block_tile, block_k) if transpose_b else (STAGES, block_k, block_tile)
    mma = mma_ABt if transpose_b else mma_AB
    warp_tile = block_tile // 2
    a_shape, acc_shape = fragment_shape(warp_tile, block_k), fragment_shape(warp_tile, warp_tile)

    @slow_to_compile("the tensor-core matmul")
    @cuda.jit(launch_bounds=(THREADS, 2))
    def tensor_core_matmul_kernel(
        a: Buffer, b: Buffer, bias: Buffer, has_bias: bool, sizes: Sizes, c: Buffer
    ) -> None:
        """A block reads a strip of a and one of b, and writes one block tile of c."""
        batch, m, n, k, k_per_split = sizes
        product, top, left = _find_block_tile(m, n, block_tile)
        warp, split = cuda.threadIdx.x // WARP, cuda.blockIdx.y
        warp_top, warp_left = warp // 2 * warp_tile, warp % 2 * warp_tile
        k_start = split * k_per_split
        k_stop = min(k_start + k_per_split, k)

        a_matrix = _operand(a, product, m, k, transpose_a)
        b_matrix = _operand(b, product, k, n, transpose_b)
        a_shared = cuda.shared.array(a_stages, a.dtype, alignment=128)
        b_shared = cuda.shared.array(b_stages, b.dtype, alignment=128)
        my_a, acc = cuda.local.array(a_shape, a.dtype), cuda.local.array(acc_shape, float32)
        fill(acc, 0)

        def prefetch(stage: int | uint32, k_first: int) -> None:
            if k_first < k_stop:
                _copy(a_shared[stage], a_matrix, top, k_first, transpose_a)
                _copy(b_shared[stage], b_matrix, k_first, left, transpose_b)
            commit_copies()  # Past the end the group is empty, but the waits still count it.

        for stage in range(STAGES - 1):
            prefetch(stage, k_start + stage * block_k)

        ready, free = uint32(0), uint32(STAGES - 1)  # the stages to multiply and to fill
        for k_first in range(k_start, k_stop, block_k):
            wait_for_copies(STILL_IN_FLIGHT)
            # Past this barrier all of this K tile has arrived, and no warp is still reading the
            # one before, whose stage can therefore be filled again.
            cuda.syncthreads()
            prefetch(free, k_first + (STAGES - 1) * block_k)
            load_fragment(my_a, a_shared[ready], top=warp_top, transposed=transpose_a)
            mma(acc, my_a, b_shared[ready], left=warp_left)
            ready, free = uint32(0 if ready == STAGES - 1 else ready + 1), ready

        if has_bias:
            _add_bias(acc, bias, left + warp_left, n)
        c_matrix = Matrix(c, (split * batch + product) * m * n, m, n)
        store_fragment(acc, c_matrix, top=top + warp_top, left=left + warp_left)

    return tensor_core_matmul_kernel


@device_function
def _find_block_tile(m: int, n: int, block_tile: int) -> tuple[int, int, int]:
    """Which product of the batch this block works on, and the first row and column of its tile.

    Blocks go down a group of rows before they go across, as in Triton's matmul tutorial. Those that
    run together then share rows of a and columns of b, which they find in the L2 cache.

        0  2  4
        1  3  5      the order of the blocks, if GROUP_ROWS were 2
        6  7  8
    """
    tiles_m, tiles_n = (m + block_tile - 1) // block_tile, (n + block_tile - 1) // block_tile
    product, tile = divmod(cuda.blockIdx.x, tiles_m * tiles_n)
    group, in_group = divmod(tile, GROUP_ROWS * tiles_n)
    col, row = divmod(in_group, min(GROUP_ROWS, tiles_m - group * GROUP_ROWS))
    return product, (group * GROUP_ROWS + row) * block_tile, col * block_tile


@device_function
def _operand(x: Buffer, product: int, rows: int, cols: int, transposed: bool) -> Matrix:
    """One matrix of a batch, as it lies in memory. It is rows × cols after any transposing."""
    start = product * rows * cols
    return Matrix(x, start, cols, rows) if transposed else Matrix(x, start, rows, cols)


@device_function
def _copy(tile: Tile, matrix: Matrix, top: int, left: int, transposed: bool) -> None:
    """Start to copy the tile whose corner is at (top, left) after any transposing."""
    row, col = (left, top) if transposed else (top, left)
    copy_tile(tile, matrix, row, col, THREADS)


@device_function
def _add_bias(acc: Registers, bias: Buffer, left: int, n: int) -> None:
    for c in unrolled(acc.shape[1]):
        col = left + column_of(c)
        value = float32(bias[col]) if col < n else float32(0)
        for r in unrolled(acc.shape[0]):
            acc[r, c] += value
