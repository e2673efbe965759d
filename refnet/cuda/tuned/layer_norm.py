"""Layer normalisation (Ba, Kiros and Hinton, 2016).

A kernel cannot take None, so without a weight and bias it gets placeholders, and `affine` is False.
"""

from functools import cache

from refnet.cuda.language import Real, Registers, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.runtime.launch import ceil_div
from refnet.cuda.tuned.device.layout import (
    BUSY_THREADS,
    MAX_THREADS,
    MIN_PER_THREAD,
    Layout,
    RowPlan,
    plan_rows,
)
from refnet.cuda.tuned.device.moments import (
    any_row_in_warp,
    nan_if_infinite,
    reciprocal_root,
    row_mean,
    safe_scale,
    thread_sum_squares,
)
from refnet.cuda.tuned.device.reduce import group_sum, row_sum, thread_dot, thread_sum
from refnet.cuda.tuned.device.rows import (
    Row,
    broadcast_row,
    find_row,
    in_bounds,
    load_row,
    load_weights,
    other_row,
    read_scalar,
    store_row,
    write_scalar,
)
from refnet.cuda.tuned.reduction import sum_rows

__all__ = ["layer_norm_backward", "layer_norm_forward"]

Statistics = tuple[Buffer, Buffer, Buffer]  # each row's mean, residue and rstd

BACKWARD_THREADS = 512  # This leaves each thread 128 registers for its five fragments.
MIN_CHUNK_SIZE = 8  # the fewest rows that are summed in registers for one partial dweight


def layer_norm_forward(
    x: DeviceArray, weight: DeviceArray | None, bias: DeviceArray | None, eps: float
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias.

    Rounding the mean of a row like [30000, 30001, 30003] loses digits that the result needs. As in
    the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983), the mean of the centred row
    measures that error. It is called the residue, and is subtracted too.

    x, y: (rows, cols). weight, bias: (cols,), or both None. The statistics: (rows, 1).
    """
    y = empty_like(x)
    plan = plan_rows(x.shape, x.dtype, registers=32)
    mean = empty((x.shape[0], 1), plan.real)
    statistics = (mean, empty_like(mean), empty_like(mean))
    affine = weight is not None
    factory = _forward_streamed if plan.streamed else _forward_in_registers
    inputs = (x, *((weight, bias) if affine else (x, x)), affine, eps, eps**0.5)
    plan.launch(factory, *inputs, y, statistics)
    return y, statistics


@cache
def _forward_in_registers(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def layer_norm_forward_kernel(
        layout: Layout,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        affine: bool,
        eps: Real,
        root_eps: Real,
        y: Buffer,
        statistics: Statistics,
    ) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)
        load_row(values, x, row, tile=0, padding=real(0))

        cols = real(row.n)
        mean, residue, sum_squares = _center(values, cols, row, tile=0)
        scale = safe_scale(sum_squares / cols + eps)
        if any_row_in_warp(scale != real(1), row):
            scaled = group_sum(thread_sum_squares(values, scale), row)
            sum_squares = sum_squares if scale == real(1) else scaled
        rstd = reciprocal_root(nan_if_infinite(sum_squares / cols), scale, eps, root_eps)
        # Writing the statistics first frees their registers for the last step.
        _write_statistics(statistics, row, mean, residue, rstd)
        _scale_and_store(y, values, rstd, weight, bias, affine, row, tile=0)

    return layer_norm_forward_kernel


@cache
def _forward_streamed(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def layer_norm_forward_streamed_kernel(
        layout: Layout,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        affine: bool,
        eps: Real,
        root_eps: Real,
        y: Buffer,
        statistics: Statistics,
    ) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)
        tile_cols = per_thread << row.group_bits

        # Each tile is centred by itself, and merged with those before it by the parallel form of
        # Welford's algorithm (Chan, Golub and LeVeque, 1979). `mean` stays the first tile's mean,
        # and all later updates go into the residue.
        mean, residue, sum_squares = real(0), real(0), real(0)
        for tile in range(row.tiles):
            load_row(values, x, row, tile, padding=real(0))
            count = real(tile * tile_cols)
            tile_count = real(min(tile_cols, row.n - tile * tile_cols))
            tile_mean, tile_residue, tile_sum_squares = _center(values, tile_count, row, tile)
            if tile == 0:
                mean = tile_mean
            delta = (tile_mean - mean) + (tile_residue - residue)
            step = delta * (tile_count / (count + tile_count))
            residue += step
            sum_squares += tile_sum_squares + count * step * delta

        scale = safe_scale(sum_squares / real(row.n) + eps)
        if scale != real(1):  # A streamed row has the block to itself, so all threads agree.
            my_scaled = real(0)
            for tile in range(row.tiles):
                _load_centered(values, x, mean, residue, row, tile)
                my_scaled += thread_sum_squares(values, scale)
            sum_squares = group_sum(my_scaled, row)
        rstd = reciprocal_root(nan_if_infinite(sum_squares / real(row.n)), scale, eps, root_eps)

        for tile in range(row.tiles):
            _load_centered(values, x, mean, residue, row, tile)
            _scale_and_store(y, values, rstd, weight, bias, affine, row, tile)
        _write_statistics(statistics, row, mean, residue, rstd)

    return layer_norm_forward_streamed_kernel


@device_function
def _center(values: Registers, cols: Real, row: Row, tile: int) -> tuple[Real, Real, Real]:
    """Centre a tile in place, and return its mean, residue and sum of squares."""
    zero = type(cols)(0)
    mean = row_mean(values, cols, row)
    for k in range(len(values)):  # The padding must stay 0.
        values[k] -= mean if in_bounds(values, row, tile, k) else zero
    residue = row_mean(values, cols, row)
    my_sum_squares = zero
    for k in range(len(values)):
        values[k] -= residue if in_bounds(values, row, tile, k) else zero
        my_sum_squares += values[k] * values[k]
    return mean, residue, group_sum(my_sum_squares, row)


@device_function
def _load_centered(
    values: Registers, x: Buffer, mean: Real, residue: Real, row: Row, tile: int
) -> None:
    """Load a tile and subtract the whole row's mean from it, with 0 for padding."""
    load_row(values, x, row, tile, padding=type(mean)(0))
    for k in range(len(values)):
        if in_bounds(values, row, tile, k):
            values[k] = (values[k] - mean) - residue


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
    # The row fills most of the registers, so the weight and bias are loaded in small parts.
    my_y = cuda.local.array(MIN_PER_THREAD, type(rstd))
    my_weight = cuda.local.array(MIN_PER_THREAD, type(rstd))
    my_bias = cuda.local.array(MIN_PER_THREAD, type(rstd))
    parts = len(centered) // MIN_PER_THREAD
    for part in range(parts):
        for k in range(MIN_PER_THREAD):
            my_y[k] = centered[part * MIN_PER_THREAD + k] * rstd
        if affine:
            load_row(my_weight, weight, broadcast_row(row), tile * parts + part, padding=0)
            load_row(my_bias, bias, broadcast_row(row), tile * parts + part, padding=0)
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
    """dx = rstd * (dx_hat - mean(dx_hat) - x_hat * mean(dx_hat * x_hat)).

    x_hat is the normalised row, before the weight and bias. The three terms are the three ways in
    which an input reaches it: directly, through the mean, and through the variance.

    dy, x, dx: (rows, cols). weight, dweight, dbias: (cols,), or all None.
    """
    rows, cols = x.shape
    dx = empty_like(x)
    affine = weight is not None
    inputs = (dy, x, weight if affine else x, affine, statistics)

    # A row that does not fit in the registers needs a pass of its own for the two means.
    plan = plan_backward(rows, x)
    means = partials = statistics[:2]  # These are placeholders unless they are replaced below.
    if plan.streamed:
        means = (empty((rows, 1), plan.real), empty((rows, 1), plan.real))
        plan.launch(_backward_means, *inputs, means)

    # dweight and dbias are sums over all rows, taken in two stages. Each thread group sums a chunk
    # of rows while it computes their dx, and `sum_rows` then adds those partial sums.
    chunk_size = rows_per_chunk(plan) if affine else 1
    chunks = ceil_div(rows, chunk_size)
    if affine:
        partials = (empty((1, chunks, cols), plan.real), empty((1, chunks, cols), plan.real))
    args = (*inputs, means, rows, chunk_size, dx, partials)
    plan_backward(chunks, x).launch(_backward, *args, splits=plan.layout.tiles)
    if not affine:
        return dx, None, None

    dweight, dbias = (sum_rows(partial, x.dtype) for partial in partials)
    return dx, dweight.reshape(cols), dbias.reshape(cols)


def plan_backward(rows: int, x: DeviceArray) -> RowPlan:
    return plan_rows((rows, x.shape[1]), x.dtype, registers=16, max_threads=BACKWARD_THREADS)


def rows_per_chunk(plan: RowPlan) -> int:
    """Longer chunks mean fewer partial sums, so they grow once there is work for the whole GPU."""
    return max(MIN_CHUNK_SIZE, plan.threads * plan.layout.tiles // BUSY_THREADS)


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def layer_norm_backward_kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        weight: Buffer,
        affine: bool,
        statistics: Statistics,
        means: tuple[Buffer, Buffer],
        rows: int,
        chunk_size: int,
        dx: Buffer,
        partials: tuple[Buffer, Buffer],
    ) -> None:
        chunk, tile = find_row(layout, vec_size), cuda.blockIdx.y
        x_hat = cuda.local.array(per_thread, real)
        dx_hat = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)
        my_dweight = cuda.local.array(per_thread, real)
        my_dbias = cuda.local.array(per_thread, real)
        load_weights(my_weight, weight, affine, chunk, tile)
        for k in range(per_thread):
            my_dweight[k], my_dbias[k] = real(0), real(0)

        for step in range(chunk_size):
            row = other_row(chunk, chunk.number * chunk_size + step, rows)
            load_row(dx_hat, dy, row, tile, padding=real(0))
            rstd = _load_x_hat(x_hat, x, statistics, row, tile)
            for k in range(per_thread):
                my_dweight[k] += dx_hat[k] * x_hat[k]
                my_dbias[k] += dx_hat[k]
                dx_hat[k] *= my_weight[k]

            if row.tiles == 1:
                via_mean = row_sum(dx_hat, row) / real(row.n)
                via_variance = group_sum(thread_dot(dx_hat, x_hat), row) / real(row.n)
            else:
                via_mean = read_scalar(means[0], row, zero=real(0))
                via_variance = read_scalar(means[1], row, zero=real(0))
            for k in range(per_thread):
                dx_hat[k] = rstd * (dx_hat[k] - via_mean - x_hat[k] * via_variance)
            store_row(dx, dx_hat, row, tile)

        if affine:
            store_row(partials[0], my_dweight, chunk, tile)
            store_row(partials[1], my_dbias, chunk, tile)

    return layer_norm_backward_kernel


@cache
def _backward_means(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=BACKWARD_THREADS)
    def layer_norm_backward_means_kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        weight: Buffer,
        affine: bool,
        statistics: Statistics,
        means: tuple[Buffer, Buffer],
    ) -> None:
        row = find_row(layout, vec_size)
        x_hat = cuda.local.array(per_thread, real)
        dx_hat = cuda.local.array(per_thread, real)
        my_weight = cuda.local.array(per_thread, real)

        my_sum, my_dot = real(0), real(0)
        for tile in range(row.tiles):
            load_row(dx_hat, dy, row, tile, padding=real(0))
            load_weights(my_weight, weight, affine, row, tile)
            _load_x_hat(x_hat, x, statistics, row, tile)
            for k in range(per_thread):
                dx_hat[k] *= my_weight[k]
            my_sum += thread_sum(dx_hat)
            my_dot += thread_dot(dx_hat, x_hat)
        write_scalar(means[0], row, group_sum(my_sum, row) / real(row.n))
        write_scalar(means[1], row, group_sum(my_dot, row) / real(row.n))

    return layer_norm_backward_means_kernel


@device_function
def _load_x_hat(x_hat: Registers, x: Buffer, statistics: Statistics, row: Row, tile: int) -> Real:
    """Recompute a tile of x_hat, with 0 for padding, and return the row's rstd."""
    zero = x_hat.dtype.type(0)
    load_row(x_hat, x, row, tile, padding=zero)
    mean = read_scalar(statistics[0], row, zero)
    residue = read_scalar(statistics[1], row, zero)
    rstd = read_scalar(statistics[2], row, zero)
    for k in range(len(x_hat)):
        if in_bounds(x_hat, row, tile, k):
            x_hat[k] = ((x_hat[k] - mean) - residue) * rstd
    return rstd
