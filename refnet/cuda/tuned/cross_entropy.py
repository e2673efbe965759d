"""Softmax cross-entropy.

The plain kernels store a weighted target as large as the logits, in both passes. One thread then
goes through each row three times, and a single thread adds up all the losses. Here kernel fusion
keeps that target in registers, and online softmax (Milakov and Gimelshein, 2018) lets each pass
read the logits once. A group of threads shares each row, and the total is a parallel reduction.

Labels, dense targets, class weights and label smoothing (Szegedy et al., 2016) all reduce to one
weighted target q. With p = softmax(logits), the loss at one position and its gradient are

    -sum(q * log(p))        and        p * sum(q) - q
"""

from functools import cache

from numpy import int32, int64

from refnet._util.dtypes import compute_type, is_float_type
from refnet.cuda.language import DeviceFunction, Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.runtime.launch import launch
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, RowPlan, plan_rows
from refnet.cuda.tuned.device.reduce import group_max, group_sum, thread_sum
from refnet.cuda.tuned.device.rows import (
    Row,
    find_row,
    index_of_column,
    load_row,
    load_weights,
    read_scalar,
    store_row,
    write_scalar,
)
from refnet.cuda.tuned.log_softmax import log_sum_exp, start_running_sum, update_running_sum
from refnet.cuda.tuned.reduction import sum_rows

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]

ONE_BLOCK, ONE_THREAD = (1, 1), 1


def cross_entropy_forward(
    logits: DeviceArray,
    target: DeviceArray,
    class_weight: DeviceArray | None,
    smoothing: float,
    loss_weight: float,
    divisor: int | None,
) -> tuple[DeviceArray, tuple[DeviceArray, ...]]:
    """loss = sum(losses) * loss_weight / divisor. With no divisor, the labels are counted.

    logits: (outer, n, inner). class_weight: (n,). loss and scale: ().
    target: as logits, or (outer, 1, inner) integer labels with -1 for "ignored".
    The other statistics: (outer, 1, inner).
    """
    outer, _, inner = logits.shape
    real: Real = compute_type(logits.dtype).type
    results = [empty((outer, 1, inner), real) for _ in range(5)]
    losses, x_max, lse, sum_q, counts = results
    _plan(logits).launch(
        _forward,
        logits,
        target,
        *_weights(class_weight, losses),
        smoothing,
        *results,
        dense=is_float_type(target.dtype),
    )

    loss, scale = empty((), logits.dtype), empty((), real)
    loss_sum = sum_rows(losses.reshape(1, outer * inner, 1))
    label_count = sum_rows(counts.reshape(1, outer * inner, 1)) if divisor is None else loss_sum
    args = (loss_sum, label_count, loss_weight, -1 if divisor is None else divisor, loss, scale)
    launch(_normalize(real), ONE_BLOCK, ONE_THREAD, *args, real=real)
    return loss, (losses, x_max, lse, sum_q, scale)


def _plan(logits: DeviceArray) -> RowPlan:
    return plan_rows(logits.shape, logits.dtype, registers=16, max_threads=STREAMING_THREADS)


def _weights(
    class_weight: DeviceArray | None, placeholder: DeviceArray
) -> tuple[DeviceArray, bool]:
    """A kernel cannot take None, so it gets a placeholder array and a flag not to read it."""
    return (placeholder, False) if class_weight is None else (class_weight, True)


@cache
def _forward(real: Real, per_thread: int, vec_size: int, dense: bool) -> Kernel:
    load_q = _weighted_target(real, per_thread, dense)

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 2))
    def cross_entropy_forward_kernel(
        layout: Layout,
        logits: Buffer,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        losses: Buffer,
        all_x_max: Buffer,
        all_lse: Buffer,
        all_sum_q: Buffer,
        counts: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        my_logits = cuda.local.array(per_thread, real)
        q = cuda.local.array(per_thread, real)

        # A position's loss is sum(q * ((x_max - logits) + lse)), which is dot + sum(q) * lse for
        #     dot = sum(q * (x_max - logits)).
        # As in online softmax, dot is summed before the final maximum is known. Whenever the
        # running maximum rises by d, dot rises by d times the sum of q so far.
        running = start_running_sum(my_logits)
        my_sum_q, my_dot = real(0), real(0)
        for tile in range(row.tiles):
            load_row(my_logits, logits, row, tile, padding=-math.inf)
            load_q(q, target, class_weight, weighted, smoothing, row, tile)
            old_max, running = running.x_max, update_running_sum(running, my_logits)
            increase = _multiply_no_nan(my_sum_q, running.x_max - old_max)
            for k in range(per_thread):
                increase += _multiply_no_nan(q[k], running.x_max - my_logits[k])
            my_sum_q, my_dot = my_sum_q + thread_sum(q), my_dot + increase

        sum_q = group_sum(my_sum_q, row)
        x_max = group_max(running.x_max, row)
        lse = log_sum_exp(running, x_max, row)
        dot = group_sum(my_dot + _multiply_no_nan(my_sum_q, x_max - running.x_max), row)

        write_scalar(losses, row, dot + _multiply_no_nan(sum_q, lse))
        write_scalar(all_x_max, row, x_max)
        write_scalar(all_lse, row, lse)
        write_scalar(all_sum_q, row, sum_q)
        if not dense:  # A dense target always comes with a divisor, so it needs no count.
            label = read_scalar(target, row, zero=int64(0))
            count = real(0) if label < 0 else class_weight[label] if weighted else real(1)
            write_scalar(counts, row, count)

    return cross_entropy_forward_kernel


@cache
def _weighted_target(real: Real, per_thread: int, dense: bool) -> DeviceFunction:
    @device_function
    def load_q(
        q: Registers,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        row: Row,
        tile: int,
    ) -> None:
        """q = class_weight * ((1 - smoothing) * t + smoothing / n), with t one-hot for a label."""
        load_weights(q, class_weight, weighted, row, tile)
        confidence, uniform = real(1) - smoothing, smoothing / real(row.n)
        if dense:
            t = cuda.local.array(per_thread, real)
            load_row(t, target, row, tile, padding=0)
            for k in range(per_thread):
                q[k] *= confidence * t[k] + uniform
        else:
            label = read_scalar(target, row, zero=int64(0))
            label_k = index_of_column(q, row, tile, label)
            if label < 0:
                confidence, uniform = real(0), real(0)
            for k in range(per_thread):
                q[k] *= confidence + uniform if int32(k) == label_k else uniform

    return load_q


@device_function
def _multiply_no_nan(q: Real, value: Real) -> Real:
    """q * value, but 0 wherever q is 0, even if a masked logit has made `value` infinite."""
    return q * value if q else q


@cache
def _normalize(real: Real) -> Kernel:
    """A one-thread kernel. Dividing on the device spares the host from waiting for the count."""

    @cuda.jit
    def cross_entropy_normalize_kernel(
        loss_sum: Buffer,
        label_count: Buffer,
        loss_weight: Real,
        divisor: int,
        loss: Buffer,
        scale: Buffer,
    ) -> None:
        count = label_count[0] if divisor < 0 else real(divisor)
        scale[0] = loss_weight / (real(1) if count == real(0) else count)
        loss[0] = loss_sum[0] * scale[0]

    return cross_entropy_normalize_kernel


def cross_entropy_backward(
    dloss: DeviceArray,
    logits: DeviceArray,
    target: DeviceArray,
    class_weight: DeviceArray | None,
    smoothing: float,
    statistics: tuple[DeviceArray, ...],
) -> DeviceArray:
    """dlogits = dloss * scale * (p * sum(q) - q), with p recomputed from the logits.

    dloss: (). logits, dlogits: (outer, n, inner). The rest are as in the forward pass.
    """
    _, x_max, lse, sum_q, scale = statistics
    dlogits = empty_like(logits)
    plan = _plan(logits)
    plan.launch(
        _backward,
        dloss,
        logits,
        target,
        *_weights(class_weight, x_max),
        smoothing,
        *(x_max, lse, sum_q, scale),
        dlogits,
        splits=plan.useful_splits,
        dense=is_float_type(target.dtype),
    )
    return dlogits


@cache
def _backward(real: Real, per_thread: int, vec_size: int, dense: bool) -> Kernel:
    load_q = _weighted_target(real, per_thread, dense)

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 2))
    def cross_entropy_backward_kernel(
        layout: Layout,
        dloss: Buffer,
        logits: Buffer,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        all_x_max: Buffer,
        all_lse: Buffer,
        all_sum_q: Buffer,
        scale: Buffer,
        dlogits: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)
        q = cuda.local.array(per_thread, real)
        x_max = read_scalar(all_x_max, row, zero=real(0))
        lse = read_scalar(all_lse, row, zero=real(0))
        sum_q = read_scalar(all_sum_q, row, zero=real(0))
        factor = real(dloss[0]) * scale[0]

        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, logits, row, tile, padding=0)
            load_q(q, target, class_weight, weighted, smoothing, row, tile)
            for k in range(per_thread):
                p = math.exp((values[k] - x_max) - lse)
                values[k] = factor * (_multiply_no_nan(sum_q, p) - q[k])
            store_row(dlogits, values, row, tile)

    return cross_entropy_backward_kernel
