"""Inverted dropout (Srivastava et al., 2014), which rescales in training and not at inference.

In the plain kernel each thread runs all ten rounds of Philox, and discards three of the four words
that they give. Here thread coarsening gives a thread four or eight neighbouring elements, so every
word is used. It moves those elements with vectorised loads and stores.

The random numbers are counter-based, so the mask is a pure function of the seed and the index.
"""

from functools import cache

from numpy import uint32, uint64

from refnet.cuda.language import Real, cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import (
    fragment_start,
    launch_elementwise,
    load_fragment,
    store_fragment,
)

__all__ = ["dropout_backward", "dropout_forward"]

Words = tuple[uint32, ...]

LOW_WORD = 0xFFFFFFFF


def dropout_forward(x: DeviceArray, p: float, seed: int) -> DeviceArray:
    """y = x / (1 - p) where the element is kept, else 0.

    Element i draws word i % 4 of block i // 4, and is kept if that is at least floor(p * 2³²).

    x, y: (size,).
    """
    threshold, scale = uint32(int(p * 2**32)), 1 / (1 - p)
    key = (uint32(seed & LOW_WORD), uint32(seed >> 32))
    y = empty_like(x)
    launch_elementwise(_forward, x, threshold, scale, key, y)
    return y


@cache
def _forward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def dropout_forward_kernel(
        x: Buffer, threshold: uint32, scale: Real, key: Words, y: Buffer
    ) -> None:
        my_x = cuda.local.array(per_thread, real)
        words = cuda.local.array(4, uint32)
        load_fragment(my_x, x)
        for first in range(0, per_thread, 4):
            block = (fragment_start(my_x) + first) >> 2
            counter = (uint32(block & LOW_WORD), uint32(block >> 32), uint32(0), uint32(0))
            words[0], words[1], words[2], words[3] = philox(counter, key)
            for k in range(4):
                kept = words[k] >= threshold
                my_x[first + k] = my_x[first + k] * scale if kept else real(0)
        store_fragment(y, my_x)

    return dropout_forward_kernel


def dropout_backward(dy: DeviceArray, p: float, seed: int) -> DeviceArray:
    """The same mask and scale. The mask is regenerated from the seed, so it need not be stored.

    dy, dx: (size,).
    """
    return dropout_forward(dy, p, seed)


@device_function
def philox(counter: Words, key: Words) -> Words:
    """Philox4x32-10 (Salmon et al., 2011): four random 32-bit words from a counter and a key.

    Numba widens every integer result to 64 bits, and uint32() cuts it back.
    """
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        product0, product1 = uint64(c0) * uint64(0xD2511F53), uint64(c2) * uint64(0xCD9E8D57)
        c0, c1 = uint32(uint32(product1 >> uint64(32)) ^ c1 ^ k0), uint32(product1)
        c2, c3 = uint32(uint32(product0 >> uint64(32)) ^ c3 ^ k1), uint32(product0)
        k0, k1 = uint32(k0 + uint32(0x9E3779B9)), uint32(k1 + uint32(0xBB67AE85))
    return c0, c1, c2, c3
