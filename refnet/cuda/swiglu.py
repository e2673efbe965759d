"""The gated linear unit whose gate is a SiLU."""

from numba import cuda

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.silu import silu, silu_derivative

__all__ = ["swiglu_backward", "swiglu_forward"]


def swiglu_forward(gate: DeviceArray, up: DeviceArray) -> DeviceArray:
    y = empty_like(gate)
    blocks, threads = cover(y.size)
    launch(swiglu_forward_kernel)[blocks, threads](gate, up, y)
    return y


@cuda.jit
def swiglu_forward_kernel(gate: Array, up: Array, y: Array) -> None:
    """One thread computes one element of y."""
    i = cuda.grid(1)
    if i < len(y):
        y[i] = silu(gate[i]) * up[i]


def swiglu_backward(
    dy: DeviceArray, gate: DeviceArray, up: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    dgate, dup = empty_like(gate), empty_like(up)
    blocks, threads = cover(dy.size)
    launch(swiglu_backward_kernel)[blocks, threads](dy, gate, up, dgate, dup)
    return dgate, dup


@cuda.jit
def swiglu_backward_kernel(dy: Array, gate: Array, up: Array, dgate: Array, dup: Array) -> None:
    """One thread computes one element of each gradient."""
    i = cuda.grid(1)
    if i < len(dy):
        dgate[i] = dy[i] * silu_derivative(gate[i]) * up[i]
        dup[i] = dy[i] * silu(gate[i])
