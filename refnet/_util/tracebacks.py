"""Tracebacks that show an unchanged program's own frames, as they would on a GPU."""

import os
from collections.abc import Callable
from functools import wraps
from types import TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def hide_own_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Take refnet's frames out of the errors of a function that replaces one of a library's.

    Numba's switch for full tracebacks, NUMBA_FULL_TRACEBACKS=1, shows refnet's frames too.
    """

    @wraps(function)
    def wrapper(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except Exception as error:
            if os.environ.get("NUMBA_FULL_TRACEBACKS", "0") == "0":
                error.__traceback__ = _without_own_frames(error.__traceback__)
            raise  # which, unlike `raise error`, does not add this frame again

    return wrapper


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(("refnet.", "contextlib")):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    return entry
