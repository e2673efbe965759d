"""Sums, means and extremes of rows.

The default reduction makes one row of a whole array, so a row may be split over many blocks. Each
leaves a partial result, and a second launch reduces those: no atomics, so the same bits each time.
"""

from functools import cache
from typing import Any

import numpy as np

from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda, device_function, math
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import STREAMING_THREADS, Layout, RowPlan, plan_rows
from refnet.cuda.runtime.rows import find_row, load_row, read_scalar, store_row
from refnet.cuda.runtime.teams import add, maximum, minimum, team_reduce

__all__ = ["reduction_backward", "reduction_forward"]


def reduction_forward(x: DeviceArray, op: str, coeff: float) -> DeviceArray:
    """y = coeff * op(x), for sum, mean, asum (of |x|), sumsq (of x²), min or max.

    x: (outer, n, inner). y: (outer, 1, inner).
    """
    divisor = x.shape[1] if op == "mean" else 1
    return _reduce(x, "sum" if op == "mean" else op, x.dtype, coeff, divisor)


def sum_rows(x: DeviceArray, dtype: np.dtype | None = None, divisor: int = 1) -> DeviceArray:
    """The sum over `divisor`, stored as `dtype`: the second stage of other layers' long sums."""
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
    extreme = x if extreme is None else extreme  # only "ties" reads it
    if (splits := plan.useful_splits) > 1:
        partials = empty((1, splits, outer * inner), plan.real)
        plan.launch(_forward, x, extreme, 1.0, 1.0, partials, splits=splits, op=op)
        x, extreme, plan = partials, partials, _plan(partials)
        op = op if op in ("min", "max") else "sum"
    plan.launch(_forward, x, extreme, coeff, float(divisor), y, op=op)
    return y


def _plan(x: DeviceArray) -> RowPlan:
    return plan_rows(x.shape, x.dtype, registers=16, max_threads=STREAMING_THREADS)


@device_function
def _itself(x: Real, extreme: Real) -> Real:
    return x


@device_function
def _magnitude(x: Real, extreme: Real) -> Real:
    return math.fabs(x)


@device_function
def _square(x: Real, extreme: Real) -> Real:
    return x * x


@device_function
def _is_extreme(x: Real, extreme: Real) -> Real:
    return type(x)(x == extreme)


# For each op: the term, how terms combine, the result for no terms, and a harmless padding.
# "ties" is the backward pass's row_count(x == extreme), and its padding, NaN, equals no extreme.
_OPS = {
    "sum": (_itself, add, 0.0, 0.0),
    "asum": (_magnitude, add, 0.0, 0.0),
    "sumsq": (_square, add, 0.0, 0.0),
    "min": (_itself, minimum, np.inf, np.inf),
    "max": (_itself, maximum, -np.inf, -np.inf),
    "ties": (_is_extreme, add, 0.0, np.nan),
}


@cache
def _forward(real: Real, per_thread: int, pack: int, op: str) -> Kernel:
    term, combine, identity, padding = _OPS[op]
    reads_extreme = op == "ties"

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 4))
    def kernel(
        layout: Layout, x: Buffer, extremes: Buffer, coeff: Real, divisor: Real, y: Buffer
    ) -> None:
        row = find_row(layout, pack)
        my_x = cuda.local.array(per_thread, real)
        extreme = read_scalar(extremes, row, real(0)) if reads_extreme else real(0)

        my_result = real(identity)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(my_x, x, row, tile, real(padding))
            of_tile = term(my_x[0], extreme)  # short sums first, for accuracy
            for k in range(1, per_thread):
                of_tile = combine(of_tile, term(my_x[k], extreme))
            my_result = combine(my_result, of_tile)
        result = team_reduce(my_result, combine, identity, row)

        if row.exists and row.member == 0:
            y[cuda.blockIdx.y * layout.rows + row.number] = coeff * (result / divisor)

    return kernel


def reduction_backward(
    dy: DeviceArray, x: DeviceArray, y: DeviceArray, op: str, coeff: float
) -> DeviceArray:
    """dx = coeff * dy / sharers * slope. A mean has n sharers; tied extremes share too.

    dy, y: (outer, 1, inner). x, dx: (outer, n, inner).
    """
    dx = empty_like(x)
    plan = _plan(x)
    sharers = float(x.shape[1] if op == "mean" else 1)
    extreme = ties = y  # only min and max read these
    if op in ("min", "max"):
        extreme = y if coeff == 1 else reduction_forward(x, op, 1.0)
        ties = _reduce(x, "ties", plan.real, extreme=extreme)
    args = (dy, x, extreme, ties, coeff, sharers, dx)
    plan.launch(_backward, *args, splits=plan.useful_splits, slope=_SLOPES[op])
    return dx


@device_function
def _one(x: Real, extreme: Real) -> Real:
    return type(x)(1)


@device_function
def _sign(x: Real, extreme: Real) -> Real:
    real = type(x)
    return real(1) if x > real(0) else real(-1) if x < real(0) else x  # keeps 0 and NaN


@device_function
def _twice(x: Real, extreme: Real) -> Real:
    return x + x


_SLOPES = {
    "sum": _one,
    "mean": _one,
    "asum": _sign,
    "sumsq": _twice,
    "min": _is_extreme,
    "max": _is_extreme,
}


@cache
def _backward(real: Real, per_thread: int, pack: int, slope: Any) -> Kernel:
    reads_extreme = slope is _is_extreme

    @cuda.jit(launch_bounds=(STREAMING_THREADS, 4))
    def kernel(
        layout: Layout,
        dy: Buffer,
        x: Buffer,
        extremes: Buffer,
        ties: Buffer,
        coeff: Real,
        sharers: Real,
        dx: Buffer,
    ) -> None:
        row = find_row(layout, pack)
        values = cuda.local.array(per_thread, real)
        extreme = real(0)
        if reads_extreme:
            extreme = read_scalar(extremes, row, real(0))
            sharers = read_scalar(ties, row, real(0))
        share = coeff * read_scalar(dy, row, real(0)) / sharers

        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(values, x, row, tile, real(0))  # compiled away where the slope is 1
            for k in range(per_thread):
                values[k] = share * slope(values[k], extreme)
            store_row(dx, values, row, tile)

    return kernel
