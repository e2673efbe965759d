"""The calls about the device, and about errors."""

import ctypes
from ctypes import c_int, c_uint64
from functools import cache

from refnet.emulator.frontends.cuda_runtime.arguments import Int
from refnet.emulator.frontends.cuda_runtime.errors import Refusal, bindings
from refnet.emulator.frontends.cuda_runtime.state import process, thread
from refnet.emulator.frontends.device import memory, operations, properties


def cudaGetDeviceCount(count: c_int) -> None:
    count.value = 1


def cudaGetDevice(device: c_int) -> None:
    device.value = 0


def cudaChooseDevice(device: c_int) -> None:
    device.value = 0


def cudaSetDevice(device: Int) -> None:
    if device != 0:
        raise Refusal("InvalidDevice")


cudaInitDevice = cudaSetDevice


def cudaGetDeviceFlags(flags: c_int) -> None:
    flags.value = bindings().cudaDeviceMapHost


def cudaDeviceCanAccessPeer(can_access: c_int) -> None:
    can_access.value = 0


def cudaDeviceGetAttribute(value: c_int, attribute: Int, device: Int) -> None:
    cudaSetDevice(device)
    value.value = _attributes().get(attribute, 0)


@cache
def _attributes() -> dict[int, int]:
    """The runtime numbers its attributes as the driver does."""
    from cuda.bindings.driver import CUdevice_attribute

    return {
        getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", -1): value
        for name, value in properties.attributes().items()
    }


def refnetDeviceName() -> int:
    return _c_string(properties.name().encode())


def cudaDeviceGetLimit(value: c_uint64, limit: Int) -> None:
    value.value = process.limits.get(limit, 0)


def cudaDeviceSetLimit(limit: Int, value: int) -> None:
    process.limits[limit] = value


def cudaDeviceSynchronize() -> None:
    operations.synchronize()


def cudaDeviceReset() -> None:
    """It frees all that the program allocated, which leaves its variables and PyTorch's tensors."""
    operations.synchronize()
    for allocation in memory.living():
        if allocation.margin and not allocation.name:
            memory.free(allocation)


def cudaPeekAtLastError() -> int:
    thread().unchecked_launch = None
    return thread().last_error


def cudaGetLastError() -> int:
    error, thread().last_error = cudaPeekAtLastError(), 0
    return error


def cudaGetErrorName(error: Int) -> int:
    return _describe(error, "cudaGetErrorName")


def cudaGetErrorString(error: Int) -> int:
    return _describe(error, "cudaGetErrorString")


def _describe(error: int, function: str) -> int:
    """The real runtime can do this much with no GPU."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    describe = getattr(ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path), function)
    describe.restype = c_uint64
    return describe(error)


def _c_string(text: bytes) -> int:
    return ctypes.addressof(_buffer_of(text))


_buffer_of = cache(ctypes.create_string_buffer)  # The cache keeps each one alive.
