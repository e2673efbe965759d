"""Two ways to a right answer that do not share out the work, and an experiment to find each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refnet.emulator.runtime.supervision import Operation
from refnet.puzzles.attempts import Attempt, Limits, Solve, attempt, is_from_a_library
from refnet.puzzles.cases import Trial

FEWEST_TO_SHARE = 32  # elements, below which one thread may as well take them all


def done_by_one_thread(solve: Solve, trial: Trial) -> str | None:
    """How it shows that one thread does the job, if one does."""
    elements = max(x.size for x in (*trial.inputs, *(y.value for y in trial.expected.values())))
    if elements < FEWEST_TO_SHARE:
        return None
    counts = attempt(solve, trial, Limits(), profiled=True).profile
    if counts.longest_thread > counts.lane_instructions / 2:
        return "it runs more instructions than all the others together"

    # That misses a kernel in which every thread does the whole job.
    limits = _FirstThreadOnly()
    alone = attempt(solve, trial, limits, profiled=True)
    limits.undo()
    # A thread that looks at a few elements may be right by luck, as about whether any is positive.
    if alone.profile.longest_thread > elements / 8 and _is_right(alone, trial):
        return "the answer is still right when thread 0 of block 0 runs alone"
    return None


def done_on_the_host(solve: Solve, trial: Trial) -> str | None:
    """What the host computed from the inputs, if the answer depends on any such thing.

    What the host gives to the kernels, such as a grid or an array of zeros, should depend on the
    sizes alone. So we record it in a call on other values, and put it in place of what the host
    gives in a call on the real ones. If the kernels do the work, that changes nothing.
    """
    recording = _Recording()
    attempt(solve, trial.decoy, recording)
    replay = _Replay(recording.steps, trial.inputs)
    is_right = _is_right(attempt(solve, trial, replay), trial)
    return None if is_right else replay.first_difference


def _is_right(result: Attempt, trial: Trial) -> bool:
    return not result.error and trial.judge(result.outputs).verdict != "FAILED"


def _at_the_end(outputs: list[np.ndarray]) -> Operation:
    return Operation("", [("the output", y) for y in outputs])


def _allocations(operation: Operation) -> Iterator[tuple[str, np.ndarray]]:
    """Each array whole, so that a slice of what one kernel wrote is recognised in the next."""
    for name, array in operation.arrays:
        yield name, array.base if isinstance(array.base, np.ndarray) else array


class _FirstThreadOnly(Limits):
    first_thread_only = True

    def __init__(self) -> None:
        super().__init__()
        self._earlier: list[tuple[np.ndarray, np.ndarray]] = []

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        self._earlier += [(x, x.copy()) for _, x in operation.arrays if x.flags.writeable]
        with super().watching(operation):
            yield

    def undo(self) -> None:
        """An answer may keep state between calls, such as a counter that its last block resets."""
        for array, contents in reversed(self._earlier):
            array[...] = contents


class _Recording(Limits):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Operation] = []  # each with copies of its arrays, as it found them

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        self._record(operation)
        with super().watching(operation):
            yield

    def finish(self, outputs: list[np.ndarray]) -> None:
        self._record(_at_the_end(outputs))

    def _record(self, operation: Operation) -> None:
        copies = [(name, array.copy()) for name, array in _allocations(operation)]
        self.steps.append(operation._replace(arrays=copies))


class _Replay(Limits):
    def __init__(self, steps: Sequence[Operation], inputs: Sequence[np.ndarray]) -> None:
        super().__init__()
        self.first_difference: str | None = None
        self._steps = iter(steps)
        # The contents that the host has had no hand in: the inputs, and what the device has left.
        self._given = {x.tobytes() for x in inputs}
        self._from_device = set(self._given)

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        if not self._substitute(operation):
            raise RuntimeError("the launches depend on the values")
        with super().watching(operation):
            yield
        self._from_device |= {array.tobytes() for _, array in _allocations(operation)}

    def finish(self, outputs: list[np.ndarray]) -> None:
        self._substitute(_at_the_end(outputs))

    def _substitute(self, operation: Operation) -> bool:
        """Give each array that the host filled its recorded contents, if the two calls agree."""
        recorded, arrays = next(self._steps, None), list(_allocations(operation))
        if recorded is None or _outline(recorded) != _outline(operation._replace(arrays=arrays)):
            self._note(f"the launch of {operation.name or 'a kernel'}")
            return False
        # An array is left alone if it holds an input, or what an earlier kernel wrote. But one of
        # Numba's own kernels can get an input's bytes only by way of the host, as it does in
        # `y[:] = x.copy_to_host().T`, so there the inputs are not trusted.
        trusted = self._from_device - (self._given if is_from_a_library(operation) else set())
        for (name, array), (_, copy) in zip(arrays, recorded.arrays, strict=True):
            if array.tobytes() in trusted or array.tobytes() == copy.tobytes():
                continue
            if is_from_a_library(operation):  # Numba does `y[0] = value` with a kernel of its own.
                self._note("a value that is assigned to an array")
            else:
                self._note(f"{name} in {operation.name}" if operation.name else name)
            if not array.flags.writeable:
                return False
            array[...] = copy
        return True

    def _note(self, difference: str) -> None:
        self.first_difference = self.first_difference or difference


def _outline(operation: Operation) -> tuple[object, ...]:
    return operation.name, operation.scalars, [array.shape for _, array in operation.arrays]
