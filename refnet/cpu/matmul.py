"""The matrix product."""

from refnet.cpu.primitives import Array

__all__ = ["matmul"]


def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Array:
    """c = a @ b + bias. Either operand can be read as its transpose, without a copy.

    After transposing, a: (m, k) and b: (k, n). bias: (n,). c: (m, n).
    For a batch of products, a, b and c all have one more axis in front.
    """
    c = (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)
    return c if bias is None else c + bias
