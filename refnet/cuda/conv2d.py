"""Two-dimensional convolution, straight from its definition.

NumPy unfolds the image into a matrix of patches. A thread needs no such copy, since it can work out
which pixel lies under tap (i, j) of the window of output (out_row, out_col):

    row = out_row * stride - padding + i * dilation        and likewise for the column
"""

from numba import cuda
from numpy import float64

from refnet.cuda.convert import full
from refnet.cuda.grid import Array, Pair, cover, launch, unravel_4d
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["conv2d_backward", "conv2d_forward"]

Padding = tuple[Pair, Pair]  # (top, bottom), (left, right)
Geometry = tuple[Pair, Padding, Pair]  # the stride, the padding and the dilation


def conv2d_forward(
    x: DeviceArray,
    weight: DeviceArray,
    bias: DeviceArray | None,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
) -> DeviceArray:
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    out_size = [(n + sum(pad) - d * (taps - 1) - 1) // s + 1 for n, taps, s, pad, d in axes]
    bias = full((len(weight),), 0, x.dtype) if bias is None else bias
    y = empty((len(x), len(weight), *out_size), x.dtype)
    blocks, threads = cover(y.size)
    launch(conv2d_forward_kernel)[blocks, threads](
        x, weight, bias, (stride, padding, dilation), groups, y
    )
    return y


@cuda.jit
def conv2d_forward_kernel(
    x: Array, weight: Array, bias: Array, geometry: Geometry, groups: int, y: Array
) -> None:
    """One thread computes one element of y: the dot product of a filter with a patch."""
    filters, channels, kernel_height, kernel_width = weight.shape
    index = cuda.grid(1)
    if index < y.size:
        n, out, out_row, out_col = unravel_4d(index, y.shape)
        group = out // (filters // groups)
        total = float64(bias[out])
        for c in range(channels):
            image = x[n, group * channels + c]
            for i in range(kernel_height):
                for j in range(kernel_width):
                    total += weight[out, c, i, j] * _pixel(image, out_row, out_col, i, j, geometry)
        y[n, out, out_row, out_col] = total


@cuda.jit(device=True)
def _pixel(image: Array, out_row: int, out_col: int, i: int, j: int, geometry: Geometry) -> float:
    """What lies under tap (i, j) of an output's window. On the padding that is 0."""
    stride, ((top, _), (left, _)), dilation = geometry
    row = out_row * stride[0] - top + i * dilation[0]
    col = out_col * stride[1] - left + j * dilation[1]
    return image[row, col] if 0 <= row < image.shape[0] and 0 <= col < image.shape[1] else 0


def conv2d_backward(
    dy: DeviceArray,
    x: DeviceArray,
    weight: DeviceArray,
    has_bias: bool,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
) -> tuple[DeviceArray, DeviceArray, DeviceArray | None]:
    geometry = stride, padding, dilation
    dx, dweight = empty_like(x), empty_like(weight)
    blocks, threads = cover(dx.size)
    launch(conv2d_dx_kernel)[blocks, threads](dy, weight, geometry, groups, dx)
    blocks, threads = cover(dweight.size)
    launch(conv2d_dweight_kernel)[blocks, threads](dy, x, geometry, groups, dweight)
    if not has_bias:
        return dx, dweight, None
    dbias = empty((len(weight),), x.dtype)
    blocks, threads = cover(dbias.size)
    launch(conv2d_dbias_kernel)[blocks, threads](dy, dbias)
    return dx, dweight, dbias


@cuda.jit
def conv2d_dx_kernel(dy: Array, weight: Array, geometry: Geometry, groups: int, dx: Array) -> None:
    """One thread computes one element of dx, from the outputs whose windows hold its pixel.

    For each tap it solves the equation above for the output. Only a whole number will do.
    """
    stride, ((top, _), (left, _)), dilation = geometry
    filters, channels, kernel_height, kernel_width = weight.shape
    index = cuda.grid(1)
    if index < dx.size:
        n, channel, row, col = unravel_4d(index, dx.shape)
        (group, c), per_group = divmod(channel, channels), filters // groups
        total = float64(0)
        for i in range(kernel_height):
            out_row, row_remainder = divmod(row + top - i * dilation[0], stride[0])
            for j in range(kernel_width):
                out_col, col_remainder = divmod(col + left - j * dilation[1], stride[1])
                exists = 0 <= out_row < dy.shape[2] and 0 <= out_col < dy.shape[3]
                if exists and row_remainder == 0 and col_remainder == 0:
                    for out in range(group * per_group, (group + 1) * per_group):
                        total += weight[out, c, i, j] * dy[n, out, out_row, out_col]
        dx[n, channel, row, col] = total


@cuda.jit
def conv2d_dweight_kernel(
    dy: Array, x: Array, geometry: Geometry, groups: int, dweight: Array
) -> None:
    """One thread computes one element of dweight, from every output of its filter."""
    batch, filters, out_height, out_width = dy.shape
    index = cuda.grid(1)
    if index < dweight.size:
        out, c, i, j = unravel_4d(index, dweight.shape)
        group = out // (filters // groups)
        total = float64(0)
        for n in range(batch):
            image = x[n, group * dweight.shape[1] + c]
            for out_row in range(out_height):
                for out_col in range(out_width):
                    pixel = _pixel(image, out_row, out_col, i, j, geometry)
                    total += dy[n, out, out_row, out_col] * pixel
        dweight[out, c, i, j] = total


@cuda.jit
def conv2d_dbias_kernel(dy: Array, dbias: Array) -> None:
    """One thread sums dy over one channel."""
    out = cuda.grid(1)
    if out < len(dbias):
        total = float64(0)
        for value in dy[:, out].flat:
            total += value
        dbias[out] = total
