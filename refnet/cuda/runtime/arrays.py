"""Arrays in the device's memory."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refnet._util.dlpack import CPU, CUDA, as_host_array, is_on_a_gpu, to_dlpack
from refnet._util.dtypes import is_float_type
from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.drivers import Buffer, driver


@cache
def is_device_type(dtype: np.dtype) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or is_float_type(dtype))


class DeviceArray:
    """A C-ordered array on the device. `np.asarray(array)` and `float(array)` bring it back.

    It has no arithmetic and no indexing on any executor, so that code which works on the emulator
    also works on a GPU. refnet never changes one after returning it.
    """

    __slots__ = ("__weakref__", "_buffer", "_handle", "dtype", "ndim", "shape", "size")
    __array_ufunc__ = None  # without this, `numpy_array + device_array` would copy silently

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], loan: object = None) -> None:
        """`loan` is the driver's handle to the buffer, which is in use while the handle lives."""
        self._buffer, self._handle = buffer, loan
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.dtype: np.dtype = buffer.dtype

    def reshape(self, *shape: Any) -> "DeviceArray":
        """The same memory under another shape."""
        if len(shape) == 1 and isinstance(shape[0], (tuple, list, np.ndarray)):
            shape = tuple(shape[0])
        shape = _resolve_shape(self.size, *shape)
        return self if shape == self.shape else DeviceArray(self._buffer, shape, self._handle)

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
        return driver().export_interface(self._buffer, self._handle, self.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        """On the emulator and the simulator the memory is the host's, and this says so."""
        return (CUDA, driver().device_id) if executor() == "gpu" else (CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule for another library's `from_dlpack`, as the array API standard specifies."""
        device = self.__dlpack_device__()
        target = device if dl_device is None else tuple(dl_device)
        if target not in (device, (CPU, 0)):
            raise BufferError(f"the array is on DLPack device {device} and cannot go to {target}")
        if target != device and copy is False:
            raise BufferError("an array on a GPU cannot be read on the host without a copy")

        if target[0] == CUDA:
            from refnet.cuda.tuned.convert import device_copy

            array = device_copy(self) if copy else self
            return driver().export_dlpack(array, stream, max_version)

        if stream is not None:
            raise BufferError(f"the stream is {stream!r}; expected None, since the host has none")
        if target != device:
            host = np.asarray(self)
        else:
            host = driver().export_host(self._buffer, self._handle)[: self.size].reshape(self.shape)
        return to_dlpack(host, max_version=max_version, copy=copy)


@lru_cache(maxsize=4096, typed=True)
def _resolve_shape(size: int, *shape: int) -> tuple[int, ...]:
    # An array whose elements have no bytes gives us NumPy's rules and messages at no cost.
    return np.empty(size, []).reshape(shape).shape


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    # An empty array still gets one element, so that no kernel is ever passed a null pointer.
    buffer, handle = driver().allocate(math.prod(shape) or 1, np.dtype(dtype))
    return DeviceArray(buffer, shape, handle)


def empty_like(array: DeviceArray) -> DeviceArray:
    buffer, handle = driver().allocate(array.size or 1, array.dtype)
    return DeviceArray(buffer, array.shape, handle)


def to_device(array: ArrayLike) -> DeviceArray:
    """A copy of an array on the device, for data that is used more than once."""
    if type(array) is np.ndarray:
        host = array
    elif is_on_a_gpu(array):
        from refnet.cuda.runtime.foreign import copy_from_gpu

        return copy_from_gpu(array)
    else:
        try:
            host = as_host_array(array)
        except (TypeError, RuntimeError) as error:
            raise TypeError(f"to_device: the array cannot be read ({error})") from error

    dtype = host.dtype.newbyteorder("=")
    if not is_device_type(dtype):
        raise TypeError(f"to_device: the array has dtype {host.dtype}; expected real numbers")
    if host.size == 0:
        return empty(host.shape, dtype)
    return DeviceArray(driver().upload(np.ascontiguousarray(host, dtype).reshape(-1)), host.shape)


def empty_cache() -> None:
    """Give the memory that refnet keeps for reuse back to the GPU, for other libraries to have.

    Arrays that are in use are not affected. The emulator keeps nothing, so there it does nothing.
    """
    driver().empty_cache()
