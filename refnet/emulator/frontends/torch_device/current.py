"""A thread's current stream, and where the tensors that it makes go."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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


def new_tensors_on_the_card() -> AbstractContextManager[None]:
    """Inside the block, a tensor that C++ makes from no other, as `at::zeros` does, is on the card.

    C++ sees only CPU tensors, so it asks for the CPU when it means "where my arguments are". A
    tensor that it computes from one on the card is on the card with or without this block.
    """
    return placing(None, Side.CARD)
