"""Saying what went wrong in an attempt, in a student's own names and lines."""

import inspect
import traceback
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from refnet.emulator import KernelError
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.source_lines import Line, describe
from refnet.puzzles.attempts import Attempt, LibraryKernel, Solve, TooMuchWork
from refnet.puzzles.cases import Trial
from refnet.puzzles.pictures import picture
from refnet.testing.cases.kinds import KINDS, ORDINARY
from refnet.testing.numerics.distances import ratios
from refnet.testing.verdicts.location import within_the_tensor
from refnet.testing.verdicts.outcomes import Outcome

MOST_SHOWN = 40  # elements of an array that is printed
MOST_PRINTED = 20  # lines of what the student's code printed


class Reason(StrEnum):
    UNSOLVED = "unsolved"
    ERROR = "error"
    SANITIZER = "sanitizer"
    VALUES = "values"
    HOST = "host"
    LIBRARY = "library"
    ONE_THREAD = "one thread"
    TOO_MUCH_WORK = "too much work"
    INCONCLUSIVE = "inconclusive"


class Failure(NamedTuple):
    reason: Reason
    message: str
    details: tuple[str, ...] = ()  # lines, such as the values of the arrays
    picture: tuple[str, ...] = ()
    inputs: tuple[np.ndarray, ...] = ()


def failure_of(solve: Solve, trial: Trial, run: Attempt, outcome: Outcome) -> Failure | None:
    names = argument_names(solve, trial)
    if isinstance(run.error, NotImplementedError) and not run.error.args:
        return Failure(Reason.UNSOLVED, "There is no answer yet.")
    if run.error:
        found = _raised(solve, run.error)
    elif not run.threads:
        found = Failure(Reason.HOST, "solve launches no kernel. The kernels must do the work.")
    elif run.changed_input is not None:
        found = Failure(Reason.VALUES, f"solve changes its input {names[run.changed_input]}.")
    elif outcome.verdict == "FAILED" or any(mask.any() for mask in run.unwritten):
        found = _wrong_values(names[len(trial.inputs) :], trial, run, outcome)
    else:
        return None
    if kernel := _kernel_with_a_stub(solve):
        message = f"{kernel} still has the line `raise NotImplementedError()`"
        return Failure(Reason.UNSOLVED, f"There is no answer yet: {message}.")

    inputs = (_shown(name, x) for name, x in zip(names, trial.inputs, strict=False))
    details = [*filter(None, inputs), *found.details, *_printed(run.printed)]
    return found._replace(
        message=f"{about(trial)}\n{found.message}", details=tuple(details), inputs=(*trial.inputs,)
    )


def about(trial: Trial) -> str:
    case = trial.case
    values = "" if case.kind in ORDINARY else f", where {KINDS[case.kind]}"
    return f"The smallest input that fails has {spelled(case.sizes)}{values}."


def spelled(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {size:,}" for name, size in sizes.items()) or "the Op's own sizes"


def argument_names(solve: Solve, trial: Trial) -> list[str]:
    """The student's names for the inputs and then the outputs."""
    names = [f"input {i}" for i in range(len(trial.inputs))] + list(trial.expected)
    parameters = inspect.signature(solve).parameters.values()
    own = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(names)]
    return own + names[len(own) :]


def _kernel_with_a_stub(solve: Solve) -> str | None:
    """A `raise` in a Numba kernel just ends the thread, so we have to look for it in the code."""
    if not inspect.isfunction(solve):
        return None
    for name in solve.__code__.co_names:
        kernel = solve.__globals__.get(name)
        function = getattr(kernel, "py_func", None) or getattr(kernel, "fn", None)  # or Triton's
        if inspect.isfunction(function) and "NotImplementedError" in function.__code__.co_names:
            return name
    return None


def _raised(solve: Solve, error: BaseException) -> Failure:
    if isinstance(error, TooMuchWork):
        return Failure(Reason.TOO_MUCH_WORK, f"{error}. Is some work done many times over?")
    if isinstance(error, LibraryKernel):
        return Failure(Reason.LIBRARY, f"{error}. Write the kernel yourself.")
    if isinstance(error, KernelError) and not isinstance(error, LoadError):
        return Failure(Reason.SANITIZER, f"KernelError: {error}")
    file = getattr(getattr(solve, "__code__", None), "co_filename", None)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = describe((Line(frames[-1].filename, frames[-1].lineno or 0),)) if frames else "solve"
    return Failure(Reason.ERROR, f"{place} raises {type(error).__name__}: {error}")


def _wrong_values(names: list[str], trial: Trial, run: Attempt, outcome: Outcome) -> Failure:
    if outcome.verdict == "FAILED":
        position = list(trial.expected).index(outcome.worst.name)
    else:  # Unwritten memory happens to hold the right value, such as -1 or True.
        position = next(i for i, mask in enumerate(run.unwritten) if mask.any())
    name, got, unwritten = names[position], run.outputs[position], run.unwritten[position]
    expected = list(trial.expected.values())[position]
    value, allowed = expected.value.reshape(got.shape), expected.allowed.reshape(got.shape)
    errors = np.where(unwritten, np.inf, ratios(got, value, allowed))
    wrong = errors > 1
    if not wrong.any():  # Each error is small, but together they are biased.
        return Failure(Reason.VALUES, f"{name} {outcome.worst.problem}.")

    at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    message = f"{name}{list(at)} is {'never written' if unwritten[at] else format(got[at], '.8g')}"
    message += f"; expected {value[at]:.8g}"
    message += f" ± {allowed[at]:.2g}." if allowed[at] > 1e-30 else "."
    if got.size > 1:
        message += f" In all, {within_the_tensor(wrong, got, value)}."
    details = filter(None, (_shown(name, got), _shown("expected", value.astype(got.dtype))))
    drawn = picture(name, wrong, unwritten) if got.size > 1 else []
    return Failure(Reason.VALUES, message, tuple(details), tuple(drawn))


def _shown(name: str, x: np.ndarray) -> str:
    prefix = f"{name} = "
    return prefix + np.array2string(x, 100, 6, prefix=prefix) if x.size <= MOST_SHOWN else ""


def _printed(text: str) -> list[str]:
    lines = text.splitlines()
    shown = [line[:200] for line in lines[:MOST_PRINTED]]
    if len(lines) > MOST_PRINTED:
        shown.append(f"... and {len(lines) - MOST_PRINTED:,} more lines")
    return ["On this input your code printed:", *shown] if lines else []
