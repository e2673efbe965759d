"""The part of the CUDA driver API that Numba uses, as calls to the stand-in device."""

import threading
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from refnet.compiler.architectures import architecture
from refnet.emulator.frontends.device import memory, operations, properties, streams
from refnet.emulator.frontends.device.memory import Kind, device_bytes, host_bytes
from refnet.emulator.frontends.numba_device.bindings import constants, fail
from refnet.emulator.runtime.limits import MAX_THREADS

CONTEXT = 1  # the handle of the device's only context
NON_BLOCKING = 1  # among a stream's flags

NOTHING_TO_DO = {
    "cuInit",
    "cuDeviceGetUuid",  # which leaves it all zeros
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuLinkCreate",  # Numba's tests make a linker just to ask what kind it is.
    "cuLinkDestroy",
    "cuProfilerStart",
    "cuProfilerStop",
}


class Device:
    """What numba-cuda reads from cuda.core's Device, whose place this takes."""

    def __init__(self, number: int) -> None:
        from cuda.bindings.driver import CUcontext

        self.device_id, self.uuid = number, uuid.UUID(int=0)
        self.compute_capability = architecture().cc
        self.name = properties.name()
        self.context = SimpleNamespace(handle=CUcontext(CONTEXT))

    def set_current(self) -> None:
        """Numba goes on to push the context, which is enough."""


class _Contexts(threading.local):
    depth = 0  # of this thread's stack


class Driver:
    """Each call takes the inputs of its namesake in C, and returns the outputs."""

    def __init__(self) -> None:
        self._contexts = _Contexts()

    def function_named(self, name: str) -> Callable[..., Any]:
        from numba.cuda.cudadrv.driver import driver

        driver._detect_fork()  # which raises in a forked child, as it would on a GPU
        if name in NOTHING_TO_DO:
            return self._nothing
        if name.endswith("Async"):  # the same call, with a stream at the end
            return self.function_named(name.removesuffix("Async"))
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
        return properties.name().encode()

    def cuDeviceGetAttribute(self, attribute: int, device: int) -> int:
        codes = constants("CUdevice_attribute")
        for name, value in properties.attributes().items():
            if getattr(codes, f"CU_DEVICE_ATTRIBUTE_{name}", None) == attribute:
                return value
        return 0

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, function: Any, threads: int, shared_bytes: int
    ) -> int:
        return properties.resident_blocks(threads, shared_bytes)

    def cuOccupancyMaxPotentialBlockSize(self, function: Any, *limits: Any) -> tuple[int, int]:
        """The grid and the block that would just fill the device."""
        return properties.MULTIPROCESSORS, MAX_THREADS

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

    def cuCtxSynchronize(self) -> None:
        operations.synchronize()

    # Memory

    def cuMemGetInfo(self) -> tuple[int, int]:
        return memory.free_bytes(), memory.CAPACITY

    def cuMemAlloc(self, size: int) -> int:
        return _allocate(size, Kind.DEVICE)

    def cuMemAllocManaged(self, size: int, flags: int) -> int:
        return _allocate(size, Kind.MANAGED)

    def cuMemHostAlloc(self, size: int, flags: int) -> int:
        return _allocate(size, Kind.PINNED)

    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        if not memory.find(address):
            memory.adopt(host_bytes(address, size), Kind.REGISTERED)

    def cuMemHostUnregister(self, address: Any) -> None:
        """The memory is the program's again, and must not stay protected."""
        with operations.on_device():
            if (allocation := memory.find(int(address))) and allocation.kind is Kind.REGISTERED:
                memory.free(allocation)

    def cuMemHostGetDevicePointer(self, address: int, flags: int) -> int:
        return address

    def cuPointerGetAttribute(self, attribute: int, address: Any) -> Any:
        """Numba asks only for the address as the device sees it."""
        return address

    def cuMemFree(self, address: Any) -> None:
        """On a GPU this waits for the device. Numba defers it, so no program can count on that."""
        if allocation := memory.find(int(address)):
            memory.free(allocation)

    cuMemFreeHost = cuMemFree

    def cuMemGetAddressRange(self, address: int) -> tuple[int, int]:
        allocation = memory.require(address)
        return allocation.address, allocation.size

    # Only the asynchronous forms of these four are given a stream.

    def cuMemcpyHtoD(self, target: int, source: int, size: int, stream: Any = None) -> None:
        if size:
            _copy(device_bytes(target, size), host_bytes(source, size), stream)

    def cuMemcpyDtoH(self, target: int, source: int, size: int, stream: Any = None) -> None:
        if size:
            _copy(host_bytes(target, size), device_bytes(source, size), stream)

    def cuMemcpyDtoD(self, target: int, source: int, size: int, stream: Any = None) -> None:
        if size:
            _copy(device_bytes(target, size), device_bytes(source, size), stream)

    def cuMemsetD8(self, target: Any, byte: int, size: int, stream: Any = None) -> None:
        if size:
            is_async = stream is not None
            operations.fill(device_bytes(int(target), size), byte, stream_of(stream), is_async)

    # Streams and events

    def cuStreamCreate(self, flags: int) -> int:
        return streams.new_stream(is_blocking=not flags & NON_BLOCKING).handle

    def cuStreamSynchronize(self, stream: Any) -> None:
        operations.synchronize(stream_of(stream))

    def cuStreamWaitEvent(self, stream: Any, event: int, flags: int) -> None:
        operations.wait(stream_of(stream), _event_of(event))

    def cuEventCreate(self, flags: int) -> int:
        return streams.new_event().handle

    def cuEventRecord(self, event: int, stream: Any) -> None:
        operations.record(_event_of(event), stream_of(stream))

    def cuEventSynchronize(self, event: int) -> None:
        operations.synchronize(_event_of(event))

    cuEventQuery = cuEventSynchronize  # The answer is always yes, and the host may rely on it.

    def cuEventElapsedTime(self, start: int, end: int) -> float:
        if (milliseconds := _event_of(start).milliseconds_until(_event_of(end))) is None:
            fail("INVALID_HANDLE", "an event that is being timed was never recorded")
        if not (_event_of(start).is_reached and _event_of(end).is_reached):
            fail("NOT_READY", "a GPU may not have reached the event yet. Synchronize with it first")
        return milliseconds

    def cuStreamDestroy(self, handle: Any) -> None:
        streams.destroy(int(handle))

    cuEventDestroy = cuStreamDestroy


def stream_of(handle: Any) -> streams.Stream:
    stream = streams.stream_of(int(handle or 0))
    return stream or fail("INVALID_HANDLE", f"the emulator has no stream {int(handle):#x}")


def _event_of(handle: int) -> streams.Event:
    event = streams.event_of(int(handle))
    return event or fail("INVALID_HANDLE", f"the emulator has no event {int(handle):#x}")


def _copy(target: np.ndarray, source: np.ndarray, stream: Any) -> None:
    operations.copy(target, source, stream_of(stream), is_async=stream is not None)


def _allocate(size: int, kind: Kind) -> int:
    try:
        return memory.allocate(size, kind).address
    except MemoryError as error:
        fail("OUT_OF_MEMORY", str(error))
