"""Reductions over a row: within a thread, then across a warp, and then across the block.

The scheme is that of Luitjens, "Faster Parallel Reductions on Kepler" (2014). Every thread of the
block must make each `group_` and `row_` call, and every thread of a group gets the result. The
order of the operations is fixed, so the result has the same bits each time.
"""

from collections.abc import Callable

from numpy import uint32

from refnet.cuda.language import Real, Registers, cuda, device_function, math
from refnet.cuda.tuned.device.layout import ALL_LANES, WARP
from refnet.cuda.tuned.device.rows import Row

Combine = Callable[[Real, Real], Real]


@device_function
def add(a: Real, b: Real) -> Real:
    return a + b


@device_function
def maximum(a: Real, b: Real) -> Real:
    """Like np.maximum, this propagates NaN. The built-in max drops it."""
    return a if a > b or a != a else b


@device_function
def minimum(a: Real, b: Real) -> Real:
    return a if a < b or a != a else b


@device_function
def warp_reduce(value: Real, combine: Combine, stride: int, span: int) -> Real:
    """A butterfly reduction by warp shuffles, over lanes that lie `stride` apart within `span`.

    Each step combines a lane with the one whose number differs in one bit.
    """
    bits = span - stride  # Both are powers of two, so this sets the bits from stride to span / 2.
    for step in range(5):
        if bits & (1 << step):
            value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << step))
    return value


@device_function
def group_reduce(value: Real, combine: Combine, identity: Real, row: Row) -> Real:
    """Combine one value from each thread of the row's group."""
    stride = 1 << row.interleave_bits
    span = stride << row.group_bits
    value = warp_reduce(value, combine, stride, span)
    if span <= WARP:
        return value

    # The group spans several warps, so this becomes a block reduction. Each warp writes its partial
    # result to shared memory, and then every warp reduces all the partial results.
    # Size 0 asks for dynamic shared memory, which the launch sizes. A static array fails to link
    # when a kernel reaches this function by two routes, as numba-cuda 0.30 defines it for each.
    warp_results = cuda.shared.array(0, type(value))
    warp, lane = cuda.threadIdx.x >> 5, cuda.threadIdx.x & 31
    if lane < stride:
        warp_results[uint32(warp * stride + lane)] = value
    cuda.syncthreads()
    value = type(value)(identity)
    index = lane
    while index < (span >> 5) * stride:
        value = combine(value, warp_results[uint32(index)])
        index += WARP
    cuda.syncthreads()  # The next reduction overwrites `warp_results`.
    return warp_reduce(value, combine, stride, span)


@device_function
def group_sum(value: Real, row: Row) -> Real:
    return group_reduce(value, add, identity=0.0, row=row)


@device_function
def group_max(value: Real, row: Row) -> Real:
    return group_reduce(value, maximum, identity=-math.inf, row=row)


@device_function
def thread_sum(values: Registers) -> Real:
    result = values[0]
    for k in range(1, len(values)):
        result += values[k]
    return result


@device_function
def thread_dot(a: Registers, b: Registers) -> Real:
    result = a[0] * b[0]
    for k in range(1, len(a)):
        result += a[k] * b[k]
    return result


@device_function
def thread_max(values: Registers) -> Real:
    """The built-in max is one instruction, but drops NaN.

    That suits softmax, where a NaN still reaches the result through exp(x - x_max).
    """
    result = values[0]
    for k in range(1, len(values)):
        result = max(result, values[k])
    return result


@device_function
def row_sum(values: Registers, row: Row) -> Real:
    return group_sum(thread_sum(values), row)


@device_function
def row_max(values: Registers, row: Row) -> Real:
    return group_max(thread_max(values), row)
