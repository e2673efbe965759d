"""Sums, means and extremes of rows.

The plain kernel reduces each row with one thread, so the sum of a whole array runs on a single
thread of the GPU. Here a group of threads reads a row with coalesced loads, and combines its
results in a tree, by warp shuffles and then through shared memory (Luitjens, 2014). The tree also
keeps the rounding error small, so float32 needs no sums in float64.

By default a whole array is one row, so a long row is reduced in two stages: many blocks each write
a partial result, and a second launch reduces those. Unlike atomics, this is deterministic.
"""

from functools import cache
from typing import Any

import numpy as np

from refnet.cuda.language import DeviceFunction, Real, cuda, device_function, math
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, RowPlan, plan_rows
from refnet.cuda.tuned.device.reduce import add, group_reduce, maximum, minimum
from refnet.cuda.tuned.device.rows import find_row, load_row, read_scalar, store_row

__all__ = ["reduction_backward", "reduction_forward"]


def reduction_forward(x: DeviceArray, op: str, coeff: float) -> DeviceArray:
    """y = coeff * op(x), for sum, mean, asum (of |x|), sumsq (of x²), min or max.

    x: (outer, n, inner). y: (outer, 1, inner).
    """
    divisor = x.shape[1] if op == "mean" else 1
    return _reduce(x, "sum" if op == "mean" else op, x.dtype, coeff, divisor)


def sum_rows(x: DeviceArray, dtype: np.dtype | None = None, divisor: int = 1) -> DeviceArray:
    """Each row's sum divided by `divisor`, as `dtype`. Other layers add partial sums with this."""
    return _reduce(x, "sum", x.dtype if dtype is None else dtype, divisor=divisor)


def _reduce(
    x: DeviceArray,
    op: str,
    dtype: Any,
    coeff: float = 1.0,
    divisor: int = 1,
    extreme: DeviceArray | None = None,
) -> DeviceArray:
    outer, _, inner = x.shape
    y = empty((outer, 1, inner), dtype)
    plan = _plan(x)
    extreme = x if extreme is None else extreme  # It is a placeholder, except for the op "ties".
    if (splits := plan.useful_splits) > 1:
        partials = empty((1, splits, outer * inner), plan.real)
        no_coeff = no_divisor = 1.0  # The second launch applies both.
        plan.launch(_forward, x, extreme, no_coeff, no_divisor, partials, splits=splits, op=op)
        x, extreme, plan = partials, partials, _plan(partials)
        op = op if op in ("min", "max") else "sum"
    plan.launch(_forward, x, extreme, coeff, float(divisor), y, op=op)
    return y


def _plan(x: DeviceArray) -> RowPlan:
    return plan_rows(x.shape, x.dtype, registers=16, max_threads=STREAMING_THREADS)


@device_function
def _unchanged(x: Real, extreme: Real) -> Real:
    return x


@device_function
def _abs(x: Real, extreme: Real) -> Real:
    return math.fabs(x)


@device_function
def _square(x: Real, extreme: Real) -> Real:
    return x * x


@device_function
def _is_extreme(x: Real, extreme: Real) -> Real:
    return type(x)(x == extreme)


# For each op: the term that an element adds, how terms combine, the identity, and a padding that
# leaves the result unchanged. The backward pass uses "ties" to count the elements that equal a
# row's extreme. Its padding is NaN, which equals nothing.
_OPS = {
    "sum": (_unchanged, add, 0.0, 0.0),
    "asum": (_abs, add, 0.0, 0.0),
    "sumsq": (_square, add, 0.0, 0.0),
    "min": (_unchanged, minimum, np.inf, np.inf),
    "max": (_unchanged, maximum, -np.inf, -np.inf),
    "ties": (_is_extreme, add, 0.0, np.nan),
}


@cache
def _forward(real: Real, per_thread: int, vec_size: int, op: str) -> Kernel:
    term, combine, identity, padding = _OPS[op]
    reads_extreme = op == "ties"

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 4))
    def reduction_forward_kernel(
        layout: Layout, x: Buffer, extremes: Buffer, coeff: Real, divisor: Real, y: Buffer
    ) -> None:
        row = find_row(layout, vec_size)
        my_x = cuda.local.array(per_thread, real)
        extreme = read_scalar(extremes, row, zero=real(0)) if reads_extreme else real(0)

        my_result = real(identity)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(my_x, x, row, tile, padding=real(padding))
            # Summing each fragment by itself first keeps the rounding error small.
            tile_result = term(my_x[0], extreme)
            for k in range(1, per_thread):
                tile_result = combine(tile_result, term(my_x[k], extreme))
            my_result = combine(my_result, tile_result)
        result = group_reduce(my_result, combine, identity, row)

        if row.exists and row.rank == 0:
            y[cuda.blockIdx.y * layout.rows + row.number] = coeff * (result / divisor)

    return reduction_forward_kernel


def reduction_backward(
    dy: DeviceArray, x: DeviceArray, y: DeviceArray, op: str, coeff: float
) -> DeviceArray:
    """dx = coeff * dy / count * derivative, where the derivative is that of each element's term.

    count is n for a mean, and the number of ties for min and max, which divide dy equally.

    dy, y: (outer, 1, inner). x, dx: (outer, n, inner).
    """
    dx = empty_like(x)
    plan = _plan(x)
    count = float(x.shape[1] if op == "mean" else 1)
    extreme = ties = y  # These are placeholders, except for min and max.
    if op in ("min", "max"):
        extreme = y if coeff == 1 else reduction_forward(x, op, coeff=1.0)
        ties = _reduce(x, "ties", plan.real, extreme=extreme)
    args = (dy, x, extreme, ties, coeff, count, dx)
    plan.launch(_backward, *args, splits=plan.useful_splits, derivative=_DERIVATIVES[op])
    return dx


@device_function
def _one(x: Real, extreme: Real) -> Real:
    return type(x)(1)


@device_function
def _sign(x: Real, extreme: Real) -> Real:
    real = type(x)
    return real(1) if x > real(0) else real(-1) if x < real(0) else x  # 0 and NaN are kept.


@device_function
def _twice(x: Real, extreme: Real) -> Real:
    return x + x


_DERIVATIVES = {
    "sum": _one,
    "mean": _one,
    "asum": _sign,
    "sumsq": _twice,
    "min": _is_extreme,
    "max": _is_extreme,
}


@cache
def _backward(real: Real, per_thread: int, vec_size: int, derivative: DeviceFunction) -> Kernel:
    reads_extreme = derivative is _is_extreme

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 4))
    def reduction_backward_kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        extremes: Buffer,
        ties: Buffer,
        coeff: Real,
        count: Real,
        dx: Buffer,
    ) -> None:
        row = find_row(layout, vec_size)
        values = cuda.local.array(per_thread, real)
        extreme = real(0)
        if reads_extreme:
            extreme = read_scalar(extremes, row, zero=real(0))
            count = read_scalar(ties, row, zero=real(0))
        scale = coeff * read_scalar(dy, row, zero=real(0)) / count

        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            # The derivative of a sum or a mean ignores x, so the compiler then drops this load.
            load_row(values, x, row, tile, padding=0)
            for k in range(per_thread):
                values[k] = scale * derivative(values[k], extreme)
            store_row(dx, values, row, tile)

    return reduction_backward_kernel
