"""The errors that the emulator raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from refnet._util.tables import without_escapes
from refnet.compiler.cuda_cpp.nvrtc import CompileError


class RacingAccess(NamedTuple):
    """One of the two accesses of a race."""

    block: tuple[int, int, int]
    thread: tuple[int, int, int]
    verb: str  # reads, writes or updates
    line: int | None  # None if the kernel was compiled without line numbers
    code: str  # the text of that line


class Race(NamedTuple):
    """Two accesses to one element that nothing orders. On a GPU either may come first."""

    array: str
    space: str  # global or shared
    size: int  # in elements
    element: int  # counted from the array's start, in the order of memory
    first: RacingAccess  # on the emulator
    second: RacingAccess


class KernelError(RuntimeError):
    """A kernel did something that is a fault on a GPU, or that the emulator cannot run.

    If the fault is a race, `race` holds the array, the element and the two accesses, and
    `plot.memory_accesses(error)` draws them. Otherwise it is None.
    """

    race: Race | None = None

    def _with_prefix(self, prefix: str) -> Self:
        error = type(self)(f"{prefix}: {self}")
        error.race = self.race
        return error

    def __str__(self) -> str:
        """A message quotes the kernel's names and source, which may hold a terminal's escapes."""
        return without_escapes(super().__str__())


class LoadError(KernelError, ValueError):
    """A kernel's text is malformed, does not compile, or is more than the emulator takes."""


@contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Say where the errors of this block arise, as in "kernel softmax"."""
    try:
        yield
    except KernelError as error:
        raise error._with_prefix(prefix) from None
    except CompileError as error:
        raise LoadError(f"{prefix}: a file that it links does not compile:\n{error}") from None
