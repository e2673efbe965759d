"""Log-softmax."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import MAX_THREADS, Layout, plan_rows
from refnet.cuda.runtime.rows import find_row, load_row, store_row
from refnet.cuda.runtime.teams import own_sum, row_max, team_sum
from refnet.cuda.softmax import stream_peak_and_total

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(x: DeviceArray) -> DeviceArray:
    """y = (x - peak) - log(total), in that order: added to a large peak, log(total) would vanish.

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
        load_row(values, x, row, 0, real(-math.inf))

        peak = row_max(values, row)
        my_total = real(0)
        for k in range(per_thread):
            values[k] -= peak
            my_total += math.exp(values[k])
        log_total = math.log(team_sum(my_total, row))
        for k in range(per_thread):
            values[k] -= log_total
        store_row(y, values, row, 0)

    return kernel


@cache
def _forward_streamed(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=MAX_THREADS)
    def kernel(layout: Layout, x: Buffer, y: Buffer) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)

        peak, total = stream_peak_and_total(values, x, row)
        log_total = math.log(total)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(0))
            for k in range(per_thread):
                values[k] = (values[k] - peak) - log_total
            store_row(y, values, row, tile)

    return kernel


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
