"""A layer that is made from a user's formula.

The formula runs on Traced arrays. Those carry a rounding error beside each value, which gives the
tolerances, and record each step, which gives the gradients by reverse-mode differentiation.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from refnet.core.layer import Backward, Layer
from refnet.testing.numerics.passes import map_outputs, named_outputs
from refnet.testing.numerics.precision import is_float
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.array import Traced, have_slots, numbers_of
from refnet.testing.numerics.tracing.chooser import Chooser
from refnet.testing.numerics.tracing.formula import Formula
from refnet.testing.numerics.tracing.rebinding import rebound
from refnet.testing.numerics.tracing.trace import Cost, Node, OverBudget, Trace
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.duck_array import UnknownFunction, plain


class TracedLayer(Layer):
    """Computes `reference(*inputs, *params)` in float64.

    `has_gradient` has an entry for each input. Every parameter has a gradient.
    """

    def __init__(
        self, reference: Formula, backward: Formula | None, has_gradient: Sequence[bool]
    ) -> None:
        self._reference, self._backward, self._has_gradient = reference, backward, has_gradient

    def __deepcopy__(self, memo: Any) -> Self:
        """The user's functions may hold anything, and are shared."""
        return self.__copy__()

    def forward(
        self, *inputs: Any, chooser: Chooser | None = None, **options: Any
    ) -> tuple[Any, Any]:
        """The inputs are this back end's float64 arrays, or NumPy's integers or booleans."""
        arrays = [*inputs, *self.params.values()]
        y = self._reference.on_arrays(arrays)
        if any(part is None for part in named_outputs(y).values()):
            raise ValueError("Op: the reference returned None as an output; expected arrays")
        cache = arrays, y, chooser
        if not (trace := self._trace(chooser)).tracker:
            return y, cache
        traced = _followed(self._reference, trace, self._wrapped(trace, arrays), y)
        for name, part in named_outputs(traced).items():
            if chooser and have_slots(part):
                chooser.slots[name] = part.slots
        return map_outputs(lambda part: _numbers(trace, part), traced), cache

    def backward(self, dy: Any, cache: Any) -> Backward:
        """The gradients from the given `backward`, or else those derived from the reference."""
        arrays, y, chooser = cache
        dy = map_outputs(lambda g: g if g is None else self.backend.asarray(on_host(g), float), dy)
        if self._backward:
            gradients = self._given(dy, arrays, chooser)
        else:
            gradients = self._derived(dy, arrays, y, chooser)
        pairs = zip(self._has_gradient, gradients, strict=False)
        dparams = zip(self.params, gradients[len(self._has_gradient) :], strict=True)
        return tuple(g if has else None for has, g in pairs), dict(dparams)

    def cost(self, inputs: Sequence[np.ndarray], budget: float) -> Cost:
        """What one run on these inputs costs.

        The work is infinite if it would pass `budget`, with `CALL_WORK` added for each call.
        """
        arrays, trace = [*inputs, *self.params.values()], Trace(budget=budget)
        try:
            try:
                _unchecked(self._reference, trace, self._wrapped(trace, arrays))
            except MemoryError:
                raise
            except Exception:
                # This raises if the fault is the user's. If the formula only cannot be followed,
                # it can still be checked with a stated tolerance.
                outputs = named_outputs(self._reference.on_arrays(arrays)).values()
                trace.spend(max(10 * sum(map(np.size, (*arrays, *outputs))) - trace.work, 0))
        except OverBudget:
            trace.work = math.inf
        return Cost(trace.work, trace.calls, trace.longest_sum, frozenset(trace.constants))

    def _derived(self, dy: Any, arrays: list[Any], y: Any, chooser: Chooser | None) -> list[Any]:
        """The forward pass runs again, since at a kink the slope of either side will do."""
        trace = self._trace(chooser, is_recording=True)
        inputs = self._wrapped(trace, arrays)
        nodes = [x.node or Node(x.shape) for x in inputs]  # before the formula can reassign them
        try:
            outputs = named_outputs(_followed(self._reference, trace, inputs, y))
        except UnknownFunction as error:
            raise TypeError(
                f"refnet cannot derive the gradient through {error.name}. Give the Op a backward="
            ) from error
        seeds = [
            (getattr(outputs[name], "node", None), _under(trace, part))
            for name, part in named_outputs(dy).items()
            if part is not None
        ]
        with np.errstate(all="ignore"):
            return trace.gradients(seeds, nodes)

    def _given(self, dy: Any, arrays: list[Any], chooser: Chooser | None) -> list[Any]:
        assert self._backward
        gradients = self._backward.on_arrays([dy, *arrays])
        shapes = [g if g is None else g.shape for g in named_outputs(gradients).values()]
        if len(shapes) != len(arrays) or any(
            shape not in (None, x.shape) for shape, x in zip(shapes, arrays, strict=True)
        ):
            expected = f"one for each input, {[x.shape for x in arrays]}, or None"
            raise ValueError(
                f"Op: backward gave gradients of the shapes {shapes}; expected {expected}"
            )
        trace = self._trace(chooser)
        if trace.tracker:
            upstream = map_outputs(
                lambda g: g if g is None else Traced(trace, _under(trace, g), is_constant=False), dy
            )
            arguments = [upstream, *self._wrapped(trace, arrays)]
            gradients = _followed(self._backward, trace, arguments, gradients)
        return [g if g is None else _numbers(trace, g) for g in named_outputs(gradients).values()]

    def _trace(self, chooser: Chooser | None, is_recording: bool = False) -> Trace:
        tracker = getattr(self.backend, "tracker", None)
        if tracker and is_recording:
            tracker = replace(tracker, ties_in_doubt=True, from_stored_output=True)
        if chooser:
            chooser.steps = 0
        return Trace(tracker, is_recording, chooser if tracker else None)

    def _wrapped(self, trace: Trace, arrays: list[Any]) -> list[Traced]:
        has_gradient = [*self._has_gradient, *[True] * len(self.params)]
        return [
            Traced(trace, _under(trace, x), not is_float(plain(x)), Node(x.shape) if has else None)
            for has, x in zip(has_gradient, arrays, strict=True)
        ]


def _followed(formula: Formula, trace: Trace, arguments: Sequence[Any], expected: Any) -> Any:
    """Other choices than NumPy's give another result, which cannot be checked against its own."""
    if trace.chooser is None:
        return formula.traced(trace, arguments, expected)
    try:
        return _unchecked(formula, trace, arguments)
    except (IndexError, MemoryError):
        raise
    except Exception as error:
        raise UnknownFunction(f"a step that raises {error!r}") from error


def _unchecked(formula: Formula, trace: Trace, arguments: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        y = rebound(formula.function, trace)(*arguments)
    return tuple(y) if isinstance(y, list) else y


def on_host(x: Any) -> Any:
    return x if isinstance(x, Tracked) else to_host(x)


def _under(trace: Trace, x: Any) -> Any:
    """The same numbers, under this trace's rules."""
    return Tracked(trace.tracker, *x.pair) if trace.tracker and isinstance(x, Tracked) else x


def _numbers(trace: Trace, y: Any) -> Any:
    return trace.as_float(numbers_of(y)) if is_float(plain(y)) else numbers_of(y)
