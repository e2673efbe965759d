"""The norms' means and sums of squares, for numbers of any size.

A norm's result is near 1 however large or small its input is, but the steps in between are not. In
float32 the square of 1e20 overflows, and that of 1e-25 underflows. Such a row is summed again after
multiplying it by a power of two, which rounds nothing (Blue, 1978). Other rows are summed once.

x: (rows, n). Everything else: (rows, 1).
"""

from functools import singledispatch

import numpy as np

from refnet.cpu.primitives import Array, row_sum


def row_mean(x: Array) -> Array:
    """The mean of each row. Where the sum overflows, its terms are divided by n first."""
    n = x.shape[1]
    mean = row_sum(x) / n
    if np.isfinite(mean).all():
        return mean
    return np.where(np.isfinite(mean), mean, row_sum(x / n))


def scaled_sum_squares(x: Array, eps: float) -> tuple[Array, Array]:
    """sum((scale * x)²) for each row, and the scale, which is 1 unless the row needs another."""
    sum_squares = row_sum(x * x)
    scale = safe_scale(sum_squares / x.shape[1] + eps)
    if np.any(scale != 1):
        x = x * scale
        sum_squares = row_sum(x * x)
    return sum_squares, scale


@singledispatch  # refnet.testing registers its own, which knows that the scale is exact.
def safe_scale(mean_square: Array) -> Array:
    """The power of two by which to multiply a row whose mean square, with eps, came out as this.

    Below the smallest normal number, underflow has taken digits from the squares. In float32 the
    scale is 2⁹⁶ or 2⁻⁹⁶, with which the squares of any row of up to 2⁴⁰ elements are back in range.
    """
    limits = np.finfo(mean_square.dtype)
    large = 2.0 ** (limits.maxexp * 3 // 4)
    scale = np.ones_like(mean_square)
    scale[mean_square < limits.smallest_normal] = large
    scale[mean_square > limits.max] = 1 / large
    return scale


def reciprocal_root(scaled_mean_square: Array, scale: Array, eps: float) -> Array:
    """1 / sqrt(mean_square + eps), or NaN if that is too large for the type.

    eps is scaled through its root, since in float32 an eps of 1e-50 would already be 0.
    """
    scaled_eps = np.where(scale == 1, eps, np.square(eps**0.5 * scale))
    return nan_if_infinite(scale / np.sqrt(scaled_mean_square + scaled_eps))


def nan_if_infinite(x: Array) -> Array:
    """Dividing by a number that has overflowed gives 0, which would pass for an answer."""
    return np.where(np.isinf(x), np.nan, x)
