"""The arrays that a kernel may be given, each seen as a NumPy array over the same memory."""

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np

from refnet._util.dlpack import DLPACK_ERRORS, from_dlpack, is_on_a_gpu
from refnet.compiler.availability import emulator_is_installed


def host_array(name: str, value: Any) -> np.ndarray | None:
    """None if the argument is no array. The result is valid for as long as `value` lives."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"argument {name!r} is a masked array, and a kernel would ignore its mask")
    if isinstance(value, np.ndarray):
        if not value.dtype.isnative:
            raise TypeError(f"argument {name!r} is big-endian, and a GPU is little-endian")
        return value
    if emulator_is_installed.is_set() and hasattr(value, "__cuda_array_interface__"):
        from refnet.emulator.frontends.numba_device.memory import as_numpy

        return as_numpy(value)
    if is_on_a_gpu(value):
        raise TypeError(f"argument {name!r} is on a GPU; the emulator needs it on the host")
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _from_torch(name, value)
    if hasattr(value, "__dlpack__"):
        try:
            return from_dlpack(value)
        except DLPACK_ERRORS as error:
            raise TypeError(f"argument {name!r} cannot be shared: {error}") from error
    return None


def _from_torch(name: str, tensor: Any) -> np.ndarray:
    """`Tensor.numpy` would refuse bfloat16 and gradients, and hide a view's alignment."""
    if tensor.device.type != "cpu" or str(tensor.layout) != "torch.strided":
        raise TypeError(f"argument {name!r} is not a dense tensor on the CPU")
    type_name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, type_name, type_name))
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    offset, *strides = (n * dtype.itemsize for n in (tensor.storage_offset(), *tensor.stride()))
    return np.ndarray(tensor.shape, dtype, np.frombuffer(memory, np.uint8), offset, strides)
