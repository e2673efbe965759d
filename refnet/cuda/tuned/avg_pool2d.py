"""Average pooling, with a thread for each result and its sources in shared memory.

The plain kernels read a value from global memory again for every window that holds it, and with a
stride a warp's loads leave gaps. Here shared-memory tiling with a halo answers both: a block copies
its part of the image once, with coalesced loads, and its threads sum their windows from that copy.
"""

from functools import cache

from refnet._util.dtypes import compute_type
from refnet._util.windows import Windows
from refnet.cuda.language import Real, cuda, device_function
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

__all__ = ["avg_pool2d_backward", "avg_pool2d_forward"]


def avg_pool2d_forward(
    x: DeviceArray, rows: Windows, cols: Windows, count_padding: bool
) -> DeviceArray:
    """y = the sum of each window / divisor.

    The divisor counts the taps on the image, and with `count_padding` those on its padding too.

    x: (planes, height, width). y: (planes, out height, out width).
    """
    tiling = plan_tiles(x.shape[0], rows, cols, backward=False)
    y = empty(tiling.results, x.dtype)
    launch_tiles(_forward, compute_type(x.dtype).type, tiling, x, rows, cols, count_padding, y)
    return y


@cache
def _forward(real: Real) -> Kernel:
    @cuda.jit(launch_bounds=THREADS)
    def avg_pool2d_forward_kernel(
        tiling: Tiling, x: Buffer, rows: Windows, cols: Windows, count_padding: bool, y: Buffer
    ) -> None:
        windows, pixels = find_tiles(tiling, rows, cols, pixels_of)
        x_shared = cuda.shared.array(TILE_SIZE, real)
        stage(x_shared, x, pixels)

        for k in range(cuda.threadIdx.x, size_of(windows), cuda.blockDim.x):
            plane, out_row, out_col = position_of(windows, k)
            (top, bottom), (left, right) = pixels_of(rows, out_row), pixels_of(cols, out_col)
            total = real(0)
            for in_row in range(top, bottom):
                row_total = real(0)
                for in_col in range(left, right):
                    row_total += read(x_shared, x, pixels, plane, in_row, in_col)
                total += row_total
            divisor = _divisor(rows, cols, out_row, out_col, count_padding)
            y[offset_of(windows, plane, out_row, out_col)] = total / real(divisor)

    return avg_pool2d_forward_kernel


def avg_pool2d_backward(
    dy: DeviceArray, rows: Windows, cols: Windows, count_padding: bool
) -> DeviceArray:
    """A pixel's dx = the sum of dy / divisor over the windows that hold it.

    dy: (planes, out height, out width). dx: (planes, height, width).
    """
    tiling = plan_tiles(dy.shape[0], rows, cols, backward=True)
    dx = empty(tiling.results, dy.dtype)
    launch_tiles(_backward, compute_type(dy.dtype).type, tiling, dy, rows, cols, count_padding, dx)
    return dx


@cache
def _backward(real: Real) -> Kernel:
    @cuda.jit(launch_bounds=THREADS)
    def avg_pool2d_backward_kernel(
        tiling: Tiling, dy: Buffer, rows: Windows, cols: Windows, count_padding: bool, dx: Buffer
    ) -> None:
        pixels, windows = find_tiles(tiling, rows, cols, windows_of)
        dy_shared = cuda.shared.array(TILE_SIZE, real)
        stage(dy_shared, dy, windows)

        for k in range(cuda.threadIdx.x, size_of(pixels), cuda.blockDim.x):
            plane, in_row, in_col = position_of(pixels, k)
            (top, bottom), (left, right) = windows_of(rows, in_row), windows_of(cols, in_col)
            total = real(0)
            for out_row in range(top, bottom):
                row_total = real(0)
                for out_col in range(left, right):
                    my_dy = read(dy_shared, dy, windows, plane, out_row, out_col)
                    row_total += my_dy / real(_divisor(rows, cols, out_row, out_col, count_padding))
                total += row_total
            dx[offset_of(pixels, plane, in_row, in_col)] = total

    return avg_pool2d_backward_kernel


@device_function
def _divisor(rows: Windows, cols: Windows, out_row: int, out_col: int, count_padding: bool) -> int:
    return _counted_taps(rows, out_row, count_padding) * _counted_taps(cols, out_col, count_padding)


@device_function
def _counted_taps(windows: Windows, window: int, count_padding: bool) -> int:
    """With ceil_mode the last window may reach beyond the padding. That part never counts."""
    start = window * windows.stride - windows.padding
    margin = windows.padding if count_padding else 0
    return min(start + windows.size, windows.pixels + margin) - max(start, -margin)
