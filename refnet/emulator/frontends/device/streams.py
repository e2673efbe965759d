"""Streams and events, and the order that they give to work.

Each piece of work has a time, which is its number in its stream. A vector clock (Fidge, 1988;
Mattern, 1989) says up to what time each stream's work comes before some point. The rules are those
of "Stream synchronization behavior" in the reference of CUDA's runtime API.
"""

import itertools
import threading
import time
from dataclasses import dataclass, field
from typing import TypeAlias

Clock: TypeAlias = "dict[Stream, int]"

LEGACY_HANDLE, PER_THREAD_HANDLE = 1, 2  # of CUDA's two kinds of default stream

_handles = itertools.count(0x100)
_numbers = itertools.count(1)


@dataclass(eq=False)
class Stream:
    name: str
    is_blocking: bool  # whether it and the legacy default stream wait for each other
    handle: int = field(default_factory=_handles.__next__)
    priority: int = 0  # which changes nothing here
    clock: Clock = field(default_factory=dict)  # all that its next work will come after
    finished: int = 0  # the latest time that the host has waited for

    def now(self) -> Clock:
        """All that must have finished for this stream to be idle, or to start more work."""
        if self is DEFAULT:
            for other in list(_busy):
                if other.is_blocking:
                    self.wait_for(other.clock)
        elif self.is_blocking:
            self.wait_for(DEFAULT.clock)
        return self.clock

    def enqueue(self) -> int:
        """Add a piece of work, and give its time."""
        time = max(self.now().get(self, 0), self.finished) + 1
        self.wait_for({self: time})
        return time

    def wait_for(self, clock: Clock) -> None:
        """A clock is never changed, only replaced. It leaves out what the host has waited for."""
        joined = self.clock | {s: t for s, t in clock.items() if t > self.clock.get(s, 0)}
        self.clock = {s: t for s, t in joined.items() if t > s.finished}
        if self.clock:
            _busy.add(self)
        else:
            _busy.discard(self)

    def follows(self, other: "Stream", time: int) -> bool:
        """Whether this stream's next work comes after the other's work of that time."""
        return time <= max(self.clock.get(other, 0), other.finished)


@dataclass(eq=False)
class Event:
    handle: int = field(default_factory=_handles.__next__)
    clock: Clock = field(default_factory=dict)  # Waiting for an unrecorded event does nothing.
    seconds: float | None = None  # when it was recorded

    def record(self, stream: Stream) -> None:
        self.clock, self.seconds = stream.now(), time.perf_counter()

    @property
    def is_reached(self) -> bool:
        """Whether the host has waited for all the work before it."""
        return all(time <= stream.finished for stream, time in self.clock.items())

    def milliseconds_until(self, end: "Event") -> float | None:
        """The emulator's time, which says nothing of a GPU's. None if either is unrecorded."""
        if self.seconds is None or end.seconds is None:
            return None
        return 1000 * (end.seconds - self.seconds)


DEFAULT = Stream("the default stream", is_blocking=True, handle=0)

_busy: set[Stream] = set()  # those that wait for work that the host has not waited for
_streams: dict[int, Stream] = {0: DEFAULT, LEGACY_HANDLE: DEFAULT}
_events: dict[int, Event] = {}
_per_thread: dict[int, Stream] = {}  # by the thread, which may be one that C++ has started


def new_stream(is_blocking: bool) -> Stream:
    """Messages number the streams in the order in which the program made them."""
    stream = Stream(f"stream {next(_numbers)}", is_blocking)
    _streams[stream.handle] = stream
    return stream


def new_event() -> Event:
    event = Event()
    _events[event.handle] = event
    return event


def stream_of(handle: int) -> Stream | None:
    if handle == PER_THREAD_HANDLE:
        new = Stream("a thread's default stream", is_blocking=True, handle=handle)
        return _per_thread.setdefault(threading.get_native_id(), new)
    return _streams.get(handle)


def event_of(handle: int) -> Event | None:
    return _events.get(handle)


def destroy(handle: int) -> None:
    """A stream's work outlasts its handle."""
    _streams.pop(handle, None)
    _events.pop(handle, None)


def everything() -> Clock:
    return {stream: stream.clock.get(stream, 0) for stream in _busy}


def finish(clock: Clock) -> None:
    """The host has waited for all this, so whatever it asks for next comes afterwards."""
    for stream, latest in clock.items():
        stream.finished = max(stream.finished, latest)
    for stream in list(_busy):
        stream.wait_for({})
