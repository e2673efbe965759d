"""Root-mean-square normalisation: layer norm without the mean and the bias."""

from functools import cache

from refnet.cuda.layer_norm import BACKWARD_THREADS, plan_backward, strip_length
from refnet.cuda.reduction import sum_rows
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel, ceil_div
from refnet.cuda.runtime.layout import MAX_THREADS, MIN_PER_THREAD, Layout, plan_rows
from refnet.cuda.runtime.rows import (
    Row,
    as_vector,
    find_row,
    load_row,
    other_row,
    owns,
    read_scalar,
    store_row,
    write_scalar,
)
from refnet.cuda.runtime.teams import own_dot, team_sum

__all__ = ["rms_norm_backward", "rms_norm_forward"]


def rms_norm_forward(
    x: DeviceArray, weight: DeviceArray, eps: float
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    """y = x * rrms * weight, where rrms = 1 / sqrt(mean(x²) + eps).

    x, y: (rows, cols). weight: (cols,). rrms: (rows, 1).
    """
    y = empty_like(x)
    plan = plan_rows(x.shape, x.dtype, registers=32)
    rrms = empty((x.shape[0], 1), plan.real)
    plan.launch(_forward, x, weight, eps, y, rrms, streamed=plan.streamed)
    return y, (rrms,)


@cache
def _forward(real: Real, per_thread: int, pack: int, streamed: bool) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def kernel(
        layout: Layout, x: Buffer, weight: Buffer, eps: Real, y: Buffer, all_rrms: Buffer
    ) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        tiles = row.tiles if streamed else 1  # a constant 1 removes the loops, and their registers

        my_squares = real(0)
        for tile in range(tiles):
            load_row(values, x, row, tile, real(0))
            my_squares += own_dot(values, values)
        rrms = real(1) / math.sqrt(team_sum(my_squares, row) / real(row.n) + eps)
        write_scalar(all_rrms, row, rrms)

        for tile in range(tiles):
            if streamed:  # otherwise the row is still in the registers
                load_row(values, x, row, tile, real(0))
            _scale_and_store(y, values, rrms, weight, row, tile)

    return kernel


@device_function
def _scale_and_store(
    y: Buffer, values: Registers, rrms: Real, weight: Buffer, row: Row, tile: int
) -> None:
    # The row fills most of the registers, so the weight comes a small tile at a time.
    my_y = cuda.local.array(MIN_PER_THREAD, type(rrms))
    parts = len(values) // MIN_PER_THREAD
    for part in range(parts):
        load_row(my_y, weight, as_vector(row), tile * parts + part, 0)
        for k in range(MIN_PER_THREAD):
            my_y[k] *= values[part * MIN_PER_THREAD + k] * rrms
        store_row(y, my_y, row, tile * parts + part)


def rms_norm_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray, rrms: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """dx = rrms * (dnormal - normal * mean(dnormal * normal)).

    `normal` is the row before the weight. An input reaches it directly, and through rrms.

    dy, x, dx: (rows, cols). weight, dweight: (cols,). rrms: (rows, 1).
    """
    rows, cols = x.shape
    dx = empty_like(x)

    # A row that is too long to hold needs a pass of its own for the mean.
    plan = plan_backward(rows, x)
    means = empty_like(rrms) if plan.streamed else rrms  # which then goes unread
    if plan.streamed:
        plan.launch(_backward_means, dy, x, weight, rrms, means)

    # Each team goes down a strip of rows, and sums that strip's part of dweight.
    strip = strip_length(plan)
    strips = ceil_div(rows, strip)
    partials = empty((1, strips, cols), plan.real)
    args = (dy, x, weight, rrms, means, rows, strip, dx, partials)
    plan_backward(strips, x).launch(_backward, *args, splits=plan.layout.tiles)
    return dx, sum_rows(partials, x.dtype).reshape(cols)


@cache
def _backward(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        weight: Buffer,
        all_rrms: Buffer,
        means: Buffer,
        rows: int,
        strip: int,
        dx: Buffer,
        partials: Buffer,
    ) -> None:
        team, tile = find_row(layout, pack), cuda.blockIdx.y
        normal = cuda.local.array(per_thread, real)
        dnormal = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)
        my_dweight = cuda.local.array(per_thread, real)
        load_row(my_weight, weight, as_vector(team), tile, real(0))
        for k in range(per_thread):
            my_dweight[k] = real(0)

        for step in range(strip):
            row = other_row(team, team.number * strip + step, rows)
            load_row(dnormal, dy, row, tile, real(0))
            rrms = _load_normal(normal, x, all_rrms, row, tile)
            for k in range(per_thread):
                my_dweight[k] += dnormal[k] * normal[k]
                dnormal[k] *= my_weight[k]

            if row.tiles == 1:
                via_rrms = team_sum(own_dot(dnormal, normal), row) / real(row.n)
            else:
                via_rrms = read_scalar(means, row, real(0))
            for k in range(per_thread):
                dnormal[k] = (dnormal[k] - normal[k] * via_rrms) * rrms
            store_row(dx, dnormal, row, tile)
        store_row(partials, my_dweight, team, tile)

    return kernel


@cache
def _backward_means(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def kernel(
        layout: Layout, dy: Buffer, x: Buffer, weight: Buffer, all_rrms: Buffer, means: Buffer
    ) -> None:
        row = find_row(layout, pack)
        normal = cuda.local.array(per_thread, real)
        dnormal = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)

        my_dot = real(0)
        for tile in range(row.tiles):
            load_row(dnormal, dy, row, tile, real(0))
            load_row(my_weight, weight, as_vector(row), tile, real(0))
            _load_normal(normal, x, all_rrms, row, tile)
            for k in range(per_thread):
                dnormal[k] *= my_weight[k]
            my_dot += own_dot(dnormal, normal)
        write_scalar(means, row, team_sum(my_dot, row) / real(row.n))

    return kernel


@device_function
def _load_normal(normal: Registers, x: Buffer, all_rrms: Buffer, row: Row, tile: int) -> Real:
    """Normalise a tile of x again, with 0 for padding, and give the row's rrms."""
    zero = normal.dtype.type(0)
    load_row(normal, x, row, tile, zero)
    rrms = read_scalar(all_rrms, row, zero)
    for k in range(len(normal)):
        if owns(normal, row, tile, k):
            normal[k] *= rrms
    return rrms
