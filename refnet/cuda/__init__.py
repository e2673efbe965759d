"""The maths as CUDA kernels: `tuned` has the same files and functions as `refnet.cpu`.

The modules are there to be read, and their signatures may change. Only `__all__` is stable.
"""

from refnet.cuda.interop.foreign import to_device
from refnet.cuda.interop.own_kernels import empty, kernel_tools
from refnet.cuda.runtime.arrays import DeviceArray, empty_cache
from refnet.cuda.runtime.choice import executor

__all__ = ["DeviceArray", "empty", "empty_cache", "executor", "kernel_tools", "to_device"]
