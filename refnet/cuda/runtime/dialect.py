"""The names that kernels are written with.

On a GPU and on the emulator `cuda` is `numba.cuda` and `math` is Python's. The simulator gets
stand-ins that fill its gaps, so one kernel source serves all three.
"""

from typing import TYPE_CHECKING, Any

from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.drivers import Buffer

__all__ = [
    "Buffer",
    "Real",
    "Registers",
    "cuda",
    "device_function",
    "load_pack",
    "math",
    "pack_size",
    "store_pack",
]

Real = Any  # a number of the compute type, or that type itself: np.float32 or np.float64
Registers = Any  # a cuda.local.array that only constants index, once its loops are unrolled

if TYPE_CHECKING:
    cuda: Any
    math: Any
    load_pack: Any
    pack_size: Any
    store_pack: Any
elif executor() == "simulator":
    from refnet.cuda.runtime.simulator import cuda, load_pack, math, pack_size, store_pack
else:
    import math

    from numba import cuda

    from refnet.cuda.runtime.packs import load_pack, pack_size, store_pack
    from refnet.emulator.toolchain import prepare_numba

    prepare_numba()

# Inlining makes the length of a local array a constant, which is what keeps it in registers.
device_function = cuda.jit(device=True, forceinline=True)
