"""The arithmetic with which composite layers join their children."""

from refnet.cpu.primitives import Array

__all__ = ["add", "add_broadcast", "multiply", "scale"]


def add(a: Array, b: Array) -> Array:
    """a + b, for arrays of one shape."""
    return a + b


def multiply(a: Array, b: Array) -> Array:
    """a * b, for arrays of one shape."""
    return a * b


def scale(x: Array, factor: float) -> Array:
    """x * factor."""
    return x * factor


def add_broadcast(x: Array, shared: Array) -> Array:
    """x + shared, which is broadcast along n. The gradient of `shared` is the sum over n.

    x: (outer, n, inner). shared: (outer, 1, inner).
    """
    return x + shared
