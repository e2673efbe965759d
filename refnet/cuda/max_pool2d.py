"""Max pooling."""

import math

import numpy as np
from numba import cuda
from numpy import float64

from refnet._util.windows import Windows
from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.windows import pixels_in, start_of, windows_over

__all__ = ["max_pool2d_backward", "max_pool2d_forward"]


def max_pool2d_forward(
    x: DeviceArray, rows: Windows, cols: Windows
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    y = empty((len(x), rows.outputs, cols.outputs), x.dtype)
    argmax = empty(y.shape, np.min_scalar_type(rows.size * cols.size - 1))
    blocks, threads = cover(y.size)
    launch(max_pool2d_forward_kernel)[blocks, threads](x, rows, cols, y, argmax)
    return y, (argmax,)


@cuda.jit
def max_pool2d_forward_kernel(
    x: Array, rows: Windows, cols: Windows, y: Array, argmax: Array
) -> None:
    """One thread finds the maximum of one window."""
    index = cuda.grid(1)
    if index < y.size:
        plane, out_row, out_col = unravel_3d(index, y.shape)
        best, best_tap = -math.inf, -1
        for row in pixels_in(out_row, rows):
            for col in pixels_in(out_col, cols):
                value = x[plane, row, col]
                if best_tap < 0 or value > best or math.isnan(value):
                    i, j = row - start_of(out_row, rows), col - start_of(out_col, cols)
                    best, best_tap = value, i * cols.size + j
        y[plane, out_row, out_col], argmax[plane, out_row, out_col] = best, best_tap


def max_pool2d_backward(
    dy: DeviceArray, argmax: DeviceArray, rows: Windows, cols: Windows
) -> DeviceArray:
    dx = empty((len(dy), rows.pixels, cols.pixels), dy.dtype)
    blocks, threads = cover(dx.size)
    launch(max_pool2d_backward_kernel)[blocks, threads](dy, argmax, rows, cols, dx)
    return dx


@cuda.jit
def max_pool2d_backward_kernel(
    dy: Array, argmax: Array, rows: Windows, cols: Windows, dx: Array
) -> None:
    """One thread computes one pixel of dx, from the windows whose maximum it is."""
    index = cuda.grid(1)
    if index < dx.size:
        plane, row, col = unravel_3d(index, dx.shape)
        total = float64(0)
        for out_row in windows_over(row, rows):
            for out_col in windows_over(col, cols):
                i, j = row - start_of(out_row, rows), col - start_of(out_col, cols)
                if argmax[plane, out_row, out_col] == i * cols.size + j:
                    total += dy[plane, out_row, out_col]
        dx[plane, row, col] = total
