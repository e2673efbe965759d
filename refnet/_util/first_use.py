"""Holding back Ctrl-C, and making the slow work of a first call safe against other threads."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends. A second Ctrl-C gets through at once.

    Numba cannot recover from a KeyboardInterrupt in the middle of its import or of a compilation:
    modules stay half initialised, its tables half filled, and its locks held. It also keeps a
    series of assignments or renames, such as those of an optimiser's step, from stopping halfway.
    """
    handler = signal.getsignal(signal.SIGINT)
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other gets signals
    if not in_main_thread or not callable(handler) or isinstance(handler, _DeferringHandler):
        yield
        return

    deferring = _DeferringHandler(handler)
    try:
        signal.signal(signal.SIGINT, deferring)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferring.is_pending:
            handler(signal.SIGINT, None)


class _DeferringHandler:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler, self.is_pending = handler, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_pending:
            self._handler(number, frame)
        self.is_pending = True


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, which would let threads that arrive together each run the function.

    Here one runs it, with Ctrl-C deferred, and the others wait for its result. Later calls are
    answered by the outer cache, which takes no lock and runs no Python code.
    """
    lock, cached = threading.RLock(), cache(function)

    @cache
    @wraps(function)
    def first_call() -> T:
        with lock, defer_interrupts():
            return cached()

    return first_call
