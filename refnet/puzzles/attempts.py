"""Calling a student's `solve` once, on the emulator. Whatever goes wrong is recorded."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np

from refnet._util.instrumentation import findings_so_far, profiles
from refnet.emulator import findings
from refnet.emulator.frontends.device import memory as device_memory
from refnet.emulator.runtime.supervision import Operation, Supervisor, supervisor
from refnet.emulator.tools.profiler import Profile
from refnet.puzzles.cases import Trial

Solve = Callable[..., Any]

# These keep a check short, whatever the kernels do. They are counts, so that a grade does not
# depend on the machine. Each holds for one call of `solve`.
MAX_INSTRUCTIONS = 10_000_000  # in one thread
MAX_WORK = 100_000_000  # instructions, in all the warps together
MAX_LAUNCHES = 200


class TooMuchWork(Exception):
    pass


class LibraryKernel(Exception):
    """Such as the one with which Numba computes `x.T`."""


def is_from_a_library(operation: Operation) -> bool:
    return operation.module.partition(".")[0] in ("numba", "refnet")


class Limits(Supervisor):
    """Counts the launches, and ends a call that goes on too long or that borrows a kernel."""

    max_instructions = MAX_INSTRUCTIONS

    def __init__(self) -> None:
        self.inputs: list[np.ndarray] = []  # their memory on the device
        self.threads: list[int] = []  # of each launch
        self._work = 0

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        if operation.threads:
            self.threads.append(operation.threads)
        if len(self.threads) > MAX_LAUNCHES:
            raise TooMuchWork(f"solve launches more than the limit of {MAX_LAUNCHES} kernels")
        if is_from_a_library(operation) and any(
            np.may_share_memory(array, x) for _, array in operation.arrays for x in self.inputs
        ):
            raise LibraryKernel(f"solve gives an input to a kernel from {operation.module}")
        yield

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooMuchWork(f"The warps run more than the limit of {MAX_WORK:,} instructions")

    def finish(self, outputs: list[np.ndarray]) -> None:
        """Called with the outputs' memory, once `solve` has returned."""


@dataclass
class Attempt:
    threads: list[int]  # of each launch
    error: BaseException | None = None
    outputs: list[np.ndarray] = field(default_factory=list)
    unwritten: list[np.ndarray] = field(default_factory=list)  # a mask for each output
    changed_input: int | None = None  # its position
    printed: str = ""
    profile: Profile = field(default_factory=Profile)


def attempt(solve: Solve, trial: Trial, limits: Limits, profiled: bool = False) -> Attempt:
    """Call `solve` on fresh device arrays, with the sanitizer on.

    When `profiled`, the emulator compiles Numba's kernels without its checks of each index, so that
    the counts are of the student's own instructions.
    """
    from numba import cuda

    inputs = [cuda.to_device(x) for x in trial.inputs]
    outputs = [cuda.device_array(shape, dtype) for shape, dtype in trial.outputs]
    limits.inputs = list(map(device_memory.as_numpy, inputs))
    result = Attempt(limits.threads)

    # The settings last only as long as this copy of the context. The caller's own profiles and
    # findings are set aside.
    context = copy_context()
    context.run(supervisor.set, limits)
    context.run(profiles.set, [result.profile] if profiled else [])
    context.run(findings_so_far.set, [])
    result.error, result.printed = context.run(_call, solve, [*inputs, *outputs])

    memory = list(map(device_memory.as_numpy, outputs))
    limits.finish(memory)
    result.outputs, result.unwritten = [y.copy() for y in memory], list(map(_unwritten, memory))
    for position, (now, before) in enumerate(zip(limits.inputs, trial.inputs, strict=True)):
        if now.tobytes() != before.tobytes():
            result.changed_input = position
    return result


def _call(solve: Solve, arrays: list[Any]) -> tuple[BaseException | None, str]:
    """Give the first fault or else the error, and all that was printed.

    That includes standard error, since nbgrader gives no marks to a cell that writes there.
    """
    raised, printed = None, io.StringIO()
    with findings() as faults, redirect_stdout(printed), redirect_stderr(printed), catch_warnings():
        filterwarnings("ignore", ".*(Grid size|Host array used)")  # Numba's advice on speed
        try:
            solve(*arrays)
        except (Exception, SystemExit) as error:
            raised = error
    return (faults[0] if faults else raised), printed.getvalue()


def _unwritten(output: np.ndarray) -> np.ndarray:
    marks: Any = device_memory.written_marks(device_memory.device_bytes(output.ctypes.data))
    return ~marks.reshape(*output.shape, -1).any(axis=-1)
