"""The maths as plain CUDA kernels, in the same files and functions as `refnet.cpu`.

The formulas and the shapes are in the NumPy file, so read the two side by side. Each function here
allocates its outputs and launches kernels, which give a thread to each output or to each row.
`tuned` has the same files again, as fast as we can make them.

grid.py, convert.py                 launching a plain kernel; filling and converting arrays
moments.py, masks.py, windows.py    the device functions that several plain kernels share
twins.py                            `implements`, for a NumPy function of your own

The modules are there to be read, and their signatures may change. Only `__all__` is stable.
"""

from refnet.cuda.interop.foreign import to_device
from refnet.cuda.interop.own_kernels import empty, kernel_tools
from refnet.cuda.runtime.arrays import DeviceArray, empty_cache
from refnet.cuda.runtime.choice import executor
from refnet.cuda.twins import implements

__all__ = [
    "DeviceArray",
    "empty",
    "empty_cache",
    "executor",
    "implements",
    "kernel_tools",
    "to_device",
]
