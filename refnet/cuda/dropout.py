"""Inverted dropout. Each thread computes its own random number, so the mask is NumPy's."""

from numba import cuda
from numpy import uint64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like

__all__ = ["dropout_backward", "dropout_forward"]

# All the words are uint64, since Numba would turn a mixture with signed numbers into another type.
LOW_WORD, ZERO = uint64(0xFFFFFFFF), uint64(0)


def dropout_forward(x: DeviceArray, p: float, seed: int) -> DeviceArray:
    threshold, scale = uint64(int(p * 2**32)), 1 / (1 - p)
    y = empty_like(x)
    blocks, threads = cover(x.size)
    launch(dropout_kernel)[blocks, threads](x, threshold, scale, uint64(seed), y)
    return y


@cuda.jit
def dropout_kernel(x: Array, threshold: uint64, scale: float, seed: uint64, y: Array) -> None:
    """One thread computes one element of y. It draws a block of four words, and uses one."""
    i = cuda.grid(1)
    if i < len(x):
        block, key = uint64(i // 4), (seed & LOW_WORD, seed >> 32)
        words = philox((block & LOW_WORD, block >> 32, ZERO, ZERO), key)
        kept = words[i % 4] >= threshold
        y[i] = x[i] * scale if kept else 0


def dropout_backward(dy: DeviceArray, p: float, seed: int) -> DeviceArray:
    return dropout_forward(dy, p, seed)


@cuda.jit(device=True)
def philox(counter: tuple[uint64, ...], key: tuple[uint64, uint64]) -> tuple[uint64, ...]:
    """Philox4x32-10 (Salmon et al., 2011): four random 32-bit words from a counter and a key."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        product0, product1 = c0 * uint64(0xD2511F53), c2 * uint64(0xCD9E8D57)
        c0, c1 = (product1 >> 32) ^ c1 ^ k0, product1 & LOW_WORD
        c2, c3 = (product0 >> 32) ^ c3 ^ k1, product0 & LOW_WORD
        k0, k1 = (k0 + uint64(0x9E3779B9)) & LOW_WORD, (k1 + uint64(0xBB67AE85)) & LOW_WORD
    return c0, c1, c2, c3
