"""The fully connected layer.

The plain kernels read a row of x and a row of the weight from global memory for each output, and in
the forward pass a warp's reads of the weight are not coalesced. Here all three products go to
`matmul.py`, which reuses what it loads through shared-memory and register tiling, or runs on tensor
cores. The bias is fused into the product's epilogue. dbias is a parallel reduction, where the plain
kernel sums each column with one thread.
"""

from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.tuned.matmul import matmul, matmul_as
from refnet.cuda.tuned.reduction import sum_rows

__all__ = ["linear_backward", "linear_forward"]


def linear_forward(x: DeviceArray, weight: DeviceArray, bias: DeviceArray | None) -> DeviceArray:
    """y = x @ weight.T + bias.

    x: (rows, in). weight: (out, in). bias: (out,). y: (rows, out).
    """
    return matmul_as(x.dtype, x, weight, bias, transpose_b=True)


def linear_backward(
    dy: DeviceArray, x: DeviceArray, weight: DeviceArray, has_bias: bool
) -> tuple[DeviceArray, DeviceArray, DeviceArray | None]:
    """Each factor's gradient is dy times the other factor. The bias's is dy summed over the rows.

    dy: (rows, out). dx, dweight and dbias are shaped as x, weight and bias.
    """
    dx = matmul(dy, weight)
    dweight = matmul(dy, x, transpose_a=True)
    dbias = sum_rows(dy.reshape(1, *dy.shape)).reshape(-1) if has_bias else None
    return dx, dweight, dbias
