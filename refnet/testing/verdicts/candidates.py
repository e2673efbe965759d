"""Calling someone's functions on a case. What they do wrong is recorded, and never raised."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from refnet._util.dlpack import is_torch_tensor
from refnet.testing.cases.case import Case
from refnet.testing.numerics.passes import (
    BACKWARD,
    FORWARD,
    Results,
    input_gradient,
    named_outputs,
    param_gradient,
)
from refnet.testing.numerics.tensors import is_array, to_host, to_torch
from refnet.testing.operators import spec_of
from refnet.testing.verdicts import masks
from refnet.testing.verdicts.comparison import Cause, Comparison, failure
from refnet.testing.verdicts.outputs import split_outputs, with_updated_arguments

FRAMEWORKS = ("numpy", "torch")

Function = Callable[..., Any]
# The arrays that have been handed to the candidate, by their role and their position.
Buffers = dict[tuple[str, int], Any]


class _RaisedByCandidate(Exception):
    """Wraps an error from the candidate's own code, to tell it from one in refnet's."""


@dataclass
class CandidateResults:
    results: Results = field(default_factory=dict)
    faults: list[Comparison] = field(default_factory=list)
    went_backward: bool = False


@dataclass(frozen=True)
class Candidate:
    forward: Function | None  # None if the backward pass is checked alone
    backward: Function | None
    framework: str
    device: Any

    def __post_init__(self) -> None:
        for name, function in ((FORWARD, self.forward), (BACKWARD, self.backward)):
            if not callable(function) and function is not None:
                raise TypeError(f"{name} is {function!r}; expected a function")
        if self.forward is None and self.backward is None:
            raise TypeError("forward is None; expected a function, unless there is a backward")
        if self.framework not in FRAMEWORKS:
            raise ValueError(f"framework is {self.framework!r}; expected 'numpy' or 'torch'")
        if self.framework == "torch":
            try:  # a missing PyTorch or device is no case's fault
                to_torch(np.zeros(1), self.device)
            except (RuntimeError, AssertionError) as error:
                raise ValueError(f"device is {self.device!r}, and PyTorch says: {error}") from error
        elif self.device is not None:
            raise ValueError(f"device is {self.device!r}; expected None, or framework='torch'")

    def takes_more_than(self, count: int) -> bool:
        """Whether it needs more than this many arguments beside dy, or takes any number of them."""
        function: Any = self.backward if self.forward is None else self.forward
        try:  # A PyTorch module takes anything, and passes it on to its `forward`.
            signature = inspect.signature(getattr(function, "forward", function))
            signature.bind(*range(count + (self.forward is None)))
        except (TypeError, ValueError):  # A compiled function may have no signature.
            return True
        return any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())

    def run(self, case: Case) -> CandidateResults:
        """Raises MemoryError if refnet runs out of memory, which is no fault of the candidate."""
        buffers: Buffers = {}
        if case.earlier and (found := self._run(case.earlier, buffers)).faults:
            return found
        return self._run(case, buffers)

    def _run(self, case: Case, buffers: Buffers) -> CandidateResults:
        found, step = CandidateResults(), FORWARD
        try:
            with np.errstate(all="ignore"):
                y, arguments = (
                    self._go_forward(case, buffers, found)
                    if self.forward is not None
                    else (None, [])
                )
                step = BACKWARD
                if case.dy is not None:
                    self._go_backward(case, buffers, y, arguments, found)
        except _RaisedByCandidate as wrapper:
            found.faults.append(_raised(step, wrapper.args[0]))
        except Exception as error:
            if _is_out_of_memory(error):
                raise MemoryError(
                    f"refnet could not hold its own arrays for the case {case.name}, whose inputs "
                    f"take {case.size * case.dtype.itemsize / 1e9:.2g} GB ({error})"
                ) from error
            found.faults.append(_raised(step, error))  # such as a result that is no array
        return found

    def _go_forward(
        self, case: Case, buffers: Buffers, found: CandidateResults
    ) -> tuple[Any, list[Any]]:
        assert self.forward is not None
        traced = self.framework == "torch" and self.backward is None and case.dy is not None
        arguments = self._placed(buffers, FORWARD, case.arguments)
        for x in arguments if traced else ():
            if is_torch_tensor(x):
                x.requires_grad_(x.is_floating_point() and x.itemsize > 1)
        y = _call(self.forward, *arguments, **_seed(case))
        y = tuple(y) if isinstance(y, list) and isinstance(case.dy, tuple) else y
        spec = spec_of(case.layer)
        if spec.outputs.in_place:
            y = with_updated_arguments(spec.outputs.in_place(*arguments), case.outputs, y)
        outputs, parts = split_outputs(spec, case.outputs, y)
        for name, output in parts.items():
            _keep(name, output, case, found)
        _check_unchanged(FORWARD, arguments, case, found)

        if case.kind == "seed":
            for name, step in ((masks.AGAIN, 0), (masks.RESEEDED, 1)):
                again = _call(self.forward, *map(self._given, case.arguments), **_seed(case, step))
                _keep(name, again, case, found)
        return outputs, arguments

    def _go_backward(
        self, case: Case, buffers: Buffers, y: Any, traced: list[Any], found: CandidateResults
    ) -> None:
        parts = self._placed(
            buffers, "dy", list(map(case.laid_out, named_outputs(case.dy).values()))
        )
        dy = tuple(parts) if isinstance(case.dy, tuple) else parts[0]
        if self.backward is not None:
            arguments = self._placed(buffers, BACKWARD, case.arguments)
            gradients = _call(self.backward, dy, *arguments, **_seed(case))
        else:
            arguments, parts = traced, _with_gradients(y, dy)
            if not parts or not all(getattr(part, "requires_grad", False) for part, _ in parts):
                return
            if not any(getattr(x, "requires_grad", False) for x in traced):
                return  # The graph leads only to weights that the candidate holds itself.
            if found.faults or any(part.shape != dpart.shape for part, dpart in parts):
                return  # autograd would only raise, and hide the cause
            gradients = _call(_autograd, parts, traced)
        _check_unchanged(BACKWARD, arguments, case, found)
        if not _same_bits(named_outputs(dy).values(), named_outputs(case.dy).values()):
            found.faults.append(failure(BACKWARD, "changed dy"))

        found.went_backward = True
        names = [*map(input_gradient, range(len(case.inputs))), *map(param_gradient, case.params)]
        gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
        if len(gradients) != len(names):
            expected = f"a tuple of {len(names)}, one for each argument after dy (None for labels)"
            found.faults.append(failure(BACKWARD, f"gave {len(gradients)}; expected {expected}"))
            return
        for name, gradient in zip(names, gradients, strict=True):
            if gradient is not None:
                _keep(name, gradient, case, found)

    def _placed(self, buffers: Buffers, role: str, arrays: Sequence[Any]) -> list[Any]:
        """The arrays for one call. They are written into those of the call before, if any."""
        for position, x in enumerate(map(self._given, arrays)):
            old: Any = buffers.setdefault((role, position), x)
            if old is x or not is_array(x):
                buffers[role, position] = x
            elif is_torch_tensor(old):
                old.detach().copy_(x)
            else:
                old[...] = x
        return [buffers[role, position] for position in range(len(arrays))]

    def _given(self, x: Any) -> Any:
        is_for_torch = self.framework == "torch" and isinstance(x, np.ndarray)
        return to_torch(x, self.device) if is_for_torch else x


def _call(function: Function, /, *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except (Exception, SystemExit) as error:
        raise _RaisedByCandidate(error) from error


def _raised(step: str, error: BaseException) -> Comparison:
    if type(error).__name__ == "KernelError":  # by name, so as not to import the emulator
        return failure(
            step, f"raised KernelError: {error}", Cause.KERNEL_FAULT
        )  # with its own line
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    cause = Cause.OUT_OF_MEMORY if _is_out_of_memory(error) else Cause.RAISED
    text = f"raised {type(error).__name__}: {error} ({place})"
    while error.__cause__:  # Triton, for one, wraps an error once for each function that it is in.
        error = error.__cause__
    return failure(step, text if str(error) in text else f"{text}, from {error}", cause)


def _is_out_of_memory(error: BaseException) -> bool:
    """PyTorch and CuPy have their own class for a GPU, and PyTorch a RuntimeError for the host."""
    on_a_gpu = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or on_a_gpu or "can't allocate memory" in str(error)


def _seed(case: Case, step: int = 0) -> dict[str, int]:
    return {} if case.seed is None else {"seed": case.seed + step}


def _keep(name: str, result: Any, case: Case, found: CandidateResults) -> None:
    array = to_host(result)
    if type(result) is float:  # a Python float has no dtype to get wrong
        array = array.astype(case.dtype)
    if array.dtype.kind in "OSUc":
        found.faults.append(failure(name, f"is a {type(result).__name__}, not of real numbers"))
    else:
        # The candidate may use its buffer again, so copy it, unless it is too large for that.
        found.results[name] = array if case.repeats > 1 else array.copy()


def _check_unchanged(step: str, arguments: list[Any], case: Case, found: CandidateResults) -> None:
    names = [*(f"input {i}" for i in range(len(case.inputs))), *case.params]
    originals = [*case.inputs, *case.params.values()]
    in_place = spec_of(case.layer).outputs.in_place
    updated = in_place(*arguments).values() if in_place else ()
    may_change = {id(x) for part in updated for x in named_outputs(part).values()}
    for name, argument, original in zip(names, arguments, originals, strict=True):
        if id(argument) not in may_change and not _same_bits([argument], [original]):
            found.faults.append(failure(step, f"changed its argument {name}"))


def _same_bits(arrays: Any, originals: Any) -> bool:
    """An array may be many copies of its original, as a huge case's is."""
    return all(
        copy.tobytes() == original.tobytes()
        for array, original in zip(arrays, originals, strict=True)
        if original is not None
        for copy in to_host(array).reshape(-1, original.size)
    )


def _with_gradients(y: Any, dy: Any) -> list[tuple[Any, Any]]:
    """Each output that is not of integers, and its gradient."""
    outputs = named_outputs(y)
    return [
        (outputs.get(name), part) for name, part in named_outputs(dy).items() if part is not None
    ]


def _autograd(parts: list[tuple[Any, Any]], arguments: list[Any]) -> list[Any]:
    import torch

    y, dy = zip(*parts, strict=True)
    leaves = [x for x in arguments if x is not None and x.requires_grad]
    gradients = iter(torch.autograd.grad(y, leaves, dy, materialize_grads=True))
    return [next(gradients) if x is not None and x.requires_grad else None for x in arguments]
