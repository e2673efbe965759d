"""Max pooling. The loops run over the taps of a window, and each step serves all the windows."""

from itertools import product

import numpy as np

from refnet._util.windows import Windows
from refnet.cpu.primitives import Array

__all__ = ["max_pool2d_backward", "max_pool2d_forward"]


def max_pool2d_forward(x: Array, rows: Windows, cols: Windows) -> tuple[Array, tuple[Array]]:
    """y = the maximum of each window, and argmax = the number of the tap that holds it.

    As in PyTorch, the first of several equal values wins, but the last of several NaNs does.
    The padding is never looked at, so it cannot win, even against -inf.

    x: (planes, height, width). y, argmax: (planes, out height, out width).
    """
    y = np.full((len(x), rows.outputs, cols.outputs), -np.inf, x.dtype)
    argmax = np.zeros(y.shape, np.min_scalar_type(rows.size * cols.size - 1))
    taps = list(product(rows.taps(), cols.taps()))
    # The taps are taken from last to first, so a value wins if it equals the best so far.
    for (i, out_rows, in_rows), (j, out_cols, in_cols) in reversed(taps):
        value, best = x[:, in_rows, in_cols], y[:, out_rows, out_cols]
        wins = ~((value < best) | np.isnan(best))
        np.copyto(best, value, where=wins)
        np.copyto(argmax[:, out_rows, out_cols], i * cols.size + j, where=wins)
    return y, (argmax,)


def max_pool2d_backward(dy: Array, argmax: Array, rows: Windows, cols: Windows) -> Array:
    """A pixel's dx = the sum of dy over the windows whose maximum it is.

    dy, argmax: (planes, out height, out width). dx: (planes, height, width).
    """
    dx = np.zeros((len(dy), rows.pixels, cols.pixels), dy.dtype)
    for (i, out_rows, in_rows), (j, out_cols, in_cols) in product(rows.taps(), cols.taps()):
        wins = argmax[:, out_rows, out_cols] == i * cols.size + j
        dx[:, in_rows, in_cols] += np.where(wins, dy[:, out_rows, out_cols], 0)
    return dx
