"""Log-softmax."""

from functools import cache
from typing import NamedTuple

import numpy as np

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import MAX_THREADS, Layout, plan_rows
from refnet.cuda.runtime.rows import Row, find_row, load_row, store_row
from refnet.cuda.runtime.teams import own_max, own_sum, team_max, team_sum

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: DeviceArray) -> DeviceArray:
    """y = (x - peak) - log(total), in that order: added to a large peak, log(total) would vanish.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    y = empty_like(x)
    plan_rows(x.shape, x.dtype, registers=32).launch(_forward, x, y)
    return y


@cache
def _forward(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)

        mine = empty_tally(values)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(-math.inf))
            mine = add_to_tally(mine, values)
        peak = team_max(mine.peak, row)
        log_total = log_of_total(mine, peak, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # otherwise the row is still in the registers
                load_row(values, x, row, tile, real(0))
            for k in range(per_thread):
                values[k] = (values[k] - peak) - log_total
            store_row(y, values, row, tile)

    return kernel


class Tally(NamedTuple):
    """The values that a thread has seen so far: sum(exp(values - peak)) is ones + rest."""

    peak: Real
    ones: Real
    rest: Real


@device_function
def empty_tally(values: Registers) -> Tally:
    zero = values.dtype.type(0)
    return Tally(np.finfo(values.dtype).min, zero, zero)  # not -inf, since -inf - -inf is NaN


@device_function
def _rebase(tally: Tally, peak: Real) -> Tally:
    """The same tally, measured from a peak that may be higher."""
    if peak == tally.peak:
        return tally
    return Tally(peak, type(peak)(0), (tally.ones + tally.rest) * math.exp(tally.peak - peak))


@device_function
def add_to_tally(tally: Tally, values: Registers) -> Tally:
    real = values.dtype.type
    peak, ones, rest = _rebase(tally, max(tally.peak, own_max(values)))
    added = real(0)
    for k in range(len(values)):
        shifted = values[k] - peak
        term = math.exp(shifted)
        ones += real(1) if shifted == real(0) else real(0)
        added += real(0) if shifted == real(0) else term
    return Tally(peak, ones, rest + added)


@device_function
def log_of_total(mine: Tally, peak: Real, row: Row) -> Real:
    """log(sum(exp(shifted))), right to the last digits even when it is nearly 0.

    Each peak adds exactly 1, and 1 + 1e-8 is 1 in float32. So the ones are counted apart from the
    rest, and log1p adds the first of them.
    """
    mine = _rebase(mine, peak)
    ones = team_sum(mine.ones, row)
    rest = team_sum(mine.rest, row)
    return math.log1p((ones - type(ones)(1)) + rest)


def log_softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    """dx = dy - exp(y) * sum(dy), since every output has -log(total) in it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    dx = empty_like(y)
    plan_rows(y.shape, y.dtype, registers=16).launch(_backward, dy, y, dx)
    return dx


@cache
def _backward(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def kernel(layout: Layout, dy: Buffer, y: Buffer, dx: Buffer) -> None:
        row = find_row(layout, pack)
        my_dy = cuda.local.array(per_thread, real)
        my_y = cuda.local.array(per_thread, real)

        my_total = real(0)
        for tile in range(row.tiles):
            load_row(my_dy, dy, row, tile, real(0))
            my_total += own_sum(my_dy)
        total = team_sum(my_total, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # otherwise the row is still in the registers
                load_row(my_dy, dy, row, tile, real(0))
            load_row(my_y, y, row, tile, real(0))
            for k in range(per_thread):
                my_y[k] = my_dy[k] - math.exp(my_y[k]) * total
            store_row(dx, my_y, row, tile)

    return kernel
