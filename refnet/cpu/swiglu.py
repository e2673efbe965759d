"""The gated linear unit whose gate is a SiLU, also called swish (Shazeer, 2020)."""

from refnet.cpu.primitives import Array
from refnet.cpu.silu import silu_backward, silu_forward

__all__ = ["swiglu_backward", "swiglu_forward"]


def swiglu_forward(gate: Array, up: Array) -> Array:
    """y = silu(gate) * up. The two steps are fused, so silu(gate) is never stored or rounded.

    gate, up, y: (size,).
    """
    return silu_forward(gate) * up


def swiglu_backward(dy: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    """dgate = dy * up * silu'(gate) and dup = dy * silu(gate), which is computed again.

    dy, gate, up, dgate, dup: (size,).
    """
    dgate = silu_backward(dy, gate) * up
    dup = dy * silu_forward(gate)
    return dgate, dup
