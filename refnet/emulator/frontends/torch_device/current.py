"""A thread's current stream, and where the tensors that it makes go."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from refnet.emulator.frontends.device import streams


class Side(Enum):
    HOST = "the host's ordinary memory"
    PINNED = "the host's pinned memory"
    CARD = "the card"


class _State(threading.local):
    stream = streams.DEFAULT
    requested: Side | None = None  # by the running call, as with `device="cuda"`
    default = Side.HOST  # for a tensor that is made from no other, if no side is requested


state = _State()


def current_stream() -> streams.Stream:
    """The stream in which this thread's operators and kernels run."""
    return state.stream


@contextmanager
def placing(requested: Side | None, default: Side) -> Iterator[None]:
    before = state.requested, state.default
    state.requested, state.default = requested, default
    try:
        yield
    finally:
        state.requested, state.default = before
