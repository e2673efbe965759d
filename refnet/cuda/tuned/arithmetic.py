"""The arithmetic with which composite layers join their children.

The plain kernels do one operation for each thread, so most of their instructions find an address.
In `add_broadcast` that takes two integer divisions for every element. Here thread coarsening gives
each thread a fragment, which it locates once and moves with vectorised loads and stores.
"""

import operator
from functools import cache

from refnet.cuda.language import Real, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import (
    apply_forward,
    launch_elementwise,
    load_fragment,
    store_fragment,
)
from refnet.cuda.tuned.device.fragments import add_to
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.tuned.device.reduce import Combine
from refnet.cuda.tuned.device.rows import find_row, load_row, row_at, store_row

__all__ = ["add", "add_broadcast", "multiply", "scale"]


def add(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """a + b, for arrays of one shape."""
    c = empty_like(a)
    launch_elementwise(_binary, a, b, c, op=operator.add)
    return c


def multiply(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """a * b, for arrays of one shape."""
    c = empty_like(a)
    launch_elementwise(_binary, a, b, c, op=operator.mul)
    return c


@cache
def _binary(real: Real, per_thread: int, op: Combine) -> Kernel:
    @cuda.jit
    def binary_op_kernel(a: Buffer, b: Buffer, c: Buffer) -> None:
        my_a = cuda.local.array(per_thread, real)
        my_b = cuda.local.array(per_thread, real)
        load_fragment(my_a, a)
        load_fragment(my_b, b)
        for k in range(per_thread):
            my_a[k] = op(my_a[k], my_b[k])
        store_fragment(c, my_a)

    return binary_op_kernel


def scale(x: DeviceArray, factor: float) -> DeviceArray:
    """x * factor."""
    return apply_forward(_scale, x, factor)


@device_function
def _scale(x: Real, factor: Real) -> Real:
    return x * factor


def add_broadcast(x: DeviceArray, shared: DeviceArray) -> DeviceArray:
    """x + shared, which is broadcast along n. The gradient of `shared` is the sum over n.

    x: (outer, n, inner). shared: (outer, 1, inner).
    """
    outer, n, inner = x.shape
    y = empty_like(x)
    plan = plan_streaming((outer * n, inner), x.dtype)
    plan.launch(_add_broadcast, x, shared, n, y, splits=plan.useful_splits)
    return y


@cache
def _add_broadcast(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def add_broadcast_kernel(layout: Layout, x: Buffer, shared: Buffer, n: int, y: Buffer) -> None:
        row = find_row(layout, vec_size)
        shared_row = row_at(row, row.number // n)
        my_x = cuda.local.array(per_thread, real)
        my_shared = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(my_x, x, row, tile, padding=0)
            load_row(my_shared, shared, shared_row, tile, padding=0)
            add_to(my_x, my_shared)
            store_row(y, my_x, row, tile)

    return add_broadcast_kernel
