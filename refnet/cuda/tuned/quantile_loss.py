"""The quantile, or pinball, loss (Koenker and Bassett, 1978).

The plain forward kernel gives each row to one thread, whose loads are not coalesced, and then a
single thread adds up the losses of all the rows. Here a group of threads shares each row, with
coalesced loads and a sum by warp shuffles, and the mean is a parallel reduction.

For the quantile q it is a V with its point at the target: its slope is -q below the target, and
1 - q above. The slopes balance where a fraction q of the targets lie below the prediction.
"""

from functools import cache

from refnet.cuda.language import Real, Registers, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import (
    MIN_PER_THREAD,
    STREAMING_THREADS,
    Layout,
    plan_streaming,
)
from refnet.cuda.tuned.device.reduce import group_sum, thread_dot
from refnet.cuda.tuned.device.rows import (
    Row,
    find_row,
    in_bounds,
    load_row,
    read_scalar,
    row_at,
    store_row,
    write_scalar,
)
from refnet.cuda.tuned.reduction import sum_rows

__all__ = ["quantile_loss_backward", "quantile_loss_forward"]


def quantile_loss_forward(
    predictions: DeviceArray, target: DeviceArray, slopes: DeviceArray
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    """loss = mean(losses), where losses = sum(slope * (predictions - target)) over the quantiles.

    predictions: (rows, quantiles). target, losses: (rows, 1). loss: (), and 0 for no rows.
    slopes: (2, quantiles), below and above the target.
    """
    plan = plan_streaming(predictions.shape, predictions.dtype)
    losses = empty(target.shape, plan.real)
    plan.launch(_forward, predictions, target, slopes, losses)
    loss = sum_rows(losses.reshape(1, losses.size, 1), predictions.dtype, max(losses.size, 1))
    return loss.reshape(()), (losses,)


@cache
def _forward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def quantile_loss_forward_kernel(
        layout: Layout, predictions: Buffer, target: Buffer, slopes: Buffer, losses: Buffer
    ) -> None:
        row = find_row(layout, vec_size)
        error = cuda.local.array(per_thread, real)
        slope = cuda.local.array(per_thread, real)
        my_target = read_scalar(target, row, zero=real(0))

        my_loss = real(0)
        for tile in range(row.tiles):
            _load_error(error, predictions, my_target, row, tile)
            _load_slope(slope, error, slopes, row, tile)
            my_loss += thread_dot(slope, error)
        write_scalar(losses, row, group_sum(my_loss, row))

    return quantile_loss_forward_kernel


def quantile_loss_backward(
    dloss: DeviceArray, predictions: DeviceArray, target: DeviceArray, slopes: DeviceArray
) -> DeviceArray:
    """dpredictions = dloss / rows * slope.

    dloss: (). The rest are as in the forward pass.
    """
    dpredictions = empty_like(predictions)
    plan = plan_streaming(predictions.shape, predictions.dtype)
    plan.launch(_backward, dloss, predictions, target, slopes, dpredictions)
    return dpredictions


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def quantile_loss_backward_kernel(
        layout: Layout,
        dloss: Buffer,
        predictions: Buffer,
        target: Buffer,
        slopes: Buffer,
        dpredictions: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        error = cuda.local.array(per_thread, real)
        slope = cuda.local.array(per_thread, real)
        my_target = read_scalar(target, row, zero=real(0))
        scale = real(dloss[0]) / real(layout.rows)

        for tile in range(row.tiles):
            _load_error(error, predictions, my_target, row, tile)
            _load_slope(slope, error, slopes, row, tile)
            for k in range(per_thread):
                slope[k] *= scale
            store_row(dpredictions, slope, row, tile)

    return quantile_loss_backward_kernel


@device_function
def _load_error(error: Registers, predictions: Buffer, target: Real, row: Row, tile: int) -> None:
    load_row(error, predictions, row, tile, padding=0)
    for k in range(len(error)):
        if in_bounds(error, row, tile, k):  # The padding stays 0, even if the target is inf.
            error[k] -= target


@device_function
def _load_slope(slope: Registers, error: Registers, slopes: Buffer, row: Row, tile: int) -> None:
    """At the target, take the mean of the two slopes. Adding the error there propagates NaN."""
    real = slope.dtype.type
    below = cuda.local.array(MIN_PER_THREAD, slope.dtype)
    above = cuda.local.array(MIN_PER_THREAD, slope.dtype)
    load_row(below, slopes, row_at(row, number=0), tile, padding=0)
    load_row(above, slopes, row_at(row, number=1), tile, padding=0)
    for k in range(MIN_PER_THREAD):
        halfway = (below[k] + above[k]) * real(0.5) + error[k]
        slope[k] = below[k] if error[k] < real(0) else above[k] if error[k] > real(0) else halfway
