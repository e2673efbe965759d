"""Runs compiled CUDA kernels on the CPU. It knows nothing about layers.

emulate(my_kernel)[blocks, threads](x, y)
"""

from refnet.emulator.errors import KernelError
from refnet.emulator.launch import emulate

__all__ = ["KernelError", "emulate"]
