"""Raising an error from a function that C has called, through which no exception can pass."""

import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_callbacks: set[CodeType] = set()


def called_from_c(function: F) -> F:
    """Mark a function, so that no error is raised in it or in anything that it calls."""
    _callbacks.add(function.__code__)
    return function


def _would_lose_it(frame: FrameType) -> bool:
    """Python ignores an error in a finalizer too, such as one of a tensor that C++ has dropped."""
    is_finalizer = frame.f_globals.get("__name__") in ("weakref", "_weakrefset")
    return frame.f_code in _callbacks or is_finalizer or frame.f_code.co_name == "__del__"


def _raise_in_python(error: BaseException) -> None:
    """Raise the error at this thread's next call or return, once C has gone back to Python.

    Python calls a profile function at each of those. If the function raises, Python removes it and
    lets the error go on from there.
    """

    def raise_it(frame: FrameType, event: str, argument: object) -> None:
        if not any(_would_lose_it(outer) for outer, _ in traceback.walk_stack(frame)):
            raise error.with_traceback(None)

    if getattr(sys.getprofile(), "__code__", None) is not raise_it.__code__:  # The first one wins.
        sys.setprofile(raise_it)


# A program in C++ has no Python to go back to, and sets a function that ends the process.
stop_with: Callable[[BaseException], None] = _raise_in_python
