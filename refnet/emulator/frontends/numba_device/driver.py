"""The part of the CUDA driver API that Numba uses, for one device.

All work is finished when its call returns. So a stream is only a number, and waiting takes no time.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from refnet.compiler.architectures import DEFAULT_SHARED_BYTES, architecture
from refnet.emulator.frontends.numba_device import memory
from refnet.emulator.runtime.lanes import WARP
from refnet.emulator.runtime.launch import MAX_BLOCK, MAX_GRID, MAX_THREADS

MULTIPROCESSORS = 16  # programs size their grids by it, and a small grid is quick to emulate
THREADS_PER_MULTIPROCESSOR, BLOCKS_PER_MULTIPROCESSOR = 1024, 16  # the least of any architecture
CONTEXT = 1  # the handle of the device's only context

ATTRIBUTES = {
    "MAX_THREADS_PER_BLOCK": MAX_THREADS,
    **{f"MAX_BLOCK_DIM_{axis}": size for axis, size in zip("XYZ", MAX_BLOCK, strict=True)},
    **{f"MAX_GRID_DIM_{axis}": size for axis, size in zip("XYZ", MAX_GRID, strict=True)},
    "WARP_SIZE": WARP,
    "MAX_SHARED_MEMORY_PER_BLOCK": DEFAULT_SHARED_BYTES,
    "TOTAL_CONSTANT_MEMORY": 2**16,
    "MAX_REGISTERS_PER_BLOCK": 2**16,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 2**16,
    "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
    "MAX_THREADS_PER_MULTIPROCESSOR": THREADS_PER_MULTIPROCESSOR,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": BLOCKS_PER_MULTIPROCESSOR,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 1,
    "CAN_MAP_HOST_MEMORY": 1,
    "UNIFIED_ADDRESSING": 1,
    "MANAGED_MEMORY": 1,
    "CONCURRENT_MANAGED_ACCESS": 1,
    "COOPERATIVE_LAUNCH": 1,
}

NOTHING_TO_DO = {
    "cuInit",
    "cuCtxSynchronize",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuStreamDestroy",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuProfilerStart",
    "cuProfilerStop",
}


class Device:
    """What Numba reads from cuda.core's Device, whose place this takes."""

    def __init__(self, number: int) -> None:
        from cuda.bindings.driver import CUcontext

        self.device_id, self.uuid = number, uuid.UUID(int=0)
        self.compute_capability = architecture().cc
        self.name = f"refnet's emulator of {architecture()}, on the CPU"
        self.context = SimpleNamespace(handle=CUcontext(CONTEXT))

    def set_current(self) -> None:
        """Numba goes on to push the context, which is enough."""


class _Contexts(threading.local):
    depth = 0  # of this thread's stack


class Driver:
    """Each call takes what cuda.bindings takes, and gives its results without the status."""

    def __init__(self) -> None:
        self._contexts = _Contexts()
        self._handles = itertools.count(0x100)  # the first few are those of the default streams
        self._event_times: dict[int, float] = {}

    def function_named(self, name: str) -> Callable[..., Any]:
        from numba.cuda.cudadrv.driver import driver

        driver._detect_fork()  # which raises in a forked child, as it would on a GPU
        if name in NOTHING_TO_DO:
            return self._nothing
        if name.endswith("Async"):  # the same call, with a stream at the end
            return lambda *args: self.function_named(name.removesuffix("Async"))(*args[:-1])
        if not name.startswith("cu"):
            raise AttributeError(name)
        if not hasattr(self, name):
            _fail("NOT_SUPPORTED", f"refnet's emulator does not have {name}")
        return getattr(self, name)

    def _nothing(self, *args: Any) -> None:
        pass

    # The device and its context

    def cuDriverGetVersion(self) -> int:
        from numba import cuda

        major, minor = cuda.runtime.get_version()
        return 1000 * major + 10 * minor

    def cuDeviceGetCount(self) -> int:
        return 1

    def cuDeviceGetAttribute(self, attribute: Any, device: int) -> int:
        """An attribute that only hardware has, such as a clock rate, is 0."""
        (major, minor), shared_bytes = architecture()
        attributes = ATTRIBUTES | {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared_bytes,
        }
        return attributes.get(attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, function: Any, threads: int, shared_bytes: int
    ) -> int:
        return min(THREADS_PER_MULTIPROCESSOR // threads, BLOCKS_PER_MULTIPROCESSOR)

    def cuCtxGetCurrent(self) -> Any:
        from cuda.bindings.driver import CUcontext

        return CUcontext(CONTEXT if self._contexts.depth else 0)

    def cuCtxGetDevice(self) -> int:
        return 0

    def cuCtxPushCurrent(self, context: Any) -> None:
        self._contexts.depth += 1

    def cuCtxPopCurrent(self) -> int:
        self._contexts.depth -= 1
        return CONTEXT

    # Memory

    def cuMemGetInfo(self) -> tuple[int, int]:
        return memory.free_bytes(), memory.CAPACITY

    def cuMemAlloc(self, size: int) -> Any:
        return _device_pointer(memory.allocate(_affordable(size)))

    def cuMemAllocManaged(self, size: int, flags: int) -> Any:
        return _device_pointer(memory.allocate_on_host(_affordable(size)))

    def cuMemHostAlloc(self, size: int, flags: int) -> int:
        return memory.allocate_on_host(size)

    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        memory.register(address, size)

    def cuMemHostGetDevicePointer(self, address: int, flags: int) -> Any:
        return _device_pointer(address)

    def cuMemFree(self, address: Any) -> None:
        memory.free(int(address))

    cuMemFreeHost = cuMemHostUnregister = cuMemFree

    def cuMemGetAddressRange(self, address: int) -> tuple[int, int]:
        allocation, offset = memory.find(address)
        return address - offset, len(allocation)

    def cuMemcpyHtoD(self, target: int, source: int, size: int) -> None:
        if size:
            memory.copy(memory.device_bytes(target, size), memory.host_bytes(source, size))

    def cuMemcpyDtoH(self, target: int, source: int, size: int) -> None:
        if size:
            memory.copy(memory.host_bytes(target, size), memory.device_bytes(source, size))

    def cuMemcpyDtoD(self, target: int, source: int, size: int) -> None:
        if size:
            memory.copy(memory.device_bytes(target, size), memory.device_bytes(source, size))

    def cuMemsetD8(self, target: Any, byte: int, size: int) -> None:
        if size:
            memory.copy(memory.device_bytes(int(target), size), byte)

    # Streams and events

    def cuStreamCreate(self, flags: int) -> Any:
        from cuda.bindings.driver import CUstream

        return CUstream(next(self._handles))

    def cuEventCreate(self, flags: int) -> int:
        return next(self._handles)

    def cuEventRecord(self, event: int, stream: Any) -> None:
        self._event_times[event] = time.perf_counter()

    def cuEventElapsedTime(self, start: int, end: int) -> float:
        """The emulator's milliseconds, which say nothing of a GPU's."""
        if start not in self._event_times or end not in self._event_times:
            _fail("INVALID_HANDLE", "an event that is being timed was never recorded")
        return 1000 * (self._event_times[end] - self._event_times[start])

    def cuEventDestroy(self, event: int) -> None:
        self._event_times.pop(event, None)


def _device_pointer(address: int) -> Any:
    from cuda.bindings.driver import CUdeviceptr

    return CUdeviceptr(address)


def _affordable(size: int) -> int:
    if size > (free := memory.free_bytes()):
        _fail("OUT_OF_MEMORY", f"{size:,} bytes were asked for, and the emulator has {free:,} free")
    return size


def _fail(status: str, message: str) -> NoReturn:
    from cuda.bindings.driver import CUresult
    from numba.cuda.cudadrv.driver import CudaAPIError

    name = f"CUDA_ERROR_{status}"
    raise CudaAPIError(getattr(CUresult, name), f"{name}: {message}")
