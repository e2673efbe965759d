"""Two-dimensional convolution, as a matrix product (im2col; Chellapilla et al., 2006).

Each output is the dot product of a filter with one patch of the image. Unfolding the image makes
each patch a column of a matrix, and from there on this is the linear layer:

    a b c                            a b d e      The columns are the four places
    d e f    with a 2 × 2 window:    b c e f      of the window, and the rows are
    g h i                            d e g h      its four taps.
                                     e f h i
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refnet.cpu.primitives import Array, row_sum

__all__ = ["conv2d_backward", "conv2d_forward"]

Pair = tuple[int, int]  # for the height, and for the width
Padding = tuple[Pair, Pair]  # (top, bottom), (left, right)


def conv2d_forward(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
) -> Array:
    """y = filters @ patches + bias, for each group of channels.

    x: (batch, in, height, width). weight: (out, in / groups, kernel height, kernel width).
    bias: (out,). y: (batch, out, out height, out width).
    """
    windows = _windows(np.pad(x, ((0, 0), (0, 0), *padding)), weight.shape, stride, dilation)
    filters, patches = _filters(weight, groups), _patches(windows, groups)
    y = (filters @ patches).reshape(len(weight), *windows.shape[3:]).swapaxes(0, 1)
    return (y if bias is None else y + bias[:, None, None]).copy(order="C")


def conv2d_backward(
    dy: Array,
    x: Array,
    weight: Array,
    has_bias: bool,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
) -> tuple[Array, Array, Array | None]:
    """dweight = dy @ patches.T. Each pixel's dx sums filters.T @ dy over the patches that hold it.

    dy is shaped as y. dx, dweight and dbias are shaped as x, weight and bias.
    """
    padded = np.pad(x, ((0, 0), (0, 0), *padding))
    windows = _windows(padded, weight.shape, stride, dilation)
    filters, patches = _filters(weight, groups), _patches(windows, groups)
    dy = dy.swapaxes(0, 1).reshape(groups, filters.shape[1], patches.shape[2])
    dweight = (dy @ patches.mT).reshape(weight.shape)
    dbias = row_sum(dy.reshape(len(weight), -1)).reshape(-1) if has_bias else None

    # Folding (col2im) undoes the unfolding, and adds up where patches overlap.
    dwindows = (filters.mT @ dy).reshape(windows.shape)
    dpadded = np.zeros_like(padded)
    out_height, out_width = windows.shape[4:]
    for i, j in np.ndindex(weight.shape[2:]):
        seen = dpadded[:, :, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
        seen[:, :, :out_height, :out_width] += dwindows[:, i, j].swapaxes(0, 1)
    (top, _), (left, _) = padding
    dx = dpadded[:, :, top : top + x.shape[2], left : left + x.shape[3]].copy()
    return dx, dweight, dbias


def _windows(padded: Array, weight_shape: tuple[int, ...], stride: Pair, dilation: Pair) -> Array:
    """A view, of shape (in, kernel height, kernel width, batch, out height, out width)."""
    span = [step * (taps - 1) + 1 for taps, step in zip(weight_shape[2:], dilation, strict=True)]
    every = sliding_window_view(padded, span, axis=(2, 3))
    chosen = every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return chosen.transpose(1, 4, 5, 0, 2, 3)


def _patches(windows: Array, groups: int) -> Array:
    """For each group, a matrix with a column for each window. This reshape copies the pixels."""
    channels, kernel_height, kernel_width = windows.shape[:3]
    return windows.reshape(groups, channels // groups * kernel_height * kernel_width, -1)


def _filters(weight: Array, groups: int) -> Array:
    """For each group, a matrix with a row for each of its output channels."""
    return weight.reshape(groups, len(weight) // groups, -1)
