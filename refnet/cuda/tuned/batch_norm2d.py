"""Batch normalisation (Ioffe and Szegedy, 2015). In training it is layer norm over each channel.

The plain kernels sum each channel with one thread, so 64 channels keep only two warps busy, and the
forward pass goes through a channel five times for its statistics. Here a group of threads takes a
channel as its row, with coalesced loads. Welford's algorithm (1962) finds the mean and the variance
together, warp shuffles merge the threads' results, and the normalisation is fused with the sums.

A channel that fits in the group's registers is read once. In training a larger one is read twice:
for its sums, and then for the results.

A kernel cannot take None, so without a weight and bias it gets placeholders, and `affine` is False.
"""

from functools import cache

from refnet.cuda.language import Real, Registers, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.channels import Image, load_channel, plan_channels, store_channel
from refnet.cuda.tuned.device.layout import MAX_THREADS, Layout
from refnet.cuda.tuned.device.moments import (
    any_row_in_warp,
    is_finite,
    nan_if_infinite,
    reciprocal_root,
    row_mean,
    safe_scale,
)
from refnet.cuda.tuned.device.reduce import group_sum, thread_sum
from refnet.cuda.tuned.device.rows import Row, find_row, in_bounds, read_scalar, write_scalar

__all__ = ["batch_norm2d_backward", "batch_norm2d_forward"]

Statistics = tuple[Buffer, Buffer, Buffer]  # each channel's mean, residue and rstd
Running = tuple[Buffer, Buffer]  # each channel's running mean and variance


def batch_norm2d_forward(
    x: DeviceArray,
    weight: DeviceArray | None,
    bias: DeviceArray | None,
    running: tuple[DeviceArray, DeviceArray],
    eps: float,
    momentum: float,
    train: bool,
) -> tuple[DeviceArray, tuple[DeviceArray, ...], tuple[DeviceArray, DeviceArray]]:
    """y = (x - mean) / sqrt(variance + eps) * weight + bias, and the new running statistics.

    In training the mean and variance are the channel's own, and the running ones move towards
    them. Otherwise the running ones are used. As in layer norm, the mean is kept in two parts, so
    that a large one loses no digits: a first estimate, and the residue, which is its error.
    A running variance that has overflowed is infinite, and using it gives NaN.

    x, y: (batch, channels, pixels). weight and bias may both be None. All else: (channels, 1).
    """
    y, plan = empty_like(x), plan_channels(x.shape, x.dtype)
    statistics = tuple(empty_like(running[0]) for _ in range(3))
    updated = (empty_like(running[0]), empty_like(running[1])) if train else running
    affine = weight is not None
    inputs = (x, x.shape[1:], *((weight, bias) if affine else (x, x)), affine, running)
    # Only without sums can several groups share a channel.
    splits = 1 if train else plan.useful_splits
    options = (eps, eps**0.5, momentum, train)
    plan.launch(_forward, *inputs, *options, y, statistics, updated, splits=splits)
    return y, statistics, updated


@cache
def _forward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def batch_norm2d_forward_kernel(
        layout: Layout,
        x: Buffer,
        image: Image,
        weight: Buffer,
        bias: Buffer,
        affine: bool,
        running: Running,
        eps: Real,
        root_eps: Real,
        momentum: Real,
        train: bool,
        y: Buffer,
        statistics: Statistics,
        updated: Running,
    ) -> None:
        row, zero = find_row(layout, vec_size), real(0)
        values = cuda.local.array(per_thread, real)
        if train:
            n, kept = real(row.n), real(1) - momentum
            mean, residue, sum_squares = _moments(values, x, image, row)
            scale = safe_scale(sum_squares / n + eps)
            if any_row_in_warp(scale != real(1), row):
                scaled = _scaled_sum_squares(values, x, image, mean, residue, scale, row)
                sum_squares = sum_squares if scale == real(1) else scaled
            variance, unbiased = sum_squares / n, sum_squares / (n - real(1))
            running_mean, running_var = _read_running(running, row, zero)
            write_scalar(updated[0], row, kept * running_mean + momentum * (mean + residue))
            write_scalar(updated[1], row, kept * running_var + momentum * unbiased / scale / scale)
        else:
            mean, running_var = _read_running(running, row, zero)
            residue, scale = zero, safe_scale(running_var + eps)
            variance = running_var * scale * scale
        rstd = reciprocal_root(nan_if_infinite(variance), scale, eps, root_eps)
        if cuda.blockIdx.y == 0:
            write_scalar(statistics[0], row, mean)
            write_scalar(statistics[1], row, residue)
            write_scalar(statistics[2], row, rstd)

        my_weight = read_scalar(weight, row, zero) if affine else real(1)
        my_bias = read_scalar(bias, row, zero) if affine else zero
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            if row.tiles > 1 or not train:  # Otherwise the channel is still in the registers.
                load_channel(values, x, image, row, tile)
            for k in range(per_thread):
                values[k] = ((values[k] - mean) - residue) * rstd * my_weight + my_bias
            store_channel(y, values, image, row, tile)

    return batch_norm2d_forward_kernel


@device_function
def _read_running(running: Running, row: Row, zero: Real) -> tuple[Real, Real]:
    """In training these are read only after the sums, which need all the registers."""
    return read_scalar(running[0], row, zero), read_scalar(running[1], row, zero)


@device_function
def _moments(values: Registers, x: Buffer, image: Image, row: Row) -> tuple[Real, Real, Real]:
    """A channel's mean, residue and sum of squares, in one read. `values` keeps its last tile.

    The first tile's mean is the first estimate. Each thread runs Welford's algorithm (1962) on what
    that leaves, and the threads' results are merged as by Chan, Golub and LeVeque (1979).
    """
    real = values.dtype.type
    load_channel(values, x, image, row, tile=0)
    mean = row_mean(values, real(min(row.n, len(values) << row.group_bits)), row)

    my_count, my_residue, my_sum_squares = real(0), real(0), real(0)
    for tile in range(row.tiles):
        if tile > 0:
            load_channel(values, x, image, row, tile)
        for k in range(len(values)):
            if in_bounds(values, row, tile, k):
                centered = values[k] - mean
                delta = centered - my_residue
                my_count += real(1)
                my_residue += delta / my_count
                my_sum_squares += delta * (centered - my_residue)
    residue = group_sum(my_count * my_residue, row) / real(row.n)
    if any_row_in_warp(not is_finite(residue), row):  # as in `row_mean`
        divided_first = group_sum(my_count / real(row.n) * my_residue, row)
        residue = residue if is_finite(residue) else divided_first
    delta = my_residue - residue
    return mean, residue, group_sum(my_sum_squares + my_count * delta * delta, row)


@device_function
def _scaled_sum_squares(
    values: Registers, x: Buffer, image: Image, mean: Real, residue: Real, scale: Real, row: Row
) -> Real:
    """Read a channel again, for the sum of squares of its centred values times `scale`."""
    my_sum_squares = type(scale)(0)
    for tile in range(row.tiles):
        load_channel(values, x, image, row, tile)
        for k in range(len(values)):
            if in_bounds(values, row, tile, k):
                scaled = ((values[k] - mean) - residue) * scale
                my_sum_squares += scaled * scaled
    return group_sum(my_sum_squares, row)


def batch_norm2d_backward(
    dy: DeviceArray,
    x: DeviceArray,
    weight: DeviceArray | None,
    statistics: tuple[DeviceArray, ...],
    train: bool,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """dx = rstd * weight * (dy - mean(dy) - x_hat * mean(dy * x_hat)).

    The last two terms come through the channel's mean and variance, so they are there only in
    training. Their sums are also the parameters' gradients, dbias and dweight.

    dy, x, dx: (batch, channels, pixels). weight may be None. All else: (channels, 1).
    """
    dx, dweight, dbias = empty_like(x), *(empty((x.shape[1], 1), x.dtype) for _ in range(2))
    affine = weight is not None
    inputs = (dy, x, x.shape[1:], weight if affine else x, affine, statistics, train)
    plan_channels(x.shape, x.dtype).launch(_backward, *inputs, dx, dweight, dbias)
    return dx, dweight, dbias


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=(MAX_THREADS, 1))
    def batch_norm2d_backward_kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        image: Image,
        weight: Buffer,
        affine: bool,
        statistics: Statistics,
        train: bool,
        dx: Buffer,
        dweight: Buffer,
        dbias: Buffer,
    ) -> None:
        row, zero = find_row(layout, vec_size), real(0)
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        mean = read_scalar(statistics[0], row, zero)
        residue = read_scalar(statistics[1], row, zero)
        rstd = read_scalar(statistics[2], row, zero)
        my_weight = read_scalar(weight, row, zero) if affine else real(1)

        my_dweight, my_dbias = zero, zero
        for tile in range(row.tiles):
            load_channel(my_dy, dy, image, row, tile)
            load_channel(my_x, x, image, row, tile)
            my_dbias += thread_sum(my_dy)
            for k in range(per_thread):
                if in_bounds(my_x, row, tile, k):
                    x_hat = ((my_x[k] - mean) - residue) * rstd
                    my_dweight += my_dy[k] * x_hat
            if not train:  # dx need not wait for the sums.
                for k in range(per_thread):
                    my_dy[k] = rstd * (my_weight * my_dy[k])
                store_channel(dx, my_dy, image, row, tile)
        dweight_sum, dbias_sum = group_sum(my_dweight, row), group_sum(my_dbias, row)
        write_scalar(dweight, row, dweight_sum)
        write_scalar(dbias, row, dbias_sum)
        if not train:
            return

        via_mean, via_variance = dbias_sum / real(row.n), dweight_sum / real(row.n)
        for tile in range(row.tiles):
            if row.tiles > 1:  # Otherwise the channel is still in the registers.
                load_channel(my_dy, dy, image, row, tile)
                load_channel(my_x, x, image, row, tile)
            for k in range(per_thread):
                x_hat = ((my_x[k] - mean) - residue) * rstd
                my_dy[k] = rstd * (my_weight * (my_dy[k] - via_mean - x_hat * via_variance))
            store_channel(dx, my_dy, image, row, tile)

    return batch_norm2d_backward_kernel
