"""Softmax. A name that starts with `my_` is one thread's share of a row, in registers."""

from functools import cache

import numpy as np

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import MAX_THREADS, Layout, plan_rows
from refnet.cuda.runtime.rows import find_row, load_row, store_row
from refnet.cuda.runtime.teams import own_max, own_sum, row_max, row_sum, team_max, team_sum

__all__ = ["softmax_backward", "softmax_forward"]


def softmax_forward(x: DeviceArray) -> DeviceArray:
    """y = exp(x - peak) / total. The shift cancels in the ratio and keeps exp from overflowing.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    y = empty_like(x)
    plan = plan_rows(x.shape, x.dtype, registers=32)
    plan.launch(_forward_streamed if plan.streamed else _forward_in_registers, x, y)
    return y


@cache
def _forward_in_registers(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        load_row(values, x, row, 0, real(-math.inf))  # padding that is no peak and adds nothing

        peak = row_max(values, row)
        for k in range(per_thread):
            values[k] = math.exp(values[k] - peak)
        total = row_sum(values, row)
        scale = real(1) / total  # one division, and not one for each value
        for k in range(per_thread):
            values[k] *= scale
        store_row(y, values, row, 0)

    return kernel


@cache
def _forward_streamed(real: Real, per_thread: int, pack: int) -> Kernel:
    lowest = np.finfo(real).min  # not -inf: on a masked stretch, -inf - -inf would be NaN

    @cuda.jit(launch_bounds=MAX_THREADS)
    def kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)

        # "Online" softmax finds the peak and the total in one read: when a tile raises the peak,
        # the total so far shrinks to match.
        my_peak, my_total = lowest, real(0)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(-math.inf))
            new_peak = max(my_peak, own_max(values))
            for k in range(per_thread):
                values[k] = math.exp(values[k] - new_peak)
            my_total = my_total * math.exp(my_peak - new_peak) + own_sum(values)
            my_peak = new_peak
        peak = team_max(my_peak, row)
        total = team_sum(my_total * math.exp(my_peak - peak), row)
        scale = real(1) / total

        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(0))
            for k in range(per_thread):
                values[k] = math.exp(values[k] - peak) * scale
            store_row(y, values, row, tile)

    return kernel


def softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    """dx = y * (dy - sum(dy * y)), the Jacobian diag(y) - y yᵀ applied without forming it.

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

        my_dot = real(0)
        for tile in range(row.tiles):
            load_row(my_dy, dy, row, tile, real(0))
            load_row(my_y, y, row, tile, real(0))
            for k in range(per_thread):
                my_dot += my_dy[k] * my_y[k]
        dot = team_sum(my_dot, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # otherwise the row is still in the registers
                load_row(my_dy, dy, row, tile, real(0))
                load_row(my_y, y, row, tile, real(0))
            for k in range(per_thread):
                my_dy[k] = my_y[k] * (my_dy[k] - dot)
            store_row(dx, my_dy, row, tile)

    return kernel
