"""The names that the tuned kernels are written with. They need NVIDIA's compiler."""

from typing import TYPE_CHECKING, Any

from refnet.cuda.runtime.choice import choose_kernels

__all__ = [
    "DeviceFunction",
    "Real",
    "Registers",
    "cuda",
    "device_function",
    "libdevice",
    "load_vector",
    "math",
    "store_vector",
    "unrolled",
    "vec_size_of",
]

DeviceFunction = Any  # a function that kernels can call
Real = Any  # a number of the compute type, or that type itself: np.float32 or np.float64
Registers = Any  # a cuda.local.array whose indices are all constants once loops are unrolled

if TYPE_CHECKING:
    cuda: Any
    libdevice: Any
    math: Any
    load_vector: Any
    vec_size_of: Any
    store_vector: Any
    unrolled: Any
else:
    choose_kernels("tuned")  # If they cannot run here, this says why before an import fails.

    import math

    from numba import cuda
    from numba.cuda import libdevice

    from refnet.cuda.language.unrolling import unrolled
    from refnet.cuda.language.vectors import load_vector, store_vector, vec_size_of

# Inlining makes the length of a local array a constant, which is what keeps it in registers.
device_function = cuda.jit(device=True, forceinline=True)
