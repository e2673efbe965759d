"""The matrix product."""

from numba import cuda
from numpy import float64

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, cover, launch, unravel_3d
from refnet.cuda.runtime.arrays import DeviceArray, empty

__all__ = ["matmul"]


def matmul(
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> DeviceArray:
    m, n = a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    bias = full((n,), 0, a.dtype) if bias is None else bias
    c = empty((*a.shape[:-2], m, n), a.dtype)
    blocks, threads = cover(c.size)
    launch(matmul_kernel)[blocks, threads](
        _as_batch(a), _as_batch(b), bias, transpose_a, transpose_b, _as_batch(c)
    )
    return c


@cuda.jit
def matmul_kernel(
    a: Array, b: Array, bias: Array, transpose_a: bool, transpose_b: bool, c: Array
) -> None:
    """One thread computes one element of c, from a row of a and a column of b."""
    index = cuda.grid(1)
    if index < c.size:
        batch, i, j = unravel_3d(index, c.shape)
        row = a[batch, :, i] if transpose_a else a[batch, i, :]
        column = b[batch, j, :] if transpose_b else b[batch, :, j]
        total = float64(0)
        for k in range(len(row)):
            total += row[k] * column[k]
        c[batch, i, j] = total + bias[j]


def _as_batch(x: DeviceArray) -> DeviceArray:
    return x if x.ndim == 3 else x.reshape(1, *x.shape)
