"""Combining one value from each member of a row's team.

Every thread of the block must make each call, and every member of the team gets the result. The
order of the operations is fixed, so the result has the same bits each time.
"""

from collections.abc import Callable

from numpy import uint32

from refnet.cuda.runtime.dialect import Real, Registers, cuda, device_function, math
from refnet.cuda.runtime.layout import ALL_LANES, WARP
from refnet.cuda.runtime.rows import Row

Combine = Callable[[Real, Real], Real]


@device_function
def add(a: Real, b: Real) -> Real:
    return a + b


@device_function
def maximum(a: Real, b: Real) -> Real:
    """As np.maximum, which passes NaN on. The built-in max drops it."""
    return a if a > b or a != a else b


@device_function
def minimum(a: Real, b: Real) -> Real:
    return a if a < b or a != a else b


@device_function
def _butterfly(value: Real, combine: Combine, nearest: int, span: int) -> Real:
    """Lanes swap and combine at distances 1, 2, 4, ... until each has seen its whole team."""
    distances = span - nearest  # both are powers of two, so this has a bit for each distance
    for step in range(5):
        if distances & (1 << step):
            value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << step))
    return value


@device_function
def team_reduce(value: Real, combine: Combine, identity: Real, row: Row) -> Real:
    across = 1 << row.across_bits
    span = across << row.team_bits
    value = _butterfly(value, combine, across, span)
    if span <= WARP:
        return value

    # The team has several warps. Each posts its result, then each combines all the results.
    # Size 0 means that the launch sets it. A fixed size fails to link in a function that a kernel
    # reaches by two routes: numba-cuda 0.30 defines the array once for each.
    posted = cuda.shared.array(0, type(value))
    warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & 31
    if lane < across:
        posted[uint32(warp * across + lane)] = value
    cuda.syncthreads()
    value = type(value)(identity)
    slot = lane
    while slot < (span >> 5) * across:
        value = combine(value, posted[uint32(slot)])
        slot += WARP
    cuda.syncthreads()  # the next reduction reuses `posted`
    return _butterfly(value, combine, across, span)


@device_function
def team_sum(value: Real, row: Row) -> Real:
    return team_reduce(value, add, 0.0, row)


@device_function
def team_max(value: Real, row: Row) -> Real:
    return team_reduce(value, maximum, -math.inf, row)


@device_function
def own_sum(values: Registers) -> Real:
    total = values[0]
    for k in range(1, len(values)):
        total += values[k]
    return total


@device_function
def own_dot(a: Registers, b: Registers) -> Real:
    dot = a[0] * b[0]
    for k in range(1, len(a)):
        dot += a[k] * b[k]
    return dot


@device_function
def own_max(values: Registers) -> Real:
    """The built-in max is one instruction but drops NaN: for callers that meet the NaN again."""
    peak = values[0]
    for k in range(1, len(values)):
        peak = max(peak, values[k])
    return peak


@device_function
def row_sum(values: Registers, row: Row) -> Real:
    return team_sum(own_sum(values), row)


@device_function
def row_max(values: Registers, row: Row) -> Real:
    return team_max(own_max(values), row)
