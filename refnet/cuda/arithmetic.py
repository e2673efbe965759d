"""The arithmetic with which composite layers join their children."""

from functools import cache

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, Real, cuda
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.runtime.rows import find_row, load_row, row_at, store_row
from refnet.cuda.runtime.shares import launch_shares, load_share, store_share

__all__ = ["add", "add_broadcast", "multiply", "scale"]


def add(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """a + b, for arrays of one shape."""
    c = empty_like(a)
    launch_shares(_add, a, b, c)
    return c


@cache
def _add(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(a: Buffer, b: Buffer, c: Buffer) -> None:
        my_a = cuda.local.array(per_thread, real)
        my_b = cuda.local.array(per_thread, real)
        load_share(my_a, a)
        load_share(my_b, b)
        for k in range(per_thread):
            my_a[k] += my_b[k]
        store_share(c, my_a)

    return kernel


def multiply(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """a * b, for arrays of one shape."""
    c = empty_like(a)
    launch_shares(_multiply, a, b, c)
    return c


@cache
def _multiply(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(a: Buffer, b: Buffer, c: Buffer) -> None:
        my_a = cuda.local.array(per_thread, real)
        my_b = cuda.local.array(per_thread, real)
        load_share(my_a, a)
        load_share(my_b, b)
        for k in range(per_thread):
            my_a[k] *= my_b[k]
        store_share(c, my_a)

    return kernel


def scale(x: DeviceArray, factor: float) -> DeviceArray:
    """x * factor."""
    y = empty_like(x)
    launch_shares(_scale, x, factor, y)
    return y


@cache
def _scale(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def kernel(x: Buffer, factor: Real, y: Buffer) -> None:
        my_x = cuda.local.array(per_thread, real)
        load_share(my_x, x)
        for k in range(per_thread):
            my_x[k] *= factor
        store_share(y, my_x)

    return kernel


def add_broadcast(x: DeviceArray, shared: DeviceArray) -> DeviceArray:
    """x + shared, the same for all n. The gradient of `shared` is the sum over n.

    x: (outer, n, inner). shared: (outer, 1, inner).
    """
    outer, n, inner = x.shape
    y = empty_like(x)
    plan = plan_streaming((outer * n, inner), x.dtype)
    plan.launch(_add_broadcast, x, shared, n, y, splits=plan.useful_splits)
    return y


@cache
def _add_broadcast(real: Real, per_thread: int, pack: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def kernel(layout: Layout, x: Buffer, shared: Buffer, n: int, y: Buffer) -> None:
        row = find_row(layout, pack)
        shared_row = row_at(row, row.number // n)
        my_x = cuda.local.array(per_thread, real)
        my_shared = cuda.local.array(per_thread, real)
        for tile in range(cuda.blockIdx.y, row.tiles, cuda.gridDim.y):
            load_row(my_x, x, row, tile, real(0))
            load_row(my_shared, shared, shared_row, tile, real(0))
            for k in range(per_thread):
                my_x[k] += my_shared[k]
            store_row(y, my_x, row, tile)

    return kernel
