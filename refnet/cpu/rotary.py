"""Rotary position embedding, RoPE (Su et al., 2021)."""

from functools import singledispatch

import numpy as np

from refnet.cpu.primitives import Array

__all__ = ["rotary_backward", "rotary_forward"]


def rotary_forward(x: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
    """Rotate each pair of features (a, b) to (a * cos - b * sin, a * sin + b * cos).

    x, y: (batch, heads, time, features). positions: (batch, time), int64.
    frequencies: (features / 2,), in radians a position. They are float64, on the host, since with
    float32's digits an angle at position 100,000 would be off by up to 0.006.
    """
    cos, sin = cos_and_sin(x, positions, frequencies)
    return _rotate(x, cos, sin, interleaved)


def rotary_backward(dy: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
    """The transpose of a rotation is its inverse, so dx is dy rotated back by the same angles.

    dy, dx: (batch, heads, time, features).
    """
    cos, sin = cos_and_sin(dy, positions, frequencies)
    return _rotate(dy, cos, -sin, interleaved)


@singledispatch  # refnet.testing registers its own, which allows for angles in float32.
def cos_and_sin(x: Array, positions: Array, frequencies: Array) -> tuple[Array, Array]:
    """Each has x's type, and is (batch, 1, time, features / 2), so that the heads share it."""
    angles = positions[:, None, :, None] * frequencies
    return np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    pairs = x.shape[-1] // 2
    first, second = np.s_[0::2, 1::2] if interleaved else np.s_[:pairs, pairs:]
    a, b = x[..., first], x[..., second]
    y = np.empty_like(x)
    y[..., first] = a * cos - b * sin
    y[..., second] = a * sin + b * cos
    return y
