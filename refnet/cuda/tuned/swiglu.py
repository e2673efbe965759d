"""The gated linear unit whose gate is a SiLU, also called swish (Shazeer, 2020).

The plain kernels are fused already, but load one element at a time, and each 16-bit input and
output costs them a launch and a float32 copy. These kernels use vectorised loads and stores, and
convert in registers, so each array crosses the memory bus once, at its own width.
"""

from functools import cache

from refnet.cuda.language import Real, cuda
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import launch_elementwise, load_fragment, store_fragment
from refnet.cuda.tuned.silu import silu, silu_grad

__all__ = ["swiglu_backward", "swiglu_forward"]


def swiglu_forward(gate: DeviceArray, up: DeviceArray) -> DeviceArray:
    """y = silu(gate) * up. The two steps are fused, so silu(gate) is never stored or rounded.

    gate, up, y: (size,).
    """
    y = empty_like(gate)
    launch_elementwise(_forward, gate, up, y)
    return y


@cache
def _forward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def swiglu_forward_kernel(gate: Buffer, up: Buffer, y: Buffer) -> None:
        my_gate = cuda.local.array(per_thread, real)
        my_up = cuda.local.array(per_thread, real)
        load_fragment(my_gate, gate)
        load_fragment(my_up, up)
        for k in range(per_thread):
            my_up[k] *= silu(my_gate[k])
        store_fragment(y, my_up)

    return swiglu_forward_kernel


def swiglu_backward(
    dy: DeviceArray, gate: DeviceArray, up: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """dgate = dy * up * silu'(gate) and dup = dy * silu(gate), which is computed again.

    dy, gate, up, dgate, dup: (size,).
    """
    dgate, dup = empty_like(gate), empty_like(up)
    launch_elementwise(_backward, dy, gate, up, dgate, dup)
    return dgate, dup


@cache
def _backward(real: Real, per_thread: int) -> Kernel:
    @cuda.jit
    def swiglu_backward_kernel(
        dy: Buffer, gate: Buffer, up: Buffer, dgate: Buffer, dup: Buffer
    ) -> None:
        my_dy = cuda.local.array(per_thread, real)
        my_gate = cuda.local.array(per_thread, real)
        my_up = cuda.local.array(per_thread, real)
        load_fragment(my_dy, dy)
        load_fragment(my_gate, gate)
        load_fragment(my_up, up)
        my_dgate = cuda.local.array(per_thread, real)
        my_dup = cuda.local.array(per_thread, real)
        for k in range(per_thread):
            my_dgate[k] = silu_grad(my_dy[k], my_gate[k]) * my_up[k]
            my_dup[k] = my_dy[k] * silu(my_gate[k])
        store_fragment(dgate, my_dgate)
        store_fragment(dup, my_dup)

    return swiglu_backward_kernel
