"""Letting a caller watch and limit all that the device does, as the puzzles' grader must."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from refnet.emulator.runtime.memory import Memory


class Operation(NamedTuple):
    """A launch, or a copy from one place on the device to another."""

    name: str
    arrays: Sequence[tuple[str, np.ndarray]]  # all that it is given, each with its name
    scalars: tuple[Any, ...] = ()  # a launch's configuration, and the bytes of its parameters
    threads: int = 0  # in the whole grid; 0 for a copy
    module: str = ""  # the one that defines the kernel, if it is a Python function
    memory: Memory | None = None  # a launch's


class Supervisor:
    """This one lets everything pass. A subclass stops an operation by raising an error."""

    max_instructions: int | None = None  # for each thread, in place of the launch's own limit
    first_thread_only = False  # whether thread 0 of block 0 runs alone, with the sanitizer off
    prints = True  # whether a kernel's printf is shown

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        """The operation takes place inside this block."""
        yield

    def charge(self, work: int) -> None:
        """Told now and then of about how many more instructions a launch's warps have run."""


supervisor = ContextVar("supervisor", default=Supervisor())  # noqa: B039, since it has no state
