"""Average pooling."""

from numba import cuda
from numpy import float64

from refnet._util.windows import Windows
from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.windows import pixels_in, start_of, windows_over

__all__ = ["avg_pool2d_backward", "avg_pool2d_forward"]


def avg_pool2d_forward(
    x: DeviceArray, rows: Windows, cols: Windows, count_padding: bool
) -> DeviceArray:
    y = empty((len(x), rows.outputs, cols.outputs), x.dtype)
    blocks, threads = cover(y.size)
    launch(avg_pool2d_forward_kernel)[blocks, threads](x, rows, cols, count_padding, y)
    return y


@cuda.jit
def avg_pool2d_forward_kernel(
    x: Array, rows: Windows, cols: Windows, count_padding: bool, y: Array
) -> None:
    """One thread computes the mean of one window."""
    index = cuda.grid(1)
    if index < y.size:
        plane, out_row, out_col = unravel_3d(index, y.shape)
        total = float64(0)
        for row in pixels_in(out_row, rows):
            for col in pixels_in(out_col, cols):
                total += x[plane, row, col]
        divisor = _counted_taps(out_row, rows, count_padding)
        divisor *= _counted_taps(out_col, cols, count_padding)
        y[plane, out_row, out_col] = total / divisor


def avg_pool2d_backward(
    dy: DeviceArray, rows: Windows, cols: Windows, count_padding: bool
) -> DeviceArray:
    dx = empty((len(dy), rows.pixels, cols.pixels), dy.dtype)
    blocks, threads = cover(dx.size)
    launch(avg_pool2d_backward_kernel)[blocks, threads](dy, rows, cols, count_padding, dx)
    return dx


@cuda.jit
def avg_pool2d_backward_kernel(
    dy: Array, rows: Windows, cols: Windows, count_padding: bool, dx: Array
) -> None:
    """One thread computes one pixel of dx, from the windows that hold it."""
    index = cuda.grid(1)
    if index < dx.size:
        plane, row, col = unravel_3d(index, dx.shape)
        total = float64(0)
        for out_row in windows_over(row, rows):
            for out_col in windows_over(col, cols):
                divisor = _counted_taps(out_row, rows, count_padding)
                divisor *= _counted_taps(out_col, cols, count_padding)
                total += dy[plane, out_row, out_col] / divisor
        dx[plane, row, col] = total


@cuda.jit(device=True)
def _counted_taps(window: int, windows: Windows, count_padding: bool) -> int:
    """With ceil_mode the last window may reach beyond the padding. That part never counts."""
    start = start_of(window, windows)
    margin = windows.padding if count_padding else 0
    return min(start + windows.size, windows.pixels + margin) - max(start, -margin)
