"""Tiles of images in shared memory, for kernels whose results each depend on a few sources.

In pooling's forward pass the results are windows and the sources are pixels. In the backward pass
it is the other way round: each pixel gathers from its windows, so that no atomics are needed.

A block takes a tile of the results. It copies all of their sources to shared memory with coalesced
loads, and its threads then read them from there as often as windows overlap. Only the halo, the rim
that neighbouring tiles have in common, is read from global memory twice.
"""

from bisect import bisect_right
from functools import lru_cache
from typing import Any, NamedTuple

from numpy import int64, uint32, uint64

from refnet._util.windows import Windows
from refnet.cuda.language import DeviceFunction, Real, cuda, device_function
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.runtime.launch import CACHED_PLANS, KernelFactory, ceil_div, launch
from refnet.cuda.tuned.device.layout import WARP

THREADS = 256
TILE_SIZE = 4096  # the most sources, and the most results, of one block
TILE_WIDTH = 128  # A squarer tile would have less halo, but shorter runs of coalesced loads.

Shape = tuple[int, int, int]  # planes, height, width
Position = tuple[int, int, int]  # plane, row, column


class Tiling(NamedTuple):
    results: Shape
    sources: Shape
    tile: Shape  # of the results of one block
    staged: bool  # False if one result has more sources than shared memory holds


class Tile(NamedTuple):
    """One block's part of the results, or of the sources."""

    corner: Position
    shape: Shape
    whole: Shape
    staged: bool


@lru_cache(CACHED_PLANS)
def plan_tiles(planes: int, rows: Windows, cols: Windows, *, backward: bool) -> Tiling:
    """The largest tiles that fit in shared memory.

    A tile is first made as wide as is useful. It then gets as many rows as fit, and then planes.
    """
    pixels, windows = (planes, rows.pixels, cols.pixels), (planes, rows.outputs, cols.outputs)
    results, sources = (pixels, windows) if backward else (windows, pixels)

    def extent(axis: Windows, n: int) -> int:
        """The room that n neighbouring results need: n, or their sources if those are more."""
        if backward:
            return max(n, min(axis.outputs, (n + axis.size - 2) // axis.stride + 1))
        return max(n, min(axis.pixels, (n - 1) * axis.stride + axis.size))

    def most(axis: Windows, of: int, limit: int) -> int:
        return max(1, bisect_right(range(1, of + 1), limit, key=lambda n: extent(axis, n)))

    if extent(rows, 1) * extent(cols, 1) > TILE_SIZE:
        height, width = min(results[1], THREADS // WARP), min(results[2], WARP)
        return Tiling(results, sources, (THREADS // (height * width), height, width), staged=False)
    useful_width = max(TILE_WIDTH, TILE_SIZE // extent(rows, results[1]))
    width = most(cols, results[2], min(useful_width, TILE_SIZE // extent(rows, 1)))
    height = most(rows, results[1], TILE_SIZE // extent(cols, width))
    tile_planes = TILE_SIZE // (extent(rows, height) * extent(cols, width))
    return Tiling(results, sources, (tile_planes, height, width), staged=True)


def launch_tiles(factory: KernelFactory, real: type, tiling: Tiling, *args: Any) -> None:
    """Run `factory(real)` on `(tiling, *args)`, with a block for each tile."""
    planes, down, across = map(ceil_div, tiling.results, tiling.tile)
    results = tiling.results[0] * tiling.results[1] * tiling.results[2]
    threads = min(THREADS, WARP * ceil_div(results, WARP))
    launch(factory(real), (planes * down * across, 1), threads, tiling, *args, real=real)


@device_function
def pixels_of(axis: Windows, window: int) -> tuple[int, int]:
    """The start and the stop of a window's pixels, without the padding."""
    start = window * axis.stride - axis.padding
    return max(start, 0), min(start + axis.size, axis.pixels)


@device_function
def windows_of(axis: Windows, pixel: int) -> tuple[int, int]:
    """The start and the stop of the windows that hold a pixel. A long stride may leave none."""
    padded = pixel + axis.padding
    start = _divide(max(padded - axis.size + axis.stride, 0), axis.stride)
    return min(start, axis.outputs), min(_divide(padded, axis.stride) + 1, axis.outputs)


@device_function
def find_tiles(
    tiling: Tiling, rows: Windows, cols: Windows, sources_of: DeviceFunction
) -> tuple[Tile, Tile]:
    """This block's results, and their sources. `sources_of` is `pixels_of` or `windows_of`."""
    whole, (planes, height, width) = tiling.results, tiling.tile
    down, across = _divide(whole[1] + height - 1, height), _divide(whole[2] + width - 1, width)
    plane, top, left = _unravel(cuda.blockIdx.x, down, across)
    plane, top, left = plane * planes, top * height, left * width
    planes = min(planes, whole[0] - plane)
    height, width = min(height, whole[1] - top), min(width, whole[2] - left)
    results = Tile((plane, top, left), (planes, height, width), whole, staged=False)

    top, bottom = sources_of(rows, top)[0], sources_of(rows, top + height - 1)[1]
    left, right = sources_of(cols, left)[0], sources_of(cols, left + width - 1)[1]
    shape = (planes, bottom - top, right - left)
    return results, Tile((plane, top, left), shape, tiling.sources, tiling.staged)


@device_function
def size_of(tile: Tile) -> int:
    return tile.shape[0] * tile.shape[1] * tile.shape[2]


@device_function
def position_of(tile: Tile, k: int) -> Position:
    """Where in the whole array a tile's k-th element is. Neighbours in k lie along a row."""
    plane, row, col = _unravel(k, tile.shape[1], tile.shape[2])
    return tile.corner[0] + plane, tile.corner[1] + row, tile.corner[2] + col


@device_function
def offset_of(tile: Tile, plane: int, row: int, col: int) -> uint64:
    return uint64((plane * tile.whole[1] + row) * tile.whole[2] + col)


@device_function
def stage(shared: Buffer, x: Buffer, tile: Tile) -> None:
    """Copy a tile to shared memory. Every thread of the block must make this call."""
    if tile.staged:
        for k in range(cuda.threadIdx.x, size_of(tile), cuda.blockDim.x):
            plane, row, col = position_of(tile, k)
            shared[uint32(k)] = x[offset_of(tile, plane, row, col)]
    cuda.syncthreads()


@device_function
def read(shared: Buffer, x: Buffer, tile: Tile, plane: int, row: int, col: int) -> Real:
    """x[plane, row, col] in the type of `shared`, and from there if the tile is staged."""
    if not tile.staged:
        return shared.dtype.type(x[offset_of(tile, plane, row, col)])
    plane, row, col = plane - tile.corner[0], row - tile.corner[1], col - tile.corner[2]
    return shared[uint32((plane * tile.shape[1] + row) * tile.shape[2] + col)]


@device_function
def _unravel(k: int, height: int, width: int) -> Position:
    row = _divide(k, width)
    plane = _divide(row, height)
    return plane, row - plane * height, k - row * width


@device_function
def _divide(a: int, b: int) -> Any:
    """a // b for small numbers that are not negative. In 32 bits it is far cheaper."""
    return int64(uint32(a) // uint32(b))
