"""Making what is already on the device fit for the kernels, without a trip to the host."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnet._dtypes import compute_type
from refnet.cuda.runtime.arrays import DeviceArray, empty, to_device
from refnet.cuda.runtime.dialect import Buffer, Real, cuda
from refnet.cuda.runtime.drivers import driver
from refnet.cuda.runtime.launch import Kernel
from refnet.cuda.runtime.shares import launch_each, thread_index


def cast(array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
    if array.dtype == dtype:
        return array
    return _gather(array, 0, (array.size,), (1,), dtype).reshape(array.shape)


def cast_all(dtype: DTypeLike, *arrays: DeviceArray) -> tuple[DeviceArray, ...]:
    return tuple(cast(array, dtype) for array in arrays)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    result = empty(shape, dtype)
    launch_each(_clear, result.size, result)
    return result


@cuda.jit
def _clear(result: Buffer) -> None:
    if thread_index() < len(result):
        result[thread_index()] = 0


def from_interface(owner: Any) -> DeviceArray:
    """Another library's GPU array: its own memory if that is C-ordered and aligned, else a copy."""
    interface = owner.__cuda_array_interface__
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    if dtype.kind not in "biuf" or not dtype.isnative:
        raise TypeError(f"has dtype {dtype}; expected real numbers")
    if interface.get("mask") is not None:
        raise TypeError("has a mask; expected a plain array")
    if 0 in shape:
        return empty(shape, dtype)

    dense = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    strides = dense
    if interface.get("strides") is not None:
        if any(stride % dtype.itemsize for stride in interface["strides"]):
            raise TypeError(f"has strides {interface['strides']}; expected whole elements")
        strides = tuple(int(stride) // dtype.itemsize for stride in interface["strides"])

    # View everything from the lowest address to the highest; strides may be negative.
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    span = 1 + sum(map(abs, reaches))
    address = interface["data"][0] - first * dtype.itemsize
    flat = interface | {"shape": (span,), "strides": None, "data": (address, False)}
    memory = DeviceArray(driver().borrow(flat, owner), (span,))
    if strides == dense and address % 16 == 0:
        return memory.reshape(shape)
    return _gather(memory, first, shape or (1,), strides or (1,), dtype).reshape(shape)


def _gather(
    source: DeviceArray,
    first: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DTypeLike,
) -> DeviceArray:
    result = empty(shape, dtype)
    # Numba converts to float16 only from other floats.
    via: Any = compute_type(dtype) if result.dtype.kind == "f" else result.dtype
    launch_each(_gather_kernel(via.type), result.size, source, first, shape, strides, result)
    return result


@cache
def _gather_kernel(via: Real) -> Kernel:
    @cuda.jit
    def kernel(
        source: Buffer, first: int, shape: tuple[int, ...], strides: tuple[int, ...], result: Buffer
    ) -> None:
        index = thread_index()
        if index < len(result):
            offset, rest = first, index
            for axis in range(len(shape) - 1, 0, -1):
                offset += rest % shape[axis] * strides[axis]
                rest //= shape[axis]
            result[index] = via(source[offset + rest * strides[0]])

    return kernel


def to_labels(target: DeviceArray, classes: int, ignore_label: int | None) -> DeviceArray | None:
    """int64 labels with -1 for "ignored", or None if any is not a class. Costs one flag read."""
    labels, faulty = empty(target.shape, np.int64), to_device(np.zeros(1, np.int32))
    via = compute_type(target.dtype).type if target.dtype.kind == "f" else np.int64
    ignoring = (ignore_label is not None, ignore_label or 0)
    launch_each(_labels_kernel(via), target.size, target, classes, *ignoring, labels, faulty)
    return None if float(faulty) else labels


@cache
def _labels_kernel(via: Real) -> Kernel:
    @cuda.jit
    def kernel(
        target: Buffer, classes: int, ignoring: bool, ignored: int, labels: Buffer, faulty: Buffer
    ) -> None:
        index = thread_index()
        if index < len(labels):
            value = via(target[index])
            in_range = via(0) <= value <= via(classes)  # NaN and inf must not reach int64()
            label = np.int64(value) if in_range else -1
            if ignoring and value == via(ignored):
                labels[index] = -1
            elif 0 <= label < classes and via(label) == value:
                labels[index] = label
            else:
                faulty[0] = 1

    return kernel
