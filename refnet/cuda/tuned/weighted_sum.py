"""A weighted sum of vectors, with different weights for each row. Variable selection uses it.

In the plain backward kernel one thread goes through a whole vector, so a warp's loads and stores
are not coalesced. Here a group of threads shares the vector, and sums its dot product by warp
shuffles. Both passes use vectorised loads, and broadcast a weight by a shuffle, where the plain
kernels read it for every element.
"""

from functools import cache

from refnet.cuda.language import Real, cuda
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.fragments import fill
from refnet.cuda.tuned.device.layout import STREAMING_THREADS, Layout, plan_streaming
from refnet.cuda.tuned.device.reduce import group_sum, thread_dot
from refnet.cuda.tuned.device.rows import (
    find_row,
    load_row,
    read_scalar,
    row_at,
    store_row,
    write_scalar,
)

__all__ = ["weighted_sum_backward", "weighted_sum_forward"]


def weighted_sum_forward(x: DeviceArray, weights: DeviceArray) -> DeviceArray:
    """y = sum(weights * x) over n.

    x: (rows, n, cols). weights: (rows, 1, n). y: (rows, 1, cols).
    """
    rows, n, cols = x.shape
    y = empty((rows, 1, cols), x.dtype)
    plan_streaming((rows, cols), x.dtype).launch(_forward, x, weights, n, y)
    return y


@cache
def _forward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def weighted_sum_forward_kernel(
        layout: Layout, x: Buffer, weights: Buffer, n: int, y: Buffer
    ) -> None:
        row = find_row(layout, vec_size)
        my_x = cuda.local.array(per_thread, real)
        my_y = cuda.local.array(per_thread, real)
        for tile in range(row.tiles):
            fill(my_y, 0)
            for term in range(n):
                vector = row_at(row, row.number * n + term)
                weight = read_scalar(weights, vector, zero=real(0))
                load_row(my_x, x, vector, tile, padding=0)
                for k in range(per_thread):
                    my_y[k] += weight * my_x[k]
            store_row(y, my_y, row, tile)

    return weighted_sum_forward_kernel


def weighted_sum_backward(
    dy: DeviceArray, x: DeviceArray, weights: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """dx = weights * dy, and dweights = sum(dy * x) over the columns.

    dy: (rows, 1, cols). dx and dweights are shaped as x and weights.
    """
    rows, n, cols = x.shape
    dx, dweights = empty_like(x), empty_like(weights)
    plan_streaming((rows * n, cols), x.dtype).launch(_backward, dy, x, weights, n, dx, dweights)
    return dx, dweights


@cache
def _backward(real: Real, per_thread: int, vec_size: int) -> Kernel:
    @cuda.jit(launch_bounds=STREAMING_THREADS)
    def weighted_sum_backward_kernel(
        layout: Layout, dy: Buffer, x: Buffer, weights: Buffer, n: int, dx: Buffer, dweights: Buffer
    ) -> None:
        vector = find_row(layout, vec_size)
        row = row_at(vector, vector.number // n)
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        weight = read_scalar(weights, vector, zero=real(0))

        my_dot = real(0)
        for tile in range(vector.tiles):
            load_row(my_dy, dy, row, tile, padding=0)
            load_row(my_x, x, vector, tile, padding=0)
            my_dot += thread_dot(my_dy, my_x)
            for k in range(per_thread):
                my_dy[k] *= weight
            store_row(dx, my_dy, vector, tile)
        write_scalar(dweights, vector, group_sum(my_dot, vector))

    return weighted_sum_backward_kernel
