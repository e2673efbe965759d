"""Calling someone's functions on a case. Whatever they do wrong is recorded, and never raised."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from refnet.testing import masks
from refnet.testing.cases import Case
from refnet.testing.comparison import Comparison, failure
from refnet.testing.passes import (
    BACKWARD,
    FORWARD,
    Results,
    input_gradient,
    map_outputs,
    named_outputs,
    param_gradient,
)
from refnet.testing.tensors import to_host, to_torch

FRAMEWORKS = ("numpy", "torch")

Function = Callable[..., Any]


@dataclass
class Answers:
    results: Results = field(default_factory=dict)
    faults: list[Comparison] = field(default_factory=list)
    went_backward: bool = False


@dataclass(frozen=True)
class Candidate:
    forward: Function
    backward: Function | None
    framework: str
    device: Any

    def __post_init__(self) -> None:
        for name, function in ((FORWARD, self.forward), (BACKWARD, self.backward)):
            if not callable(function) and (name, function) != (BACKWARD, None):
                raise TypeError(f"{name} is {function!r}; expected a function")
        if self.framework not in FRAMEWORKS:
            raise ValueError(f"framework is {self.framework!r}; expected 'numpy' or 'torch'")
        if self.framework == "torch":
            try:  # a missing PyTorch or device is no case's fault
                to_torch(np.zeros(1), self.device)
            except (RuntimeError, AssertionError) as error:
                raise ValueError(f"device is {self.device!r}, and PyTorch says: {error}") from error
        elif self.device is not None:
            raise ValueError(f"device is {self.device!r}; expected None, or framework='torch'")

    def answer(self, case: Case) -> Answers:
        answers, step = Answers(), FORWARD
        try:
            with np.errstate(all="ignore"):
                y, arguments = self._go_forward(case, answers)
                step = BACKWARD
                if case.dy is not None:
                    self._go_backward(case, y, arguments, answers)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            answers.faults.append(
                failure(step, f"raised {type(error).__name__}: {error} ({place})")
            )
        return answers

    def _go_forward(self, case: Case, answers: Answers) -> tuple[Any, list[Any]]:
        traced = self.framework == "torch" and self.backward is None and case.dy is not None
        arguments = [self._given(x, traced) for x in case.arguments]
        y = self.forward(*arguments, **_seed(case))
        outputs = tuple(y) if isinstance(y, list) and isinstance(case.dy, tuple) else y
        for name, output in named_outputs(outputs).items():
            _keep(name, output, case, answers)
        _check_unchanged(FORWARD, arguments, case, answers)

        if case.kind == "seed":
            for name, step in ((masks.AGAIN, 0), (masks.RESEEDED, 1)):
                again = self.forward(*map(self._given, case.arguments), **_seed(case, step))
                _keep(name, again, case, answers)
        return outputs, arguments

    def _go_backward(self, case: Case, y: Any, traced: list[Any], answers: Answers) -> None:
        dy = map_outputs(lambda part: self._given(case.laid_out(part)), case.dy)
        if self.backward is not None:
            arguments = list(map(self._given, case.arguments))
            gradients = self.backward(dy, *arguments, **_seed(case))
            _check_unchanged(BACKWARD, arguments, case, answers)
            if not _same_bits(tuple(named_outputs(dy).values()), named_outputs(case.dy).values()):
                answers.faults.append(failure(BACKWARD, "changed dy"))
        elif all(getattr(part, "requires_grad", False) for part in named_outputs(y).values()):
            if answers.faults or map_outputs(np.shape, dy) != map_outputs(np.shape, y):
                return  # autograd would only raise, and hide the cause
            gradients = _autograd(y, dy, traced)
        else:
            return

        answers.went_backward = True
        names = [*map(input_gradient, range(len(case.inputs))), *map(param_gradient, case.params)]
        gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
        if len(gradients) != len(names):
            expected = f"a tuple of {len(names)}, one for each argument after dy (None for labels)"
            answers.faults.append(failure(BACKWARD, f"gave {len(gradients)}; expected {expected}"))
            return
        for name, gradient in zip(names, gradients, strict=True):
            if gradient is not None:
                _keep(name, gradient, case, answers)

    def _given(self, x: Any, traced: bool = False) -> Any:
        if self.framework == "numpy" or x is None:
            return x
        tensor = to_torch(x, self.device)
        return tensor.requires_grad_(traced and tensor.is_floating_point())


def _seed(case: Case, step: int = 0) -> dict[str, int]:
    return {} if case.seed is None else {"seed": case.seed + step}


def _keep(name: str, result: Any, case: Case, answers: Answers) -> None:
    array = to_host(result)
    if type(result) is float:  # which has no dtype to get wrong
        array = array.astype(case.dtype)
    if array.dtype.kind in "OSUc":
        answers.faults.append(failure(name, f"is a {type(result).__name__}, not of real numbers"))
    else:  # a copy, in case the candidate uses its buffer again; a huge case has no later call
        answers.results[name] = array if case.repeats > 1 else array.copy()


def _check_unchanged(step: str, arguments: list[Any], case: Case, answers: Answers) -> None:
    names = [*(f"input {i}" for i in range(len(case.inputs))), *case.params]
    originals = [*case.inputs, *case.params.values()]
    for name, argument, original in zip(names, arguments, originals, strict=True):
        if original is not None and not _same_bits([argument], [original]):
            answers.faults.append(failure(step, f"changed its argument {name}"))


def _same_bits(arrays: Any, originals: Any) -> bool:
    """An array may be many copies of its original, as a huge case's is."""
    return all(
        copy.tobytes() == original.tobytes()
        for array, original in zip(arrays, originals, strict=True)
        for copy in to_host(array).reshape(-1, original.size)
    )


def _autograd(y: Any, dy: Any, arguments: list[Any]) -> list[Any]:
    import torch

    leaves = [x for x in arguments if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(y, leaves, dy, materialize_grads=True))
    return [next(found) if x is not None and x.requires_grad else None for x in arguments]
