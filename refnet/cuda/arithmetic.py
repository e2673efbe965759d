"""The arithmetic with which composite layers join their children. A thread takes one element."""

from numba import cuda

from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["add", "add_broadcast", "multiply", "scale"]


def add(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = empty_like(a)
    blocks, threads = cover(y.size)
    launch(add_kernel)[blocks, threads](a.reshape(-1), b.reshape(-1), y.reshape(-1))
    return y


@cuda.jit
def add_kernel(a: Array, b: Array, y: Array) -> None:
    i = cuda.grid(1)
    if i < len(y):
        y[i] = a[i] + b[i]


def multiply(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = empty_like(a)
    blocks, threads = cover(y.size)
    launch(multiply_kernel)[blocks, threads](a.reshape(-1), b.reshape(-1), y.reshape(-1))
    return y


@cuda.jit
def multiply_kernel(a: Array, b: Array, y: Array) -> None:
    i = cuda.grid(1)
    if i < len(y):
        y[i] = a[i] * b[i]


def scale(x: DeviceArray, factor: float) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(y.size)
    launch(scale_kernel)[blocks, threads](x.reshape(-1), factor, y.reshape(-1))
    return y


@cuda.jit
def scale_kernel(x: Array, factor: float, y: Array) -> None:
    i = cuda.grid(1)
    if i < len(y):
        y[i] = x[i] * factor


def add_broadcast(x: DeviceArray, shared: DeviceArray) -> DeviceArray:
    y = empty_like(x)
    blocks, threads = cover(y.size)
    launch(add_broadcast_kernel)[blocks, threads](x, shared, y)
    return y


@cuda.jit
def add_broadcast_kernel(x: Array, shared: Array, y: Array) -> None:
    index = cuda.grid(1)
    if index < y.size:
        i, k, j = unravel_3d(index, y.shape)
        y[i, k, j] = x[i, k, j] + shared[i, 0, j]
