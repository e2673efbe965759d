"""The arrays that a kernel may be given, each seen as a NumPy array over the same memory."""

from typing import Any

import numpy as np

from refnet._util.dlpack import DLPACK_ERRORS, from_dlpack, is_on_a_gpu, is_torch_tensor
from refnet.compiler.availability import emulator_is_installed
from refnet.emulator.frontends.device.memory import as_numpy


def host_array(name: str, value: Any) -> np.ndarray | None:
    """The argument's memory, or None if it is no array. A tensor may require a gradient."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"argument {name!r} is a masked array, and a kernel would ignore its mask")
    if isinstance(value, np.ndarray):
        if not value.dtype.isnative:
            raise TypeError(f"argument {name!r} is big-endian, and a GPU is little-endian")
        return value
    if is_on_a_gpu(value):
        if emulator_is_installed.is_set() and hasattr(value, "__cuda_array_interface__"):
            return as_numpy(value)
        raise TypeError(f"argument {name!r} is on a GPU; the emulator needs it on the host")
    if hasattr(value, "__dlpack__"):
        try:
            return from_dlpack(value.detach() if is_torch_tensor(value) else value)
        except DLPACK_ERRORS as error:
            raise TypeError(f"argument {name!r} cannot be shared: {error}") from error
    return None
