"""What the front ends ask of the device: work in a stream, and waiting for it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from refnet.emulator.frontends.device import host_accesses, memory, races, streams
from refnet.emulator.frontends.device.memory import Kind
from refnet.emulator.frontends.device.places import Place, here
from refnet.emulator.frontends.device.ranges import Listed, Strided
from refnet.emulator.frontends.device.streams import Event, Stream
from refnet.emulator.machine.state import Verb
from refnet.emulator.runtime.memory import MAX_ARRAYS, Memory
from refnet.emulator.runtime.supervision import Operation, supervisor
from refnet.emulator.tools.findings import report

Use = tuple[str, Verb, Strided | Listed]  # what a message calls some bytes, which may be ""

_depth = 0


@contextmanager
def on_device() -> Iterator[None]:
    """One thread at a time is inside this block, where all memory is open to it.

    So two threads' kernels can update the same array atomically.
    """
    global _depth
    with host_accesses.lock:
        _depth += 1
        try:
            host_accesses.unprotect()
            yield
        finally:
            _depth -= 1
            if not _depth:
                host_accesses.protect()


def synchronize(what: Stream | Event | None = None) -> None:
    """The host waits for a stream, for an event, or by default for the whole device."""
    with on_device():
        if what is None:
            streams.finish(streams.everything())
        else:
            streams.finish(what.now() if isinstance(what, Stream) else what.clock)


def record(event: Event, stream: Stream) -> None:
    with host_accesses.lock:
        event.record(stream)


def wait(stream: Stream, event: Event) -> None:
    """The stream's later work comes after the event. The host does not wait."""
    with host_accesses.lock:
        stream.wait_for(event.clock)


def enqueue(name: str, stream: Stream, uses: Iterable[Use], place: Place | None = None) -> None:
    """Note a piece of work that has been done, and report it if it races with another stream's."""
    with on_device():
        work = races.Work(name, stream, stream.enqueue(), place or here())
        found = []
        for called, verb, where in uses:
            start = where.start if isinstance(where, Strided) else int(where.ranges()[0, 0])
            if allocation := memory.holding(start):
                access = races.Access(verb, where)
                found.append(races.find_race(work, allocation, access, called))
                races.record(work, allocation, access)
                host_accesses.watch(allocation)
        for error, earlier in filter(None, found):
            report(error, ("streams", work.place.line, earlier.place.line))


def copy(target: np.ndarray, source: np.ndarray, stream: Stream, is_async: bool) -> None:
    """Both are views of bytes. What was unwritten in the source is unwritten in the target.

    When the host waits is from "API synchronization behavior" in the reference of CUDA's runtime.
    """
    to, from_ = _kind_of(target), _kind_of(source)
    is_within_device = to is from_ is Kind.DEVICE
    operation = Operation("a copy on the device", [("the target", target), ("the source", source)])
    with on_device():
        with supervisor.get().watching(operation) if is_within_device else nullcontext():
            _store(target, source, memory.written_marks(source))
        uses = [("", Verb.READS, Strided.of(source)), ("", Verb.WRITES, Strided.of(target))]
        enqueue("a copy", stream, uses)

        is_within_host = not {to, from_} & {Kind.DEVICE, Kind.MANAGED}
        is_blocking = not is_async and not is_within_device
        if is_blocking or is_within_host or to is None:  # The device cannot reach pageable memory.
            synchronize(stream)


def fill(target: np.ndarray, byte: int, stream: Stream, is_async: bool) -> None:
    with on_device():
        _store(target, byte, None)
        enqueue("a memset", stream, [("", Verb.WRITES, Strided.of(target))])
        if not is_async and _kind_of(target) is not Kind.DEVICE:
            synchronize(stream)


def _kind_of(array: np.ndarray) -> Kind | None:
    """None is for the host's ordinary memory, which is called pageable."""
    allocation = memory.holding(array.ctypes.data)
    return allocation.kind if allocation else None


def _store(target: np.ndarray, values: np.ndarray | int, written: np.ndarray | None) -> None:
    target[...] = values
    if (marks := memory.written_marks(target)) is not None:
        marks[...] = 1 if written is None else written


class DeviceMemory(Memory):
    """What a kernel on this device can reach: its arguments, and every other allocation too."""

    def add_allocation(self, name: str, allocation: memory.Allocation, itemsize: int = 0) -> None:
        """For pointers that the kernel gets as they are. An `itemsize` of 0 is one not known."""
        self.add_argument(name, allocation.data)
        record = self.arguments[-1].record
        record.host_address, record.margin = allocation.address, allocation.margin
        record.itemsize = itemsize

    def add_other_arrays(self) -> None:
        for allocation in memory.living()[: max(MAX_ARRAYS - len(self.arguments), 0)]:
            name = allocation.name or f"an array in {allocation.kind.value}"
            self.add_allocation(name, allocation)
        super().add_other_arrays()


@contextmanager
def launching(
    name: str, stream: Stream, reachable: DeviceMemory, place: Place | None = None
) -> Iterator[None]:
    """The launch of the kernel of that name takes place inside this block."""
    reachable.touched = []
    with on_device():
        yield
        uses = [(called, verb, Listed.of(ranges)) for called, verb, ranges in reachable.touched]
        enqueue(f"kernel {name}", stream, uses, place)
