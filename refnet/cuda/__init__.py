"""The maths as CUDA kernels: the same files and functions as `refnet.cpu`.

The modules are there to be read, and their signatures may change. Only `__all__` is stable.
"""

from refnet.cuda.runtime.arrays import DeviceArray, to_device
from refnet.cuda.runtime.choice import executor

__all__ = ["DeviceArray", "executor", "to_device"]
