"""Rotary position embedding, RoPE (Su et al., 2021)."""

from functools import singledispatch

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["rotary_backward", "rotary_forward"]


def rotary_forward(x: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
    """Rotate each pair of features (a, b) to (a * cos - b * sin, a * sin + b * cos).

    x, y: (batch, heads, time, features). positions: (batch, time), int64.
    frequencies: (2, features / 2), in turns a position. Each is the sum of a high and a low part,
    since with float32's digits alone an angle at position 100,000 would be off by up to 0.006.
    """
    cos, sin = cos_and_sin(frequencies, positions)
    return _rotate(x, cos, sin, interleaved)


def rotary_backward(dy: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
    """The transpose of a rotation is its inverse, so dx is dy rotated back by the same angles.

    dy, dx: (batch, heads, time, features).
    """
    cos, sin = cos_and_sin(frequencies, positions)
    return _rotate(dy, cos, -sin, interleaved)


@singledispatch  # refnet.testing registers its own, which allows for angles in float32.
def cos_and_sin(frequencies: Array, positions: Array) -> tuple[Array, Array]:
    """Each is (batch, 1, time, features / 2), so that the heads share it."""
    high, low = frequencies.astype(np.float64)
    angles = 2 * np.pi * positions[:, None, :, None] * (high + low)
    return np.cos(angles).astype(frequencies.dtype), np.sin(angles).astype(frequencies.dtype)


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    pairs = x.shape[-1] // 2
    first, second = np.s_[0::2, 1::2] if interleaved else np.s_[:pairs, pairs:]
    a, b = x[..., first], x[..., second]
    y = np.empty_like(x)
    y[..., first] = a * cos - b * sin
    y[..., second] = a * sin + b * cos
    return y
