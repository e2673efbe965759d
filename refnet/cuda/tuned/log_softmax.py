"""Log-softmax.

In the plain kernel one thread reads its whole row three times: for the maximum, for the sum, and
for y. Along the last axis those loads are not coalesced. Here a group of threads shares the row,
and finds the maximum and the sum together, by online softmax (Milakov and Gimelshein, 2018) and
warp shuffles. A row that fits in the group's registers is read only once.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from refnet.cuda.language import Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import MAX_THREADS, Layout, plan_rows
from refnet.cuda.tuned.device.reduce import group_max, group_sum, thread_max, thread_sum
from refnet.cuda.tuned.device.rows import Row, find_row, load_row, store_row

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: DeviceArray) -> DeviceArray:
    """y = (x - x_max) - lse, where lse is the log-sum-exp of x - x_max.

    The order matters: if lse were first added to a large x_max, rounding would lose it.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    y = empty_like(x)
    plan_rows(x.shape, x.dtype, registers=32).launch(_forward, x, y)
    return y


@cache
def _forward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def log_softmax_forward_kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)

        running = start_running_sum(values)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, padding=-math.inf)
            running = update_running_sum(running, values)
        x_max = group_max(running.x_max, row)
        lse = log_sum_exp(running, x_max, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # Otherwise the row is still in the registers.
                load_row(values, x, row, tile, padding=0)
            for k in range(per_thread):
                values[k] = (values[k] - x_max) - lse
            store_row(y, values, row, tile)

    return log_softmax_forward_kernel


class RunningSum(NamedTuple):
    """The state of an online softmax: over the values so far, sum(exp(x - x_max)) = ones + rest."""

    x_max: Real
    ones: Real
    rest: Real


@device_function
def start_running_sum(values: Registers) -> RunningSum:
    zero = values.dtype.type(0)
    # The maximum starts finite, because a fully masked tile would give -inf - -inf = NaN.
    return RunningSum(np.finfo(values.dtype).min, zero, zero)


@device_function
def _rescale(running: RunningSum, x_max: Real) -> RunningSum:
    """The same sum, taken relative to a maximum that may be higher."""
    if x_max == running.x_max:
        return running
    rest = (running.ones + running.rest) * math.exp(running.x_max - x_max)
    return RunningSum(x_max, type(x_max)(0), rest)


@device_function
def update_running_sum(running: RunningSum, values: Registers) -> RunningSum:
    real = values.dtype.type
    x_max, ones, rest = _rescale(running, max(running.x_max, thread_max(values)))
    tile_rest = real(0)
    for k in range(len(values)):
        shifted = values[k] - x_max
        term = math.exp(shifted)
        ones += real(1) if shifted == real(0) else real(0)
        tile_rest += real(0) if shifted == real(0) else term
    return RunningSum(x_max, ones, rest + tile_rest)


@device_function
def log_sum_exp(running: RunningSum, x_max: Real, row: Row) -> Real:
    """log(sum(exp(x - x_max))), accurate even when the result is nearly 0.

    Each maximum adds exactly 1 to the sum, and 1 + 1e-8 is 1 in float32. So the ones are counted
    apart from the rest, and log1p supplies the first (Blanchard, Higham and Higham, 2021).
    """
    running = _rescale(running, x_max)
    ones = group_sum(running.ones, row)
    rest = group_sum(running.rest, row)
    return math.log1p((ones - type(ones)(1)) + rest)


def log_softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    """dx = dy - exp(y) * sum(dy), because every output of a row subtracts the same lse.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    dx = empty_like(y)
    plan_rows(y.shape, y.dtype, registers=16).launch(_backward, dy, y, dx)
    return dx


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def log_softmax_backward_kernel(layout: Layout, dy: Buffer, y: Buffer, dx: Buffer) -> None:
        row = find_row(layout, vec_size)
        my_dy = cuda.local.array(per_thread, real)
        my_y = cuda.local.array(per_thread, real)

        my_sum_dy = real(0)
        for tile in range(row.tiles):
            load_row(my_dy, dy, row, tile, padding=0)
            my_sum_dy += thread_sum(my_dy)
        sum_dy = group_sum(my_sum_dy, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # Otherwise the row is still in the registers.
                load_row(my_dy, dy, row, tile, padding=0)
            load_row(my_y, y, row, tile, padding=0)
            for k in range(per_thread):
                my_y[k] = my_dy[k] - math.exp(my_y[k]) * sum_dy
            store_row(dx, my_y, row, tile)

    return log_softmax_backward_kernel
