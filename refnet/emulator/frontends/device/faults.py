"""Raising an error from a function that C has called, through which no exception can pass."""

import os
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_callbacks: set[CodeType] = set()


def called_from_c(function: F) -> F:
    """Mark a function, so that errors are raised beyond it."""
    _callbacks.add(function.__code__)
    return function


def _raise_in_python(error: BaseException) -> None:
    """Raise the error in the code that called C, as soon as C has gone back to it.

    Python calls a frame's trace function before each of its instructions, as a debugger needs. If
    that function raises, Python stops tracing, and the error goes on from the traced line.
    """

    def raise_it(frame: FrameType, event: str, argument: object) -> None:
        frame.f_trace_opcodes = False
        raise error.with_traceback(None)

    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(frame for frame in stack if frame.f_code in _callbacks).f_back
    if caller is None:  # The thread was started from C.
        traceback.print_exception(error)
        os._exit(1)
    if getattr(caller.f_trace, "__code__", None) is not raise_it.__code__:  # The first one wins.
        caller.f_trace_opcodes, caller.f_trace = True, raise_it
        sys.settrace(lambda *event: None)  # which turns tracing on, but for no new frame


# A program in C++ has no Python to go back to, and sets a function that ends the process.
stop_with: Callable[[BaseException], None] = _raise_in_python
