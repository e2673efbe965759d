"""`torch.cuda.Stream` and `torch.cuda.Event`, as handles to the device's streams and events."""

import sys
from functools import cache
from typing import Any, Self

from refnet.emulator.frontends.device import operations, streams
from refnet.emulator.frontends.torch_device.current import state, switch_to


@cache
def card_device() -> Any:
    """Always the same object, so that it can be told from a device that the program has named."""
    return sys.modules["torch"].device("cuda", 0)


def index_of(device: Any) -> int:
    """The number of the card that is meant, which can only be 0."""
    if not isinstance(device, int | None):
        device = sys.modules["torch"].cuda._utils._get_device_index(device, optional=True)
    if device:
        raise RuntimeError(f"there is no cuda:{device}. refnet's emulator is one card, cuda:0")
    return 0


class _OnTheCard:
    device_index = 0

    @property
    def device(self) -> Any:
        return card_device()


class Stream(_OnTheCard):
    """As on a GPU, a new stream and the default stream do not wait for each other."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        index_of(device)
        self._stream = streams.new_stream(is_blocking=False)
        self._stream.priority = priority

    @classmethod
    def _of(cls, stream: streams.Stream) -> Self:
        self = cls.__new__(cls)
        self._stream = stream
        return self

    cuda_stream = stream_id = native_handle = property(lambda self: self._stream.handle)
    priority = property(lambda self: self._stream.priority)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        operations.synchronize(self._stream)

    def query(self) -> bool:
        """A program that is told that the work has finished may rely on that, as after waiting."""
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        vars(self).setdefault("_outer", []).append(state.stream)
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        switch_to(vars(self)["_outer"].pop())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._stream is self._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device=cuda:0 cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    """One that Numba or a C++ extension made."""

    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        index_of(device)
        if (stream := streams.stream_of(stream_ptr)) is None:
            raise ValueError(f"{stream_ptr:#x} is not a stream of the emulated device")
        self._stream = stream


class Event(_OnTheCard):
    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._event, self._is_timed = streams.Event(), enable_timing

    def record(self, stream: Stream | None = None) -> None:
        operations.record(self._event, (stream or current_stream())._stream)

    def wait(self, stream: Stream | None = None) -> None:
        operations.wait((stream or current_stream())._stream, self._event)

    def synchronize(self) -> None:
        operations.synchronize(self._event)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time: both events must be made with enable_timing=True")
        if (milliseconds := self._event.milliseconds_until(end_event._event)) is None:
            raise ValueError("elapsed_time: both events must have been recorded")
        if not (self._event.is_reached and end_event._event.is_reached):
            raise RuntimeError(
                "elapsed_time: on a GPU the events may not have been reached yet. "
                "Synchronize with them or with the device first"
            )
        return milliseconds


def current_device() -> int:
    return 0


def current_stream(device: Any = None) -> Stream:
    index_of(device)
    return Stream._of(state.stream)


def default_stream(device: Any = None) -> Stream:
    index_of(device)
    return Stream._of(streams.DEFAULT)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        switch_to(stream._stream)


def synchronize(device: Any = None) -> None:
    index_of(device)
    operations.synchronize()
