"""Average pooling. A window's sum is separable: it is the sum of the sums of its rows."""

import numpy as np

from refnet._util.windows import Windows
from refnet.cpu.primitives import Array

__all__ = ["avg_pool2d_backward", "avg_pool2d_forward"]


def avg_pool2d_forward(x: Array, rows: Windows, cols: Windows, count_padding: bool) -> Array:
    """y = the sum of each window / divisor.

    The divisor counts the taps on the image, and with `count_padding` those on its padding too.

    x: (planes, height, width). y: (planes, out height, out width).
    """
    row_total = np.zeros((len(x), rows.pixels, cols.outputs), x.dtype)
    for _, out_cols, in_cols in cols.taps():
        row_total[:, :, out_cols] += x[:, :, in_cols]
    total = np.zeros((len(x), rows.outputs, cols.outputs), x.dtype)
    for _, out_rows, in_rows in rows.taps():
        total[:, out_rows] += row_total[:, in_rows]
    divisor = np.outer(_counted_taps(rows, count_padding), _counted_taps(cols, count_padding))
    return total / divisor.astype(x.dtype)


def avg_pool2d_backward(dy: Array, rows: Windows, cols: Windows, count_padding: bool) -> Array:
    """A pixel's dx = the sum of dy / divisor over the windows that hold it.

    dy: (planes, out height, out width). dx: (planes, height, width).
    """
    divisor = np.outer(_counted_taps(rows, count_padding), _counted_taps(cols, count_padding))
    dtotal = dy / divisor.astype(dy.dtype)
    row_total = np.zeros((len(dy), rows.outputs, cols.pixels), dy.dtype)
    for _, out_cols, in_cols in cols.taps():
        row_total[:, :, in_cols] += dtotal[:, :, out_cols]
    dx = np.zeros((len(dy), rows.pixels, cols.pixels), dy.dtype)
    for _, out_rows, in_rows in rows.taps():
        dx[:, in_rows] += row_total[:, out_rows]
    return dx


def _counted_taps(windows: Windows, count_padding: bool) -> Array:
    """With ceil_mode the last window may reach beyond the padding. That part never counts."""
    start = np.arange(windows.outputs) * windows.stride - windows.padding
    margin = windows.padding if count_padding else 0
    return np.minimum(start + windows.size, windows.pixels + margin) - np.maximum(start, -margin)
