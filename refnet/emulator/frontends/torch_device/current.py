"""A thread's current stream, and where the tensors that it makes go."""

import sys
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
    nodes = 0  # how many autograd had made in this thread, when the stream became current


state = _State()
recording_streams: set[streams.Stream] = set()  # those in which autograd has recorded an operator


def current_stream() -> streams.Stream:
    """The stream in which this thread's operators and kernels run."""
    return state.stream


def switch_to(stream: streams.Stream) -> None:
    nodes = sys.modules["torch"].autograd._get_sequence_nr()
    if nodes != state.nodes:
        recording_streams.add(state.stream)
    state.stream, state.nodes = stream, nodes


@contextmanager
def placing(requested: Side | None, default: Side) -> Iterator[None]:
    before = state.requested, state.default
    state.requested, state.default = requested, default
    try:
        yield
    finally:
        state.requested, state.default = before
