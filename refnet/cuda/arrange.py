"""Copies that rearrange an array. A thread copies one element."""

from numba import cuda

from refnet.cuda.grid import Array, cover, launch, unravel_3d, unravel_4d
from refnet.cuda.runtime.arrays import DeviceArray, empty

__all__ = ["concatenate", "split", "swap_axes"]


def concatenate(*parts: DeviceArray) -> DeviceArray:
    outer, _, inner = parts[0].shape
    y = empty((outer, sum(part.shape[1] for part in parts), inner), parts[0].dtype)
    start = 0
    for part in parts:
        blocks, threads = cover(part.size)
        launch(concatenate_kernel)[blocks, threads](part, start, y)
        start += part.shape[1]
    return y


@cuda.jit
def concatenate_kernel(part: Array, start: int, y: Array) -> None:
    index = cuda.grid(1)
    if index < part.size:
        i, k, j = unravel_3d(index, part.shape)
        y[i, start + k, j] = part[i, k, j]


def split(x: DeviceArray, sizes: tuple[int, ...]) -> tuple[DeviceArray, ...]:
    outer, _, inner = x.shape
    parts = tuple(empty((outer, size, inner), x.dtype) for size in sizes)
    start = 0
    for part in parts:
        blocks, threads = cover(part.size)
        launch(split_kernel)[blocks, threads](x, start, part)
        start += part.shape[1]
    return parts


@cuda.jit
def split_kernel(x: Array, start: int, part: Array) -> None:
    index = cuda.grid(1)
    if index < part.size:
        i, k, j = unravel_3d(index, part.shape)
        part[i, k, j] = x[i, start + k, j]


def swap_axes(x: DeviceArray) -> DeviceArray:
    outer, m, n, inner = x.shape
    y = empty((outer, n, m, inner), x.dtype)
    blocks, threads = cover(y.size)
    launch(swap_axes_kernel)[blocks, threads](x, y)
    return y


@cuda.jit
def swap_axes_kernel(x: Array, y: Array) -> None:
    index = cuda.grid(1)
    if index < y.size:
        o, j, i, k = unravel_4d(index, y.shape)
        y[o, j, i, k] = x[o, i, j, k]
