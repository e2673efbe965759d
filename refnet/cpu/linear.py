"""The fully connected layer."""

from refnet.cpu.primitives import Array, row_sum

__all__ = ["linear_backward", "linear_forward"]


def linear_forward(x: Array, weight: Array, bias: Array | None) -> Array:
    """y = x @ weight.T + bias.

    x: (rows, in). weight: (out, in). bias: (out,). y: (rows, out).
    """
    y = x @ weight.T
    return y if bias is None else y + bias


def linear_backward(
    dy: Array, x: Array, weight: Array, has_bias: bool
) -> tuple[Array, Array, Array | None]:
    """Each factor's gradient is dy times the other factor. The bias's is dy summed over the rows.

    dy: (rows, out). dx, dweight and dbias are shaped as x, weight and bias.
    """
    dx = dy @ weight
    dweight = dy.T @ x
    dbias = row_sum(dy[None]).reshape(-1) if has_bias else None
    return dx, dweight, dbias
