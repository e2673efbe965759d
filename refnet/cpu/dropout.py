"""Inverted dropout (Srivastava et al., 2014), which rescales in training and not at inference.

The random numbers are counter-based, so the mask is a pure function of the seed and the index.
"""

from typing import Any

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["dropout_backward", "dropout_forward"]

LOW_WORD = 0xFFFFFFFF
BLOCKS_AT_ONCE = 8192  # Philox makes about 100 passes over these, so they should fit in the cache.


def dropout_forward(x: Array, p: float, seed: int) -> Array:
    """y = x / (1 - p) where the element is kept, else 0.

    Element i draws word i % 4 of block i // 4, and is kept if that is at least floor(p * 2³²).

    x, y: (size,).
    """
    threshold, scale = int(p * 2**32), 1 / (1 - p)
    key = (seed & LOW_WORD, seed >> 32)
    kept = np.empty(((x.size + 3) // 4, 4), bool)
    for first in range(0, len(kept), BLOCKS_AT_ONCE):
        block = np.arange(first, min(first + BLOCKS_AT_ONCE, len(kept)), dtype=np.uint64)
        words = philox((block & LOW_WORD, block >> 32, 0, 0), key)
        kept[first : first + BLOCKS_AT_ONCE] = np.stack(words, axis=1) >= threshold
    return np.where(kept.reshape(-1)[: x.size], x * scale, 0)


def dropout_backward(dy: Array, p: float, seed: int) -> Array:
    """The same mask and scale. The mask is regenerated from the seed, so it need not be stored.

    dy, dx: (size,).
    """
    return dropout_forward(dy, p, seed)


def philox(counter: tuple[Any, ...], key: tuple[int, int]) -> tuple[Any, ...]:
    """Philox4x32-10 (Salmon et al., 2011): four random 32-bit words from a counter and a key.

    The words are held in Python integers or in uint64 arrays, so that products keep their top half.
    """
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        product0, product1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1 = (product1 >> 32) ^ c1 ^ k0, product1 & LOW_WORD
        c2, c3 = (product0 >> 32) ^ c3 ^ k1, product0 & LOW_WORD
        k0, k1 = (k0 + 0x9E3779B9) & LOW_WORD, (k1 + 0xBB67AE85) & LOW_WORD
    return c0, c1, c2, c3
