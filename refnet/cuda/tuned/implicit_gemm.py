"""A matrix product whose matrices exist only as rules for finding their elements.

This is the implicit GEMM of cuDNN (Chetlur et al., 2014). Each K tile of an unfolded array is
gathered straight into shared memory, so the unfolded copy is never made. From there on the work is
matmul's, on register tiles or on tensor cores. One kernel serves all three products of a
convolution, since they differ only in those rules.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from numpy import int64, uint64

from refnet._util.dtypes import compute_type
from refnet.compiler.notices import slow_to_compile
from refnet.cuda.language import Real, Registers, cuda, device_function, unrolled
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.runtime.launch import ceil_div, launch
from refnet.cuda.tuned.convert import zeros
from refnet.cuda.tuned.device.register_tiles import (
    choose_tiles,
    count_splits,
    count_tiles,
    find_block_tile,
)
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.cuda.tuned.device.tilings import Tiling, register_tiling, tensor_core_tiling
from refnet.cuda.tuned.device.unfolding import Unfolded, find, gather, keep, locate
from refnet.cuda.tuned.reduction import sum_rows

__all__: list[str] = []  # NumPy makes the unfolded copy, and multiplies it with `@`.


class Product(NamedTuple):
    """c = a @ b.T. Both operands have k across, so the same code loads them."""

    a: Unfolded
    b: Unfolded
    c: Unfolded


def implicit_gemm(
    a: DeviceArray,
    b: DeviceArray,
    c_shape: tuple[int, ...],
    products: Sequence[Product],
    groups: int,
    bias: DeviceArray | None = None,
    split_k: bool = False,
) -> DeviceArray:
    """An array in which each product fills its own elements, and any others are 0.

    `bias` has an entry for each row of each group. It cannot be combined with `split_k`.
    """
    real, size = compute_type(a.dtype).type, math.prod(c_shape)
    sizes = [(p.c.down.length, p.c.across.length, p.a.across.length) for p in products]
    m, n, k = map(max, zip(*sizes, strict=True))
    if has_tensor_cores(a.dtype):
        tiling = tensor_core_tiling()
    else:
        tiling = register_tiling(real, *choose_tiles(real, groups, m, n))
    splits = count_splits(k, groups * count_tiles(m, n, tiling.block_tile)) if split_k else 1

    allocate = empty if sum(groups * m * n for m, n, _ in sizes) == size else zeros
    c = allocate(c_shape, a.dtype) if splits == 1 else allocate((1, splits, size), real)
    for product, (m, n, k) in zip(products, sizes, strict=True):
        grid = groups * count_tiles(m, n, tiling.block_tile), splits
        k_per_split = tiling.block_k * ceil_div(k, tiling.block_k * splits)
        args = (a, b, a if bias is None else bias, bias is not None, product, k_per_split, size, c)
        launch(_kernel(real, tiling), grid, tiling.threads, *args, real=real)
    return c if splits == 1 else sum_rows(c, a.dtype).reshape(c_shape)


@cache
def _kernel(real: Real, tiling: Tiling) -> Kernel:
    threads, block_tile, block_k, shared_shape, acc_shape = tiling[:5]
    store_shared, multiply, row_of, column_of = tiling[5:]
    ranks = threads // block_k  # the threads that gather from the same k
    per_thread, (acc_rows, acc_cols) = block_tile // ranks, acc_shape

    @device_function
    def find_fragment(rows: Registers, matrix: Unfolded, top: int) -> tuple[int, int]:
        """This thread's rank and k in each K tile. Its rows never change, and are located once."""
        thread = cuda.threadIdx.x
        if matrix.row_major:
            rank, k = thread // block_k, thread % block_k
        else:
            rank, k = thread % ranks, thread // ranks
        for i in unrolled(per_thread):
            keep(rows, i, locate(matrix.down, top + rank + i * ranks, matrix.width))
        return rank, k

    @slow_to_compile("the convolution")
    @cuda.jit(launch_bounds=(threads, 1))
    def implicit_gemm_kernel(
        a: Buffer,
        b: Buffer,
        bias: Buffer,
        has_bias: bool,
        product: Product,
        k_per_split: int,
        c_size: int,
        c: Buffer,
    ) -> None:
        a_matrix, b_matrix, c_matrix = product
        m, n, k = c_matrix.down.length, c_matrix.across.length, a_matrix.across.length
        group, top, left = find_block_tile(m, n, block_tile, batched=True)
        k_start = cuda.blockIdx.y * k_per_split
        k_stop = min(k_start + k_per_split, k)

        a_rows = cuda.local.array((per_thread, 3), int64)
        b_rows = cuda.local.array((per_thread, 3), int64)
        a_rank, a_k = find_fragment(a_rows, a_matrix, top)
        b_rank, b_k = find_fragment(b_rows, b_matrix, left)

        a_shared = cuda.shared.array(shared_shape, a.dtype, alignment=128)
        b_shared = cuda.shared.array(shared_shape, b.dtype, alignment=128)
        next_a = cuda.local.array(per_thread, a.dtype)
        next_b = cuda.local.array(per_thread, b.dtype)
        acc = cuda.local.array(acc_shape, real)
        for i in unrolled(acc_rows):
            for j in unrolled(acc_cols):
                acc[i, j] = real(0)

        # Double buffering, as in matmul.py: the loads of the next K tile are under way while this
        # one is multiplied, and they go to the other buffer.
        buffer = 0
        for k_first in range(k_start, k_stop + block_k, block_k):
            if k_first < k_stop:
                gather(next_a, a, a_matrix, group, a_rows, k_first + a_k)
                gather(next_b, b, b_matrix, group, b_rows, k_first + b_k)
            if k_first > k_start:
                multiply(acc, a_shared, b_shared, 1 - buffer)
            if k_first < k_stop:
                store_shared(a_shared, buffer, next_a, a_rank, a_k)
                store_shared(b_shared, buffer, next_b, b_rank, b_k)
            cuda.syncthreads()
            buffer = 1 - buffer

        # The epilogue adds the bias, and scatters the results to their places in c.
        c_start = cuda.blockIdx.y * c_size + group * c_matrix.group_step
        c_cols = cuda.local.array((acc_cols, 3), int64)
        for j in unrolled(acc_cols):
            keep(c_cols, j, locate(c_matrix.across, left + column_of(j), c_matrix.width))
        for i in unrolled(acc_rows):
            row = top + row_of(i)
            my_bias = real(bias[uint64(group * m + row)]) if has_bias and row < m else real(0)
            position = locate(c_matrix.down, row, c_matrix.width)
            for j in unrolled(acc_cols):
                offset, inside = find(c_matrix, c_cols, j, position)
                if inside:
                    c[uint64(c_start + offset)] = acc[i, j] + my_bias

    return implicit_gemm_kernel
