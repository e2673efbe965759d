"""Pooling on tracked arrays. The values are `refnet.cpu`'s. The errors suit any order of sums."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from refnet._util.windows import Windows
from refnet.cpu.avg_pool2d import avg_pool2d_backward, avg_pool2d_forward
from refnet.cpu.max_pool2d import max_pool2d_backward, max_pool2d_forward
from refnet.testing.numerics.precision import rounding
from refnet.testing.numerics.tracking import rules
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.rules import MARGIN


def _summed(x: Tracked, add_up: Callable[[Any], Any], terms: int) -> Tracked:
    return Tracked(x.tracker, *rules.summed(x.tracker, x.pair, add_up, terms))


def _windows_of_a_pixel(*axes: Windows) -> int:
    down, across = (min(-(-axis.size // axis.stride), axis.outputs) for axis in axes)
    return down * across


def _average(x: Tracked, rows: Windows, cols: Windows, count_padding: bool) -> Tracked:
    taps = min(rows.size, rows.pixels) * min(cols.size, cols.pixels)
    return _summed(x, lambda v: avg_pool2d_forward(v, rows, cols, count_padding), taps)


def _average_backward(dy: Tracked, rows: Windows, cols: Windows, count_padding: bool) -> Tracked:
    """Each term is dy / divisor, and that division rounds before the sum is taken."""
    division = rounding(dy.value, dy.tracker.precision.compute)
    dy = Tracked(dy.tracker, *rules.exact_if_not_finite(dy.value, dy.error + division))
    terms = _windows_of_a_pixel(rows, cols)
    return _summed(dy, lambda v: avg_pool2d_backward(v, rows, cols, count_padding), terms)


def _maximum(x: Tracked, rows: Windows, cols: Windows) -> tuple[Tracked, tuple[Tracked]]:
    """In place of the argmax it keeps x, whose errors tell where the argmax is in doubt."""

    def maximum(values: np.ndarray) -> np.ndarray:
        return max_pool2d_forward(values, rows, cols)[0]

    y = maximum(x.value)
    error = rules.sensitivity(maximum, x.pair, y) if x.error.any() else 0
    return Tracked(x.tracker, *rules.exact_if_not_finite(y, error), x.stored_as), (x,)


def _maximum_backward(dy: Tracked, x: Tracked, rows: Windows, cols: Windows) -> Tracked:
    """If rounding decides which pixel is the maximum, any that could be may get the window's dy."""
    _, (argmax,) = max_pool2d_forward(x.value, rows, cols)
    terms = _windows_of_a_pixel(rows, cols)
    dx = _summed(dy, lambda v: max_pool2d_backward(v, argmax, rows, cols), terms)
    if not x.error.any():
        return dx
    y, _ = _maximum(x, rows, cols)
    lowest_y, highest_x = y.value - MARGIN * y.error, x.value + MARGIN * x.error
    jump = gradient_in_doubt(np.abs(dy.value) * (y.error > 0), highest_x, lowest_y, rows, cols)
    return Tracked(dy.tracker, *rules.exact_if_not_finite(dx.value, dx.error + 2 * jump / MARGIN))


def gradient_in_doubt(dy: Any, x: Any, y: Any, rows: Windows, cols: Windows) -> np.ndarray:
    """For each pixel, the sum of dy over the windows in which it and another both reach y."""
    taps = [
        (np.s_[:, out_rows, out_cols], np.s_[:, in_rows, in_cols])
        for (_, out_rows, in_rows), (_, out_cols, in_cols) in product(rows.taps(), cols.taps())
    ]
    contenders, total = np.zeros(y.shape, int), np.zeros(x.shape)
    for windows, pixels in taps:
        contenders[windows] += x[pixels] >= y[windows]
    for windows, pixels in taps:
        is_tied = (x[pixels] >= y[windows]) & (contenders[windows] > 1)
        total[pixels] += np.where(is_tied, dy[windows], 0)
    return total


POOLING: dict[Callable[..., Any], Callable[..., Any]] = {
    avg_pool2d_forward: _average,
    avg_pool2d_backward: _average_backward,
    max_pool2d_forward: _maximum,
    max_pool2d_backward: _maximum_backward,
}
