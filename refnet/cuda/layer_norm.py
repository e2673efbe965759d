"""Layer normalisation. Without a weight and bias, kernels get stand-ins and `affine` is False."""

from functools import cache

from refnet.cuda.reduction import sum_rows
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel, ceil_div
from refnet.cuda.runtime.layout import (
    BUSY_THREADS,
    MAX_THREADS,
    MIN_PER_THREAD,
    Layout,
    RowPlan,
    plan_rows,
)
from refnet.cuda.runtime.rows import (
    Row,
    as_vector,
    find_row,
    load_row,
    load_weights,
    other_row,
    owns,
    read_scalar,
    store_row,
    write_scalar,
)
from refnet.cuda.runtime.teams import own_dot, own_sum, row_sum, team_sum

__all__ = ["layer_norm_backward", "layer_norm_forward"]

Statistics = tuple[Buffer, Buffer, Buffer]  # each row's mean, residue and rstd

BACKWARD_THREADS = 512  # which leaves each thread 128 registers for its five arrays
MIN_STRIP = 8  # rows summed in registers before a partial dweight is written


def layer_norm_forward(
    x: DeviceArray, weight: DeviceArray | None, bias: DeviceArray | None, eps: float
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias.

    Rounding the mean of a row like [30000, 30001, 30003] loses digits that the result needs. The
    mean of what is left after subtracting it, the residue, brings them back.

    x, y: (rows, cols). weight, bias: (cols,), or both None. The statistics: (rows, 1).
    """
    y = empty_like(x)
    plan = plan_rows(x.shape, x.dtype, registers=32)
    statistics = tuple(empty((x.shape[0], 1), plan.real) for _ in range(3))
    affine = weight is not None
    body = _forward_streamed if plan.streamed else _forward_in_registers
    plan.launch(body, x, *((weight, bias) if affine else (x, x)), affine, eps, y, statistics)
    return y, statistics


@cache
def _forward_in_registers(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def kernel(
        layout: Layout,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        affine: bool,
        eps: Real,
        y: Buffer,
        statistics: Statistics,
    ) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        load_row(values, x, row, 0, real(0))

        cols = real(row.n)
        mean, residue, squares = _center(values, cols, row, 0)
        rstd = real(1) / math.sqrt(squares / cols + eps)
        _write_statistics(statistics, row, mean, residue, rstd)  # first, to free their registers
        _scale_and_store(y, values, rstd, weight, bias, affine, row, 0)

    return kernel


@cache
def _forward_streamed(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def kernel(
        layout: Layout,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        affine: bool,
        eps: Real,
        y: Buffer,
        statistics: Statistics,
    ) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        tile_cols = per_thread << row.team_bits

        # Centre each tile by itself, and merge it into what came before (Chan's formula). The
        # first tile's mean stands for the row's, and the residue makes up the difference.
        mean, residue, squares = real(0), real(0), real(0)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(0))
            seen = real(tile * tile_cols)
            added = real(min(tile_cols, row.n - tile * tile_cols))
            tile_mean, tile_residue, tile_squares = _center(values, added, row, tile)
            if tile == 0:
                mean = tile_mean
            distance = (tile_mean - mean) + (tile_residue - residue)
            step = distance * (added / (seen + added))
            residue += step
            squares += tile_squares + seen * step * distance
        rstd = real(1) / math.sqrt(squares / real(row.n) + eps)

        for tile in range(row.tiles):
            load_row(values, x, row, tile, real(0))
            for k in range(per_thread):
                values[k] = (values[k] - mean) - residue
            _scale_and_store(y, values, rstd, weight, bias, affine, row, tile)
        _write_statistics(statistics, row, mean, residue, rstd)

    return kernel


@device_function
def _center(values: Registers, cols: Real, row: Row, tile: int) -> tuple[Real, Real, Real]:
    """Centre a tile in place; give its mean, residue and sum of squares. The padding stays 0."""
    zero = type(cols)(0)
    mean = row_sum(values, row) / cols
    for k in range(len(values)):
        values[k] -= mean if owns(values, row, tile, k) else zero
    residue = row_sum(values, row) / cols
    my_squares = zero
    for k in range(len(values)):
        values[k] -= residue if owns(values, row, tile, k) else zero
        my_squares += values[k] * values[k]
    return mean, residue, team_sum(my_squares, row)


@device_function
def _scale_and_store(
    y: Buffer,
    centered: Registers,
    rstd: Real,
    weight: Buffer,
    bias: Buffer,
    affine: bool,
    row: Row,
    tile: int,
) -> None:
    # The row fills most of the registers, so the weight and bias come a small tile at a time.
    my_y = cuda.local.array(MIN_PER_THREAD, type(rstd))
    my_weight = cuda.local.array(MIN_PER_THREAD, type(rstd))
    my_bias = cuda.local.array(MIN_PER_THREAD, type(rstd))
    parts = len(centered) // MIN_PER_THREAD
    for part in range(parts):
        for k in range(MIN_PER_THREAD):
            my_y[k] = centered[part * MIN_PER_THREAD + k] * rstd
        if affine:
            load_row(my_weight, weight, as_vector(row), tile * parts + part, 0)
            load_row(my_bias, bias, as_vector(row), tile * parts + part, 0)
            for k in range(MIN_PER_THREAD):
                my_y[k] = my_y[k] * my_weight[k] + my_bias[k]
        store_row(y, my_y, row, tile * parts + part)


@device_function
def _write_statistics(out: Statistics, row: Row, mean: Real, residue: Real, rstd: Real) -> None:
    write_scalar(out[0], row, mean)
    write_scalar(out[1], row, residue)
    write_scalar(out[2], row, rstd)


def layer_norm_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray | None, statistics: tuple[DeviceArray, ...]
) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
    """dx = rstd * (dnormal - mean(dnormal) - normal * mean(dnormal * normal)).

    `normal` is the row before the weight and bias. The three terms are the three ways in which an
    input reaches it: directly, through the mean, and through the variance.

    dy, x, dx: (rows, cols). weight, dweight, dbias: (cols,), or all None.
    """
    rows, cols = x.shape
    dx = empty_like(x)
    affine = weight is not None
    inputs = (dy, x, weight if affine else x, affine, statistics)

    # A row that is too long to hold needs a pass of its own for the two means.
    plan = plan_backward(rows, x)
    unused = statistics[:2]  # stands in for a pair of arrays that the kernel will not touch
    means = partials = unused
    if plan.streamed:
        means = (empty((rows, 1), plan.real), empty((rows, 1), plan.real))
        plan.launch(_backward_means, *inputs, means)

    # Each team goes down a strip of rows, and sums that strip's part of dweight and dbias.
    strip = strip_length(plan) if affine else 1
    strips = ceil_div(rows, strip)
    if affine:
        partials = (empty((1, strips, cols), plan.real), empty((1, strips, cols), plan.real))
    args = (*inputs, means, rows, strip, dx, partials)
    plan_backward(strips, x).launch(_backward, *args, splits=plan.layout.tiles)
    if not affine:
        return dx, None, None

    dweight, dbias = (sum_rows(partial, x.dtype) for partial in partials)
    return dx, dweight.reshape(cols), dbias.reshape(cols)


def plan_backward(rows: int, x: DeviceArray) -> RowPlan:
    return plan_rows((rows, x.shape[1]), x.dtype, registers=16, max_threads=BACKWARD_THREADS)


def strip_length(plan: RowPlan) -> int:
    return max(MIN_STRIP, plan.threads * plan.layout.tiles // BUSY_THREADS)


@cache
def _backward(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        weight: Buffer,
        affine: bool,
        statistics: Statistics,
        means: tuple[Buffer, Buffer],
        rows: int,
        strip: int,
        dx: Buffer,
        partials: tuple[Buffer, Buffer],
    ) -> None:
        team, tile = find_row(layout, pack), cuda.blockIdx.y
        normal = cuda.local.array(per_thread, real)
        dnormal = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)
        my_dweight = cuda.local.array(per_thread, real)
        my_dbias = cuda.local.array(per_thread, real)
        load_weights(my_weight, weight, affine, team, tile)
        for k in range(per_thread):
            my_dweight[k], my_dbias[k] = real(0), real(0)

        for step in range(strip):
            row = other_row(team, team.number * strip + step, rows)
            load_row(dnormal, dy, row, tile, real(0))
            rstd = _load_normal(normal, x, statistics, row, tile)
            for k in range(per_thread):
                my_dweight[k] += dnormal[k] * normal[k]
                my_dbias[k] += dnormal[k]
                dnormal[k] *= my_weight[k]

            if row.tiles == 1:
                via_mean = row_sum(dnormal, row) / real(row.n)
                via_variance = team_sum(own_dot(dnormal, normal), row) / real(row.n)
            else:
                via_mean = read_scalar(means[0], row, real(0))
                via_variance = read_scalar(means[1], row, real(0))
            for k in range(per_thread):
                dnormal[k] = rstd * (dnormal[k] - via_mean - normal[k] * via_variance)
            store_row(dx, dnormal, row, tile)

        if affine:
            store_row(partials[0], my_dweight, team, tile)
            store_row(partials[1], my_dbias, team, tile)

    return kernel


@cache
def _backward_means(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        weight: Buffer,
        affine: bool,
        statistics: Statistics,
        means: tuple[Buffer, Buffer],
    ) -> None:
        row = find_row(layout, pack)
        normal = cuda.local.array(per_thread, real)
        dnormal = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)

        my_sum, my_dot = real(0), real(0)
        for tile in range(row.tiles):
            load_row(dnormal, dy, row, tile, real(0))
            load_weights(my_weight, weight, affine, row, tile)
            _load_normal(normal, x, statistics, row, tile)
            for k in range(per_thread):
                dnormal[k] *= my_weight[k]
            my_sum += own_sum(dnormal)
            my_dot += own_dot(dnormal, normal)
        write_scalar(means[0], row, team_sum(my_sum, row) / real(row.n))
        write_scalar(means[1], row, team_sum(my_dot, row) / real(row.n))

    return kernel


@device_function
def _load_normal(normal: Registers, x: Buffer, statistics: Statistics, row: Row, tile: int) -> Real:
    """Normalise a tile of x again, with 0 for padding, and give the row's rstd."""
    zero = normal.dtype.type(0)
    load_row(normal, x, row, tile, zero)
    mean = read_scalar(statistics[0], row, zero)
    residue = read_scalar(statistics[1], row, zero)
    rstd = read_scalar(statistics[2], row, zero)
    for k in range(len(normal)):
        if owns(normal, row, tile, k):
            normal[k] = ((normal[k] - mean) - residue) * rstd
    return rstd
