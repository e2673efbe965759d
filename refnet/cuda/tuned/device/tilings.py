"""Matmul's two ways of multiplying K tiles, behind one interface, for operands that are gathered.

A thread gathers its fragment of a K tile from one k, and from every `ranks`-th row starting at its
`rank`. Neighbouring threads then read neighbouring elements, whichever way the operand lies.
"""

from functools import cache
from typing import NamedTuple

from refnet.cuda.language import (
    DeviceFunction,
    Real,
    Registers,
    cuda,
    device_function,
    store_vector,
    unrolled,
)
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.tuned.device import tensor_cores
from refnet.cuda.tuned.device.layout import WARP
from refnet.cuda.tuned.device.register_tiles import BLOCK_K, PADDING, VEC_SIZE, k_tile_product
from refnet.cuda.tuned.device.tiles import Tile, swizzled


class Tiling(NamedTuple):
    threads: int
    block_tile: int
    block_k: int
    shared_shape: tuple[int, ...]  # of one operand's two buffers
    acc_shape: tuple[int, int]
    store_shared: DeviceFunction  # (shared, buffer, values, rank, k) stores a thread's fragment
    multiply: DeviceFunction  # (acc, a_shared, b_shared, buffer) adds one K tile's product
    row_of: DeviceFunction  # the row of the block tile that a thread has in acc[i]
    column_of: DeviceFunction  # the column that it has in acc[:, j]


@cache
def register_tiling(real: Real, block_tile: int, register_tile: int) -> Tiling:
    """A thread stores its fragment as one vector, which shuffles the rows and the columns.

    `row_of` and `column_of` undo that. With 8 ranks, a row of shared memory holds

        0 8 16 24 | 1 9 17 25 | ... | 7 15 23 31

    so neighbouring threads also end up with neighbouring results, and their stores are coalesced.
    """
    side, ranks = block_tile // register_tile, block_tile // VEC_SIZE
    shared_ld = block_tile + PADDING
    buffer_size = BLOCK_K * shared_ld
    multiply_at = k_tile_product(real, block_tile, register_tile)

    @device_function
    def store_shared(shared: Buffer, buffer: int, values: Registers, rank: int, k: int) -> None:
        at = buffer * buffer_size + k * shared_ld + rank * VEC_SIZE
        store_vector(values, k=0, array=shared, offset=at, count=VEC_SIZE)

    @device_function
    def multiply(acc: Registers, a_shared: Buffer, b_shared: Buffer, buffer: int) -> None:
        multiply_at(acc, a_shared, b_shared, buffer * buffer_size)

    @device_function
    def row_of(i: int) -> int:
        return cuda.threadIdx.x // side + i // VEC_SIZE * side + i % VEC_SIZE * ranks

    @device_function
    def column_of(j: int) -> int:
        return cuda.threadIdx.x % side + j // VEC_SIZE * side + j % VEC_SIZE * ranks

    shapes = (2 * buffer_size,), (register_tile, register_tile)
    functions = store_shared, multiply, row_of, column_of
    return Tiling(side * side, block_tile, BLOCK_K, *shapes, *functions)


@cache
def tensor_core_tiling() -> Tiling:
    """Each of four warps has a quarter of the block tile, as in tensor_core_matmul.py.

    A K tile is one mma deep. In a deeper one a thread would gather from more rows, whose positions
    would not fit in its registers.
    """
    threads, block_tile, block_k = 4 * WARP, 64, 16
    warp_tile, ranks = block_tile // 2, threads // block_k
    a_shape = tensor_cores.fragment_shape(warp_tile, block_k)

    @device_function
    def store_shared(shared: Tile, buffer: int, values: Registers, rank: int, k: int) -> None:
        tile = shared[buffer]
        for i in unrolled(len(values)):
            row = rank + i * ranks
            tile[row, swizzled(tile, row, k) % block_k] = values[i]

    @device_function
    def warp_corner() -> tuple[int, int]:
        warp = cuda.threadIdx.x // WARP
        return warp // 2 * warp_tile, warp % 2 * warp_tile

    @device_function
    def multiply(acc: Registers, a_shared: Tile, b_shared: Tile, buffer: int) -> None:
        warp_top, warp_left = warp_corner()
        my_a = cuda.local.array(a_shape, a_shared.dtype)
        tensor_cores.load_fragment(my_a, a_shared[buffer], top=warp_top)
        tensor_cores.mma_ABt(acc, my_a, b_shared[buffer], left=warp_left)

    @device_function
    def row_of(i: int) -> int:
        return warp_corner()[0] + tensor_cores.row_of(i)

    @device_function
    def column_of(j: int) -> int:
        return warp_corner()[1] + tensor_cores.column_of(j)

    shapes = (2, block_tile, block_k), tensor_cores.fragment_shape(warp_tile, warp_tile)
    functions = store_shared, multiply, row_of, column_of
    return Tiling(threads, block_tile, block_k, *shapes, *functions)
