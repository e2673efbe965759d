"""Arrays in the device's memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.drivers import Buffer, driver


class DeviceArray:
    """A C-ordered array on the device. `np.asarray(array)` and `float(array)` bring it back.

    It has no arithmetic and no indexing on any executor, so that code which works on the emulator
    also works on a GPU. refnet never changes one after returning it.
    """

    __array_ufunc__ = None  # without this, `numpy_array + device_array` would copy in secret

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], loan: object = None) -> None:
        self._buffer, self._loan = buffer, loan
        self.shape = shape
        self.dtype: np.dtype = buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: Any) -> "DeviceArray":
        """The same memory under another shape."""
        # An array of elements with no bytes lends us NumPy's rules and messages for nothing.
        return DeviceArray(self._buffer, np.empty(self.shape, []).reshape(*shape).shape, self._loan)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a device array cannot be read on the host without a copy")
        host = driver().download(self._buffer)[: self.size].reshape(self.shape)
        return np.asarray(host, dtype)

    def __float__(self) -> float:
        if self.size != 1:
            raise TypeError(f"float() needs one element, and this array has shape {self.shape}")
        return float(np.asarray(self).item())

    def __bool__(self) -> bool:
        raise TypeError("a device array has no truth value; use np.asarray(array) or float(array)")

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (np.asarray(self),)

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(self), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({values}, dtype={self.dtype}, executor={executor()!r})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if executor() != "gpu":
            raise AttributeError(f"an array on the {executor()} has no address on a GPU")
        # Stream 1 is CUDA's default stream, on which every kernel here runs.
        return self._buffer.__cuda_array_interface__ | {"shape": self.shape, "stream": 1}


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    # An empty array still gets one element, so that no kernel is ever passed a null pointer.
    buffer, loan = driver().allocate(max(math.prod(shape), 1), np.dtype(dtype))
    return DeviceArray(buffer, shape, loan)


def empty_like(array: DeviceArray) -> DeviceArray:
    return empty(array.shape, array.dtype)


def to_device(array: ArrayLike) -> DeviceArray:
    """A copy of a host array on the device, for data that is used more than once."""
    host = np.asarray(array)
    if host.dtype.kind not in "biuf":
        raise TypeError(f"to_device: the array has dtype {host.dtype}; expected real numbers")
    if host.size == 0:
        return empty(host.shape, host.dtype.newbyteorder("="))
    flat = np.ascontiguousarray(host, host.dtype.newbyteorder("=")).reshape(-1)
    return DeviceArray(driver().upload(flat), host.shape)
