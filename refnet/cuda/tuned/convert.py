"""Casting, copying and filling arrays on the device, without a trip to the host."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from refnet._util.dtypes import is_bfloat16, is_float_type
from refnet.cuda.language import Real, cuda
from refnet.cuda.runtime.arrays import DeviceArray, empty
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.tuned.device.elementwise import launch_each, thread_index


def cast(array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
    if array.dtype == dtype:
        return array
    flat = gather(array, first=0, shape=(array.size,), strides=(1,), dtype=dtype)
    return flat.reshape(array.shape)


def cast_all(dtype: DTypeLike, *arrays: DeviceArray) -> tuple[DeviceArray, ...]:
    return tuple(cast(array, dtype) for array in arrays)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    result = empty(shape, dtype)
    launch_each(zeros_kernel, result.size, result)
    return result


@cuda.jit
def zeros_kernel(result: Buffer) -> None:
    if thread_index() < len(result):
        result[thread_index()] = 0


def gather(
    source: DeviceArray,
    first: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DTypeLike,
) -> DeviceArray:
    """A C-ordered copy of a strided view of `source`. `first` and `strides` count elements."""
    result = empty(shape, dtype)
    via: Real = _intermediate_type(source.dtype, result.dtype).type
    launch_each(_gather(via), result.size, source, first, shape, strides, result)
    return result


@cache
def _intermediate_type(source: np.dtype, target: np.dtype) -> np.dtype:
    """The type to convert through, since Numba cannot convert every type to a 16-bit float.

    It must hold the source's values exactly, or they would be rounded twice.
    """
    if not is_float_type(target) or target.itemsize > 2:
        return target
    if source == np.float64:
        return source
    if source.kind in "iu" and is_bfloat16(target):
        return np.dtype(f"{source.kind}8")
    return np.dtype(np.float32)  # An integer that this rounds overflows float16 anyway.


@cache
def _gather(via: Real) -> Kernel:
    @cuda.jit
    def gather_kernel(
        source: Buffer, first: int, shape: tuple[int, ...], strides: tuple[int, ...], result: Buffer
    ) -> None:
        index = thread_index()
        if index < len(result):
            offset, rest = first, index
            for axis in range(len(shape) - 1, 0, -1):
                offset += rest % shape[axis] * strides[axis]
                rest //= shape[axis]
            result[index] = via(source[offset + rest * strides[0]])

    return gather_kernel
