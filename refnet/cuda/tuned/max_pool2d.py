"""Max pooling, with a thread for each result and its sources in shared memory.

Where windows overlap, the plain forward kernel loads each pixel from global memory several times,
and the plain backward kernel loads a window's argmax once for each of its pixels. Here a block
stages a tile and its halo in shared memory, with coalesced loads, and the repeated reads go there.
`device/image_tiles.py` describes this tiling.
"""

from functools import cache

import numpy as np

from refnet._util.dtypes import compute_type
from refnet._util.windows import Windows
from refnet.cuda.language import Real, cuda, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.image_tiles import (
    THREADS,
    TILE_SIZE,
    Tiling,
    find_tiles,
    launch_tiles,
    offset_of,
    pixels_of,
    plan_tiles,
    position_of,
    read,
    size_of,
    stage,
    windows_of,
)

__all__ = ["max_pool2d_backward", "max_pool2d_forward"]


def max_pool2d_forward(
    x: DeviceArray, rows: Windows, cols: Windows
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    """y = the maximum of each window, and argmax = the number of the tap that holds it.

    As in PyTorch, the first of several equal values wins, but the last of several NaNs does.
    The padding is never looked at, so it cannot win, even against -inf.

    x: (planes, height, width). y, argmax: (planes, out height, out width).
    """
    tiling = plan_tiles(x.shape[0], rows, cols, backward=False)
    y = empty(tiling.results, x.dtype)
    # A tap's number usually fits in a byte, where PyTorch's index into the image takes eight.
    argmax = empty(y.shape, np.min_scalar_type(rows.size * cols.size - 1))
    launch_tiles(_forward, compute_type(x.dtype).type, tiling, x, rows, cols, y, argmax)
    return y, (argmax,)


@cache
def _forward(real: Real) -> Kernel:
    @cuda.jit(launch_bounds=THREADS)
    def max_pool2d_forward_kernel(
        tiling: Tiling, x: Buffer, rows: Windows, cols: Windows, y: Buffer, argmax: Buffer
    ) -> None:
        windows, pixels = find_tiles(tiling, rows, cols, pixels_of)
        x_shared = cuda.shared.array(TILE_SIZE, real)
        stage(x_shared, x, pixels)

        for k in range(cuda.threadIdx.x, size_of(windows), cuda.blockDim.x):
            plane, out_row, out_col = position_of(windows, k)
            (top, bottom), (left, right) = pixels_of(rows, out_row), pixels_of(cols, out_col)
            best, best_row, best_col = real(-math.inf), top, left
            for in_row in range(top, bottom):
                for in_col in range(left, right):
                    value = read(x_shared, x, pixels, plane, in_row, in_col)
                    if value > best or value != value:
                        best, best_row, best_col = value, in_row, in_col
            offset = offset_of(windows, plane, out_row, out_col)
            y[offset] = best
            argmax[offset] = _tap(rows, cols, out_row, out_col, best_row, best_col)

    return max_pool2d_forward_kernel


def max_pool2d_backward(
    dy: DeviceArray, argmax: DeviceArray, rows: Windows, cols: Windows
) -> DeviceArray:
    """A pixel's dx = the sum of dy over the windows whose maximum it is.

    dy, argmax: (planes, out height, out width). dx: (planes, height, width).
    """
    tiling = plan_tiles(dy.shape[0], rows, cols, backward=True)
    dx = empty(tiling.results, dy.dtype)
    launch_tiles(_backward, compute_type(dy.dtype).type, tiling, dy, argmax, rows, cols, dx)
    return dx


@cache
def _backward(real: Real) -> Kernel:
    @cuda.jit(launch_bounds=THREADS)
    def max_pool2d_backward_kernel(
        tiling: Tiling, dy: Buffer, argmax: Buffer, rows: Windows, cols: Windows, dx: Buffer
    ) -> None:
        pixels, windows = find_tiles(tiling, rows, cols, windows_of)
        dy_shared = cuda.shared.array(TILE_SIZE, real)
        argmax_shared = cuda.shared.array(TILE_SIZE, np.uint32)
        stage(dy_shared, dy, windows)
        stage(argmax_shared, argmax, windows)

        for k in range(cuda.threadIdx.x, size_of(pixels), cuda.blockDim.x):
            plane, in_row, in_col = position_of(pixels, k)
            (top, bottom), (left, right) = windows_of(rows, in_row), windows_of(cols, in_col)
            total = real(0)
            for out_row in range(top, bottom):
                for out_col in range(left, right):
                    winner = read(argmax_shared, argmax, windows, plane, out_row, out_col)
                    if winner == _tap(rows, cols, out_row, out_col, in_row, in_col):
                        total += read(dy_shared, dy, windows, plane, out_row, out_col)
            dx[offset_of(pixels, plane, in_row, in_col)] = total

    return max_pool2d_backward_kernel


@device_function
def _tap(rows: Windows, cols: Windows, out_row: int, out_col: int, in_row: int, in_col: int) -> int:
    """The number of a pixel within a window."""
    i = in_row - (out_row * rows.stride - rows.padding)
    j = in_col - (out_col * cols.stride - cols.padding)
    return i * cols.size + j
