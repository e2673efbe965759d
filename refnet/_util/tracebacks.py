"""Tracebacks that show a program's own frames, and not refnet's or the compiler's."""

import linecache
import os
import traceback
from collections.abc import Callable
from functools import partial, wraps
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from refnet._util.tables import without_escapes

P = ParamSpec("P")
T = TypeVar("T")

_OWN = ("refnet", "contextlib")
_COMPILERS = ("numba", "numba_cuda", "llvmlite")


def wants_full_tracebacks() -> bool:
    """Numba's switch for full tracebacks shows refnet's frames too, and Numba's whole message."""
    return os.environ.get("NUMBA_FULL_TRACEBACKS", "0") != "0"


def hide_compilers_frames(error: Exception) -> None:
    """Have `hide_own_frames` take Numba's frames out of this error too, as it passes."""
    vars(error)["_hidden_packages"] = _OWN + _COMPILERS
    vars(error)["_render_traceback_"] = partial(_for_ipython, error)


def _for_ipython(error: Exception) -> list[str]:
    """IPython shows these lines in place of its own traceback, which has eight for each frame."""
    lines = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        if package_of(frame) not in (*_OWN, *_COMPILERS, "IPython"):
            code = linecache.getline(frame.f_code.co_filename, number).strip()
            lines.append(without_escapes(f"line {number}, in {frame.f_code.co_name}: {code}"))
    return [*lines, f"{type(error).__name__}: {error}"]


def hide_own_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Take refnet's frames out of the errors of a function that a user's program calls."""

    @wraps(function)
    def wrapper(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except Exception as error:
            if not wants_full_tracebacks():
                hidden = getattr(error, "_hidden_packages", _OWN)
                error.__traceback__ = _without(hidden, error.__traceback__)
            raise  # which, unlike `raise error`, does not add this frame again

    return wrapper


def keep_compile_error_short(error: Exception) -> None:
    """Take out the frames that a compile error has passed since. Other errors keep theirs."""
    error.__traceback__ = _without(getattr(error, "_hidden_packages", ()), error.__traceback__)


def _without(packages: tuple[str, ...], entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        if package_of(entry.tb_frame) not in packages:
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    return entry


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
