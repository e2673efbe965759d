"""The calls on streams and events."""

import ctypes
from ctypes import c_float, c_int, c_uint64

from refnet.emulator.frontends.cuda_runtime.arguments import Int
from refnet.emulator.frontends.cuda_runtime.errors import Mistake, Refusal
from refnet.emulator.frontends.device import operations, streams
from refnet.emulator.frontends.device.streams import Event, Stream

NON_BLOCKING = 1  # cudaStreamNonBlocking
DISABLE_TIMING = 2  # cudaEventDisableTiming
LOWEST_PRIORITY, HIGHEST_PRIORITY = 0, -5

_untimed: set[int] = set()  # the handles of events


def cudaStreamCreate(handle: c_uint64) -> None:
    cudaStreamCreateWithFlags(handle, Int(0))


def cudaStreamCreateWithFlags(handle: c_uint64, flags: Int) -> None:
    cudaStreamCreateWithPriority(handle, flags, Int(0))


def cudaStreamCreateWithPriority(handle: c_uint64, flags: Int, priority: Int) -> None:
    stream = streams.new_stream(is_blocking=not flags & NON_BLOCKING)
    stream.priority = min(max(priority, HIGHEST_PRIORITY), LOWEST_PRIORITY)
    handle.value = stream.handle


def cudaDeviceGetStreamPriorityRange(lowest: int, highest: int) -> None:
    for address, priority in ((lowest, LOWEST_PRIORITY), (highest, HIGHEST_PRIORITY)):
        if address:
            c_int.from_address(address).value = priority


def cudaStreamGetPriority(stream: Stream, priority: c_int) -> None:
    priority.value = stream.priority


def cudaStreamGetFlags(stream: Stream, flags: c_int) -> None:
    flags.value = 0 if stream.is_blocking else NON_BLOCKING


def cudaStreamGetDevice(stream: Stream, device: c_int) -> None:
    device.value = 0


def cudaStreamIsCapturing(stream: Stream, status: c_int) -> None:
    status.value = 0


def cudaStreamDestroy(stream: Stream) -> None:
    if stream.handle <= streams.PER_THREAD_HANDLE:
        raise Refusal("InvalidResourceHandle")
    streams.destroy(stream.handle)


def cudaStreamSynchronize(stream: Stream) -> None:
    operations.synchronize(stream)


def cudaStreamWaitEvent(stream: Stream, event: Event) -> None:
    operations.wait(stream, event)


def cudaLaunchHostFunc(stream: Stream, function: int, data: int) -> None:
    """The function runs at once. It may use the stream's results, so the host counts as waiting."""
    operations.synchronize(stream)
    ctypes.CFUNCTYPE(None, c_uint64)(function)(data)


def cudaStreamAddCallback(stream: Stream, function: int, data: int) -> None:
    operations.synchronize(stream)
    ctypes.CFUNCTYPE(None, c_uint64, c_int, c_uint64)(function)(stream.handle, 0, data)


def cudaEventCreate(handle: c_uint64) -> None:
    handle.value = streams.new_event().handle


def cudaEventCreateWithFlags(handle: c_uint64, flags: Int) -> None:
    cudaEventCreate(handle)
    if flags & DISABLE_TIMING:
        _untimed.add(handle.value)


def cudaEventDestroy(event: Event) -> None:
    _untimed.discard(event.handle)
    streams.destroy(event.handle)


def cudaEventRecord(event: Event, stream: Stream) -> None:
    operations.record(event, stream)


def cudaEventSynchronize(event: Event) -> None:
    operations.synchronize(event)


def cudaEventElapsedTime(milliseconds: c_float, start: Event, end: Event) -> None:
    if (elapsed := start.milliseconds_until(end)) is None or _untimed & {start.handle, end.handle}:
        raise Refusal("InvalidResourceHandle")
    if not (start.is_reached and end.is_reached):
        problem = "is given an event that a GPU may not have reached. Call cudaEventSynchronize"
        raise Mistake(problem, "NotReady")
    milliseconds.value = elapsed


cudaEventRecordWithFlags = cudaEventRecord

# The answer to a query is always that the work has finished, and the host may rely on that.
cudaStreamQuery, cudaEventQuery = cudaStreamSynchronize, cudaEventSynchronize
