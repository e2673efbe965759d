"""The part of the CUDA driver API that Numba uses, for one device.

All work is finished when its call returns. So a stream is only a number, and waiting takes no time.
"""

import itertools
import threading
import time
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from refnet.compiler.architectures import DEFAULT_SHARED_BYTES, architecture
from refnet.emulator.frontends import device_memory
from refnet.emulator.frontends.numba_device.bindings import constants, fail
from refnet.emulator.native.types import WARP
from refnet.emulator.runtime.limits import MAX_BLOCK, MAX_GRID, MAX_THREADS
from refnet.emulator.runtime.supervision import Operation, supervisor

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
    "MAX_THREADS_PER_MULTI_PROCESSOR": THREADS_PER_MULTIPROCESSOR,  # in the built-in target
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
    "cuDeviceGetUuid",  # which leaves it all zeros
    "cuCtxSynchronize",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuStreamDestroy",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuLinkCreate",  # Numba's tests make a linker just to ask what kind it is.
    "cuLinkDestroy",
    "cuProfilerStart",
    "cuProfilerStop",
}


def device_name() -> str:
    return f"refnet's emulator of {architecture()}, on the CPU"


class Device:
    """What numba-cuda reads from cuda.core's Device, whose place this takes."""

    def __init__(self, number: int) -> None:
        from cuda.bindings.driver import CUcontext

        self.device_id, self.uuid = number, uuid.UUID(int=0)
        self.compute_capability = architecture().cc
        self.name = device_name()
        self.context = SimpleNamespace(handle=CUcontext(CONTEXT))

    def set_current(self) -> None:
        """Numba goes on to push the context, which is enough."""


class _Contexts(threading.local):
    depth = 0  # of this thread's stack


class Driver:
    """Each call takes the inputs of its namesake in C, and returns the outputs."""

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
            fail("NOT_SUPPORTED", f"refnet's emulator does not have {name}")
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

    def cuDeviceGet(self, number: int) -> int:
        return number

    def cuDeviceGetName(self, length: int, device: int) -> bytes:
        return device_name().encode()

    def cuDeviceGetAttribute(self, attribute: int, device: int) -> int:
        """An attribute that only hardware has, such as a clock rate, is 0."""
        (major, minor), shared_bytes = architecture()
        attributes = ATTRIBUTES | {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared_bytes,
        }
        codes = constants("CUdevice_attribute")
        for name, value in attributes.items():
            if getattr(codes, f"CU_DEVICE_ATTRIBUTE_{name}", None) == attribute:
                return value
        return 0

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, function: Any, threads: int, shared_bytes: int
    ) -> int:
        return min(THREADS_PER_MULTIPROCESSOR // threads, BLOCKS_PER_MULTIPROCESSOR)

    def cuOccupancyMaxPotentialBlockSize(self, function: Any, *limits: Any) -> tuple[int, int]:
        """The grid and the block that would just fill the device."""
        return MULTIPROCESSORS, MAX_THREADS

    def cuDevicePrimaryCtxRetain(self, device: int) -> int:
        return CONTEXT

    def cuCtxGetCurrent(self) -> int:
        return CONTEXT if self._contexts.depth else 0

    def cuCtxGetDevice(self) -> int:
        return 0

    def cuCtxPushCurrent(self, context: Any) -> None:
        self._contexts.depth += 1

    def cuCtxPopCurrent(self) -> int:
        self._contexts.depth -= 1
        return CONTEXT

    # Memory

    def cuMemGetInfo(self) -> tuple[int, int]:
        return device_memory.free_bytes(), device_memory.CAPACITY

    def cuMemAlloc(self, size: int) -> int:
        return device_memory.allocate(_affordable(size))

    def cuMemAllocManaged(self, size: int, flags: int) -> int:
        return device_memory.allocate_on_host(_affordable(size))

    def cuMemHostAlloc(self, size: int, flags: int) -> int:
        return device_memory.allocate_on_host(size)

    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        device_memory.register(address, size)

    def cuMemHostGetDevicePointer(self, address: int, flags: int) -> int:
        return address

    def cuPointerGetAttribute(self, attribute: int, address: Any) -> Any:
        """Numba asks only for the address as the device sees it."""
        return address

    def cuMemFree(self, address: Any) -> None:
        device_memory.free(int(address))

    cuMemFreeHost = cuMemHostUnregister = cuMemFree

    def cuMemGetAddressRange(self, address: int) -> tuple[int, int]:
        allocation, offset = device_memory.find(address)
        return address - offset, len(allocation)

    def cuMemcpyHtoD(self, target: int, source: int, size: int) -> None:
        if size:
            device_memory.copy(
                device_memory.device_bytes(target, size), device_memory.host_bytes(source, size)
            )

    def cuMemcpyDtoH(self, target: int, source: int, size: int) -> None:
        if size:
            device_memory.copy(
                device_memory.host_bytes(target, size), device_memory.device_bytes(source, size)
            )

    def cuMemcpyDtoD(self, target: int, source: int, size: int) -> None:
        if size:
            to, from_ = (device_memory.device_bytes(address, size) for address in (target, source))
            copy = Operation("a copy on the device", [("the target", to), ("the source", from_)])
            with supervisor.get().watching(copy):
                device_memory.copy(to, from_)

    def cuMemsetD8(self, target: Any, byte: int, size: int) -> None:
        if size:
            device_memory.copy(device_memory.device_bytes(int(target), size), byte)

    # Streams and events

    def cuStreamCreate(self, flags: int) -> int:
        return next(self._handles)

    def cuEventCreate(self, flags: int) -> int:
        return next(self._handles)

    def cuEventRecord(self, event: int, stream: Any) -> None:
        self._event_times[event] = time.perf_counter()

    def cuEventElapsedTime(self, start: int, end: int) -> float:
        """The emulator's milliseconds, which say nothing of a GPU's."""
        if start not in self._event_times or end not in self._event_times:
            fail("INVALID_HANDLE", "an event that is being timed was never recorded")
        return 1000 * (self._event_times[end] - self._event_times[start])

    def cuEventDestroy(self, event: int) -> None:
        self._event_times.pop(event, None)


def _affordable(size: int) -> int:
    if size > (free := device_memory.free_bytes()):
        fail("OUT_OF_MEMORY", f"{size:,} bytes were asked for, and the emulator has {free:,} free")
    return size
