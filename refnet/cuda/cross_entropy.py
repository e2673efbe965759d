"""Softmax cross-entropy.

Labels, dense targets, class weights and smoothing all come down to one thing: the *mass* that each
class has in the loss. With p = softmax(logits), the loss at one position and its gradient are

    -sum(mass * log(p))        and        p * sum(mass) - mass

Each pass reads the logits once, however long the row. p and the mass exist only in registers.
"""

from functools import cache
from typing import Any

from numpy import int32, int64

from refnet._dtypes import compute_type
from refnet.cuda.log_softmax import add_to_tally, empty_tally, log_of_total
from refnet.cuda.reduction import sum_rows
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel, launch
from refnet.cuda.runtime.layout import STREAMING_THREADS, Layout, RowPlan, plan_rows
from refnet.cuda.runtime.rows import (
    Row,
    find_row,
    load_row,
    load_weights,
    read_scalar,
    slot_of,
    store_row,
    write_scalar,
)
from refnet.cuda.runtime.teams import own_sum, team_max, team_sum

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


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
    real = compute_type(logits.dtype)
    results = [empty((outer, 1, inner), real) for _ in range(5)]
    losses, peak, log_total, total_mass, counts = results
    _plan(logits).launch(
        _forward,
        logits,
        target,
        *_weights(class_weight, losses),
        smoothing,
        *results,
        dense=target.dtype.kind == "f",
    )

    loss, scale = empty((), logits.dtype), empty((), real)
    total = sum_rows(losses.reshape(1, outer * inner, 1))
    counted = sum_rows(counts.reshape(1, outer * inner, 1)) if divisor is None else total
    args = (total, counted, loss_weight, -1 if divisor is None else divisor, loss, scale)
    launch(_normalize(real.type), (1, 1), 1, *args, real=real.type)
    return loss, (losses, peak, log_total, total_mass, scale)


def _plan(logits: DeviceArray) -> RowPlan:
    return plan_rows(logits.shape, logits.dtype, registers=16, max_threads=STREAMING_THREADS)


def _weights(class_weight: DeviceArray | None, unread: DeviceArray) -> tuple[DeviceArray, bool]:
    """A kernel cannot be passed None, so it gets another array and a flag not to read it."""
    return (unread, False) if class_weight is None else (class_weight, True)


@cache
def _forward(real: Real, per_thread: int, pack: int, dense: bool) -> Kernel:
    load_mass = _mass(real, per_thread, dense)

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 2))
    def kernel(
        layout: Layout,
        logits: Buffer,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        losses: Buffer,
        peaks: Buffer,
        log_totals: Buffer,
        total_masses: Buffer,
        counts: Buffer,
    ) -> None:
        row = find_row(layout, pack)
        my_logits = cuda.local.array(per_thread, real)
        mass = cuda.local.array(per_thread, real)

        # A position's loss, sum(mass * ((peak - logits) + log_total)), is split in two:
        #     gap = sum(mass * (peak - logits))      and      sum(mass) * log_total.
        # The gap can be summed before the peak is known: when the peak rises by d, all the mass
        # so far lies d further below it.
        mine = empty_tally(my_logits)
        my_mass, my_gap = real(0), real(0)
        for tile in range(row.tiles):
            load_row(my_logits, logits, row, tile, real(-math.inf))
            load_mass(mass, target, class_weight, weighted, smoothing, row, tile)
            old_peak, mine = mine.peak, add_to_tally(mine, my_logits)
            added = _weigh(my_mass, mine.peak - old_peak)
            for k in range(per_thread):
                added += _weigh(mass[k], mine.peak - my_logits[k])
            my_mass, my_gap = my_mass + own_sum(mass), my_gap + added

        total_mass = team_sum(my_mass, row)
        peak = team_max(mine.peak, row)
        log_total = log_of_total(mine, peak, row)
        gap = team_sum(my_gap + _weigh(my_mass, peak - mine.peak), row)

        write_scalar(losses, row, gap + _weigh(total_mass, log_total))
        write_scalar(peaks, row, peak)
        write_scalar(log_totals, row, log_total)
        write_scalar(total_masses, row, total_mass)
        if not dense:  # only labels are ever counted
            label = read_scalar(target, row, int64(0))
            count = real(0) if label < 0 else class_weight[label] if weighted else real(1)
            write_scalar(counts, row, count)

    return kernel


@cache
def _mass(real: Real, per_thread: int, dense: bool) -> Any:
    @device_function
    def load_mass(
        mass: Registers,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        row: Row,
        tile: int,
    ) -> None:
        """class_weight * ((1 - smoothing) * t + smoothing / n), where a label's t is one-hot."""
        load_weights(mass, class_weight, weighted, row, tile)
        kept, spread = real(1) - smoothing, smoothing / real(row.n)
        if dense:
            t = cuda.local.array(per_thread, real)
            load_row(t, target, row, tile, real(0))
            for k in range(per_thread):
                mass[k] *= kept * t[k] + spread
        else:
            label = read_scalar(target, row, int64(0))
            hot = slot_of(mass, row, tile, label)
            if label < 0:
                kept, spread = real(0), real(0)
            for k in range(per_thread):
                mass[k] *= kept + spread if int32(k) == hot else spread

    return load_mass


@device_function
def _weigh(mass: Real, value: Real) -> Real:
    """mass * value, except that no mass gives 0 even on a masked logit's infinity."""
    return mass * value if mass else mass


@cache
def _normalize(real: Real) -> Kernel:
    """One thread's work, done on the device so that the host need not wait for the count."""

    @cuda.jit
    def kernel(
        total: Buffer, counted: Buffer, loss_weight: Real, divisor: int, loss: Buffer, scale: Buffer
    ) -> None:
        count = counted[0] if divisor < 0 else real(divisor)
        scale[0] = loss_weight / (real(1) if count == real(0) else count)
        loss[0] = total[0] * scale[0]

    return kernel


def cross_entropy_backward(
    dloss: DeviceArray,
    logits: DeviceArray,
    target: DeviceArray,
    class_weight: DeviceArray | None,
    smoothing: float,
    statistics: tuple[DeviceArray, ...],
) -> DeviceArray:
    """dlogits = dloss * scale * (p * sum(mass) - mass), with p computed again from the logits.

    dloss: (). logits, dlogits: (outer, n, inner). The rest are as in the forward pass.
    """
    _, peak, log_total, total_mass, scale = statistics
    dlogits = empty_like(logits)
    plan = _plan(logits)
    plan.launch(
        _backward,
        dloss,
        logits,
        target,
        *_weights(class_weight, peak),
        smoothing,
        *(peak, log_total, total_mass, scale),
        dlogits,
        splits=plan.useful_splits,
        dense=target.dtype.kind == "f",
    )
    return dlogits


@cache
def _backward(real: Real, per_thread: int, pack: int, dense: bool) -> Kernel:
    load_mass = _mass(real, per_thread, dense)

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 2))
    def kernel(
        layout: Layout,
        dloss: Buffer,
        logits: Buffer,
        target: Buffer,
        class_weight: Buffer,
        weighted: bool,
        smoothing: Real,
        peaks: Buffer,
        log_totals: Buffer,
        total_masses: Buffer,
        scale: Buffer,
        dlogits: Buffer,
    ) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        mass = cuda.local.array(per_thread, real)
        peak = read_scalar(peaks, row, real(0))
        log_total = read_scalar(log_totals, row, real(0))
        total_mass = read_scalar(total_masses, row, real(0))
        factor = real(dloss[0]) * scale[0]

        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, logits, row, tile, real(0))
            load_mass(mass, target, class_weight, weighted, smoothing, row, tile)
            for k in range(per_thread):
                p = math.exp((values[k] - peak) - log_total)
                values[k] = factor * (_weigh(total_mass, p) - mass[k])
            store_row(dlogits, values, row, tile)

    return kernel
