"""Matrix products without tensor cores, in which each thread accumulates a register tile.

Shared memory holds a K tile of each operand as (k, mn), where `mn` is m for a and n for b. With a
register tile of 8 × 8, every 16 values that a thread reads from there feed 64 multiply-adds. Matmul
and convolution differ only in how they fill the K tiles and where they store the result.
"""

from functools import cache

from numpy import float64

from refnet.cuda.language import DeviceFunction, Real, Registers, cuda, device_function, load_vector
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.runtime.launch import ceil_div

BLOCK_K = 8
VEC_SIZE = 4  # Each thread loads one vector of each operand's K tile.
PADDING = VEC_SIZE  # after each row in shared memory, so that a column lies in different banks
LARGE, SMALL = (128, 8), (32, 4)  # the side of a block tile, and of a register tile
BUSY_BLOCKS = 128  # about one for each multiprocessor of a large GPU
MIN_K_PER_SPLIT = 256


def choose_tiles(real: Real, batch: int, m: int, n: int) -> tuple[int, int]:
    """LARGE if that still fills the GPU. In float64 it would not fit in the registers."""
    fills_the_gpu = batch * count_tiles(m, n, LARGE[0]) >= BUSY_BLOCKS
    return LARGE if real is not float64 and min(m, n) > 64 and fills_the_gpu else SMALL


def count_tiles(m: int, n: int, block_tile: int) -> int:
    return ceil_div(m, block_tile) * ceil_div(n, block_tile)


def count_splits(k: int, tiles: int) -> int:
    """Split-K gives each tile to this many blocks, which each sum a part of k."""
    return max(1, min(k // MIN_K_PER_SPLIT, 8 * BUSY_BLOCKS // max(tiles, 1)))


@device_function
def find_block_tile(m: int, n: int, block_tile: int, batched: bool) -> tuple[int, int, int]:
    """Which product of the batch this block works on, and the first row and column of its tile."""
    tiles_m, tiles_n = (m + block_tile - 1) // block_tile, (n + block_tile - 1) // block_tile
    tile_row, left = cuda.blockIdx.x // tiles_n, cuda.blockIdx.x % tiles_n * block_tile
    if batched:
        return tile_row // tiles_m, tile_row % tiles_m * block_tile, left
    return 0, tile_row * block_tile, left


@cache
def k_tile_product(real: Real, block_tile: int, register_tile: int) -> DeviceFunction:
    """The function that adds the product of two K tiles to a thread's register tile."""
    side = block_tile // register_tile  # threads along each side of the block tile
    shared_ld = block_tile + PADDING

    @device_function
    def add_outer_product(
        acc: Registers, a_shared: Buffer, a_at: int, b_shared: Buffer, b_at: int
    ) -> None:
        """One step in k: this thread's fragment of a column of a, times that of a row of b."""
        my_a = cuda.local.array(register_tile, real)
        my_b = cuda.local.array(register_tile, real)
        # A thread's vectors lie `side` vectors apart, so that a warp reads neighbouring ones.
        for i in range(0, register_tile, VEC_SIZE):
            load_vector(my_a, i, a_shared, a_at + i * side, VEC_SIZE)
            load_vector(my_b, i, b_shared, b_at + i * side, VEC_SIZE)
        for i in range(register_tile):
            for j in range(register_tile):
                acc[i, j] += my_a[i] * my_b[j]

    @device_function
    def multiply(acc: Registers, a_shared: Buffer, b_shared: Buffer, buffer: int) -> None:
        """Each tile starts at the offset `buffer` in its array."""
        a_at = buffer + cuda.threadIdx.x // side * VEC_SIZE
        b_at = buffer + cuda.threadIdx.x % side * VEC_SIZE
        # The compiler will not unroll a loop this long, so the BLOCK_K steps are written out.
        add_outer_product(acc, a_shared, a_at + 0 * shared_ld, b_shared, b_at + 0 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 1 * shared_ld, b_shared, b_at + 1 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 2 * shared_ld, b_shared, b_at + 2 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 3 * shared_ld, b_shared, b_at + 3 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 4 * shared_ld, b_shared, b_at + 4 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 5 * shared_ld, b_shared, b_at + 5 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 6 * shared_ld, b_shared, b_at + 6 * shared_ld)
        add_outer_product(acc, a_shared, a_at + 7 * shared_ld, b_shared, b_at + 7 * shared_ld)

    return multiply
