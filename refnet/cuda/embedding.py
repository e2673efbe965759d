"""Looking up rows of a table."""

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["embedding_backward", "embedding_forward"]


def embedding_forward(weight: DeviceArray, indices: DeviceArray) -> DeviceArray:
    count, cols = len(indices), weight.shape[1]
    y = empty((count, cols), weight.dtype)
    blocks, threads = cover(cols, count)
    launch(embedding_forward_kernel)[blocks, threads](weight, indices, y)
    return y


@cuda.jit
def embedding_forward_kernel(weight: Array, indices: Array, y: Array) -> None:
    """One thread copies one element of y."""
    j, i = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = weight[indices[i], j]


def embedding_backward(
    dy: DeviceArray, weight: DeviceArray, indices: DeviceArray, padding_idx: int
) -> DeviceArray:
    entries, cols = weight.shape
    dweight = empty_like(weight)
    blocks, threads = cover(cols, entries)
    launch(embedding_backward_kernel)[blocks, threads](dy, indices, padding_idx, dweight)
    return dweight


@cuda.jit
def embedding_backward_kernel(dy: Array, indices: Array, padding_idx: int, dweight: Array) -> None:
    """One thread computes one element of dweight, by searching all the indices for its entry.

    With a thread for each element of dy instead, two threads could add to one element at once.
    """
    j, entry = cuda.grid(2)
    if entry < dweight.shape[0] and j < dweight.shape[1]:
        total = float64(0)
        for i in range(len(indices)):
            if indices[i] == entry and entry != padding_idx:
                total += dy[i, j]
        dweight[entry, j] = total
