"""The lock that lets one thread compile at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from refnet._util.first_use import defer_interrupts
from refnet.compiler.availability import load_numba, numba_module


@contextmanager
def compiler_lock() -> Iterator[None]:
    """Numba's own re-entrant lock, which users' compilations also take, with Ctrl-C deferred."""
    load_numba()
    with defer_interrupts(), numba_module("core.compiler_lock").global_compiler_lock:
        yield
