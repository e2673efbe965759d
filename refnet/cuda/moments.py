"""The norms' means and sums of squares, as device functions that one thread runs on one row.

A row is a view of any shape, and `flat` goes through its elements. The sums are in float64, where
the squares of float32 numbers are always in range. So only a row of float64 can need a scale.
"""

import math
import sys

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array

SMALLEST_NORMAL = sys.float_info.min
LARGE = 2.0**768


@cuda.jit(device=True)
def row_mean(x: Array) -> float:
    """Where the sum overflows, its terms are divided by n first."""
    total = float64(0)
    for value in x.flat:
        total += value
    if math.isfinite(total):
        return total / x.size
    mean = float64(0)
    for value in x.flat:
        mean += value / x.size
    return mean


@cuda.jit(device=True)
def scaled_sum_squares(x: Array, eps: float) -> tuple[float, float]:
    """sum((scale * x)²), and the scale, which is 1 unless the row needs another."""
    sum_squares = float64(0)
    for value in x.flat:
        sum_squares += float64(value) ** 2
    scale = safe_scale(sum_squares / x.size + eps)
    if scale != 1:
        sum_squares = float64(0)
        for value in x.flat:
            sum_squares += (float64(value) * scale) ** 2
    return sum_squares, scale


@cuda.jit(device=True)
def safe_scale(mean_square: float) -> float:
    """The power of two by which to multiply a row whose mean square, with eps, came out as this."""
    if mean_square < SMALLEST_NORMAL:
        return float64(LARGE)
    return float64(1 / LARGE if mean_square == math.inf else 1)


@cuda.jit(device=True)
def reciprocal_root(scaled_mean_square: float, scale: float, eps: float) -> float:
    """1 / sqrt(mean_square + eps)."""
    return scale / math.sqrt(scaled_mean_square + eps * scale * scale)


@cuda.jit(device=True)
def nan_if_infinite(x: float) -> float:
    """Dividing by a number that has overflowed gives 0, which would pass for an answer."""
    return float64(math.nan if math.isinf(x) else x)
