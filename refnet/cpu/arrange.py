"""Copies that rearrange an array. Concatenating and splitting are each other's backward pass."""

from itertools import accumulate

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["concatenate", "split", "swap_axes"]


def concatenate(*parts: Array) -> Array:
    """The parts one after another along n.

    Each part: (outer, its own n, inner).
    """
    return np.concatenate(parts, axis=1)


def split(x: Array, sizes: tuple[int, ...]) -> tuple[Array, ...]:
    """x cut along n into parts of these sizes, which add up to n.

    x: (outer, n, inner). Each part: (outer, size, inner).
    """
    stops = accumulate(sizes)
    return tuple(x[:, stop - size : stop] for size, stop in zip(sizes, stops, strict=True))


def swap_axes(x: Array) -> Array:
    """y[o, j, i] = x[o, i, j]. It is its own backward pass.

    x: (outer, m, n, inner). y: (outer, n, m, inner).
    """
    return x.swapaxes(1, 2)
