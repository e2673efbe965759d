"""Softmax, in the numerically stable form that first subtracts each row's maximum.

The plain kernel gives each row to one thread, which goes through it three times. Few rows leave
most of the GPU idle, and along the last axis a warp's loads are a whole row apart, so they are not
coalesced. Here a group of threads loads a row into its registers once, with coalesced loads, and
reduces it by warp shuffles (Luitjens, 2014). A row that is too long for the registers is read
twice, by online softmax (Milakov and Gimelshein, 2018).

In every kernel, a name that starts with `my_` holds one thread's part of the whole, in registers.
"""

from functools import cache

import numpy as np

from refnet.cuda.language import Real, cuda, math
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import MAX_THREADS, Layout, plan_rows
from refnet.cuda.tuned.device.reduce import (
    group_max,
    group_sum,
    row_max,
    row_sum,
    thread_max,
    thread_sum,
)
from refnet.cuda.tuned.device.rows import find_row, load_row, store_row

__all__ = ["softmax_backward", "softmax_forward"]


def softmax_forward(x: DeviceArray) -> DeviceArray:
    """y = exp(x - x_max) / sum_exp. The shift cancels in the ratio, and prevents overflow.

    x, y: (outer, n, inner); the maximum and the sum run over n.
    """
    y = empty_like(x)
    plan = plan_rows(x.shape, x.dtype, registers=32)
    plan.launch(_forward_streamed if plan.streamed else _forward_in_registers, x, y)
    return y


@cache
def _forward_in_registers(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def softmax_forward_kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)
        # Padding of -inf is never the maximum, and adds exp(-inf) = 0 to the sum.
        load_row(values, x, row, tile=0, padding=-math.inf)

        x_max = row_max(values, row)
        for k in range(per_thread):
            values[k] = math.exp(values[k] - x_max)
        sum_exp = row_sum(values, row)
        scale = real(1) / sum_exp  # One division serves the whole fragment.
        for k in range(per_thread):
            values[k] *= scale
        store_row(y, values, row, tile=0)

    return softmax_forward_kernel


@cache
def _forward_streamed(real: Real, per_thread: int, vec_size: int) -> Kernel:
    # The running maximum starts finite, because a fully masked tile would give -inf - -inf = NaN.
    lowest = np.finfo(real).min

    @cuda.jit(launch_bounds=MAX_THREADS)
    def softmax_forward_streamed_kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)

        # Online softmax (Milakov and Gimelshein, 2018) finds the maximum and the sum in one read.
        # Whenever a tile raises the running maximum, the running sum is rescaled to match.
        my_max, my_sum_exp = lowest, real(0)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, padding=-math.inf)
            new_max = max(my_max, thread_max(values))
            for k in range(per_thread):
                values[k] = math.exp(values[k] - new_max)
            my_sum_exp = my_sum_exp * math.exp(my_max - new_max) + thread_sum(values)
            my_max = new_max
        x_max = group_max(my_max, row)
        sum_exp = group_sum(my_sum_exp * math.exp(my_max - x_max), row)
        scale = real(1) / sum_exp

        for tile in range(row.tiles):
            load_row(values, x, row, tile, padding=0)
            for k in range(per_thread):
                values[k] = math.exp(values[k] - x_max) * scale
            store_row(y, values, row, tile)

    return softmax_forward_streamed_kernel


def softmax_backward(dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    """dx = y * (dy - sum(dy * y)), the Jacobian diag(y) - y yᵀ applied without forming it.

    dy, y, dx: (outer, n, inner); the sum runs over n.
    """
    dx = empty_like(y)
    plan_rows(y.shape, y.dtype, registers=16).launch(_backward, dy, y, dx)
    return dx


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def softmax_backward_kernel(layout: Layout, dy: Buffer, y: Buffer, dx: Buffer) -> None:
        row = find_row(layout, vec_size)
        my_dy = cuda.local.array(per_thread, real)
        my_y = cuda.local.array(per_thread, real)

        my_dot = real(0)
        for tile in range(row.tiles):
            load_row(my_dy, dy, row, tile, padding=0)
            load_row(my_y, y, row, tile, padding=0)
            for k in range(per_thread):
                my_dot += my_dy[k] * my_y[k]
        dot = group_sum(my_dot, row)

        for tile in range(row.tiles):
            if row.tiles > 1:  # Otherwise the row is still in the registers.
                load_row(my_dy, dy, row, tile, padding=0)
                load_row(my_y, y, row, tile, padding=0)
            for k in range(per_thread):
                my_dy[k] = my_y[k] * (my_dy[k] - dot)
            store_row(dx, my_dy, row, tile)

    return softmax_backward_kernel
