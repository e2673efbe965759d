"""Whether the profiler and the sanitizer have been asked for, in the current thread.

Both are part of the emulator. Their switches are here so that a run on a GPU can read and set them
without importing it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

process_profiles: list[Any] = []  # `refnet run --profile` adds one, for every thread
profiles: ContextVar[Sequence[Any]] = ContextVar("profiles", default=process_profiles)
sanitizing = ContextVar("sanitizing", default=False)


@contextmanager
def sanitize() -> Iterator[None]:
    """Turn the checks on for layers that run on the emulator. `emulate` always has them on."""
    token = sanitizing.set(True)
    try:
        yield
    finally:
        sanitizing.reset(token)
