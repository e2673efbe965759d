"""Any operation, from its NumPy formula.

The formula runs on Traced arrays. Those carry a rounding error beside each value, which gives the
tolerances, and record each step, which gives the gradients by reverse-mode differentiation.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from refnet.core.layer import Backward, Layer
from refnet.testing.cases.ops import op_cases, size_spec
from refnet.testing.cases.shapes import check_inputs, parse_shapes
from refnet.testing.conventions import TAILS
from refnet.testing.numerics.passes import map_outputs, named_outputs
from refnet.testing.numerics.precision import is_float, rounded
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.array import Traced, numbers_of
from refnet.testing.numerics.tracing.formula import Formula
from refnet.testing.numerics.tracing.trace import Node, Trace
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.duck_array import UnknownFunction, plain
from refnet.testing.sizes import Rule, Rules
from refnet.testing.spec import Spec


class Op(Layer):
    """An operation that refnet does not have, for `check_implementation` and the other checks.

        swiglu = Op(lambda a, b: a / (1 + np.exp(-a)) * b, shapes="rows n, rows n")

    `reference(*inputs)` gets float64 arrays, and returns an array or a tuple of them. `shapes` has
    a word or a number for each axis, and a comma between inputs; the same word is the same size. An
    axis may be a product, as in 2*half. After a colon, an input may be "positive", "0 to 1", an
    "index below SIZE", "bool", or "constant", which is a float with no gradient.

    `backward(dy, *inputs)` returns a gradient for each input. Without it refnet derives them.
    `sizes` restricts some sizes, as it does for `list_cases`.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        shapes: str,
        backward: Callable[..., Any] | None = None,
        *,
        sizes: Mapping[str, Rule] | None = None,
    ) -> None:
        self.shapes, self.sizes, self._arguments = shapes, sizes or {}, parse_shapes(shapes)
        self.reference = reference
        self._reference = _formula("reference", reference, len(self._arguments))
        self._backward = backward and _formula("backward", backward, len(self._arguments) + 1)
        name = getattr(reference, "__name__", "")
        self._spec = Spec(
            name=name if name.isidentifier() else "the Op",
            targets=[i for i, argument in enumerate(self._arguments) if not argument.has_gradient],
            cases=partial(op_cases, self._arguments),
            sizes=(spec := size_spec(self._arguments, self._cost, self.sizes)),
            any_wider_result=True,
            conventions=[TAILS],
        )
        Rules(self, spec.sizes, self.sizes)  # for its errors

    def __repr__(self) -> str:
        return f"Op({self._spec.name.replace('the Op', '...')}, shapes={self.shapes!r})"

    def __str__(self) -> str:
        return self._spec.name

    def __deepcopy__(self, memo: Any) -> Self:
        """The user's functions may hold anything, and are shared."""
        return self.__copy__()

    def on(self, device: str, kernels: str | None = None) -> Self:
        """A copy on the "cpu". An Op has no kernels, so "cuda" is an error."""
        if device == "cuda":
            raise ValueError("Op: it has no kernels; give yours to check_implementation")
        return super().on(device, kernels)

    def forward(
        self, *inputs: Any, train: bool = False, seed: int | None = None
    ) -> tuple[Any, Any]:
        """The reference in float64, rounded to the type of the first float input."""
        arrays = self._taken(inputs)
        y = self._reference.on_arrays(arrays)
        if any(part is None for part in named_outputs(y).values()):
            raise ValueError("Op: the reference returned None as an output; expected arrays")
        if (trace := self._trace()).tracker:
            traced = self._reference.traced(trace, self._wrapped(trace, arrays), y)
            return map_outputs(lambda part: _numbers(trace, part), traced), (arrays, y)
        dtypes = [x.dtype for x in map(to_host, inputs) if is_float(x)] or [np.dtype(np.float64)]
        return map_outputs(lambda x: rounded(x, dtypes[0]) if is_float(x) else x, y), (arrays, y)

    def backward(self, dy: Any, cache: Any) -> Backward:
        """The gradients from the given `backward`, or else those derived from the reference."""
        arrays, y = cache
        dy = map_outputs(lambda g: g if g is None else self.backend.asarray(_read(g), float), dy)
        gradients = self._given(dy, arrays) if self._backward else self._derived(dy, arrays, y)
        pairs = zip(self._arguments, gradients, strict=True)
        return tuple(g if argument.has_gradient else None for argument, g in pairs), {}

    def _derived(self, dy: Any, arrays: list[Any], y: Any) -> list[Any]:
        """The forward pass runs again, since at a kink the slope of either side will do."""
        trace = self._trace(is_recording=True)
        inputs = self._wrapped(trace, arrays)
        nodes = [x.node or Node(x.shape) for x in inputs]  # before the formula can reassign them
        try:
            outputs = named_outputs(self._reference.traced(trace, inputs, y))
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

    def _given(self, dy: Any, arrays: list[Any]) -> list[Any]:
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
        trace = self._trace()
        if trace.tracker:
            upstream = map_outputs(
                lambda g: g if g is None else Traced(trace, _under(trace, g), is_constant=False), dy
            )
            arguments = [upstream, *self._wrapped(trace, arrays)]
            gradients = self._backward.traced(trace, arguments, gradients)
        return [g if g is None else _numbers(trace, g) for g in named_outputs(gradients).values()]

    def _cost(self, inputs: list[np.ndarray]) -> tuple[float, int]:
        """How many elements pass through the reference's NumPy calls, and its longest sum."""
        y, trace = self._reference.on_arrays(inputs), Trace()
        try:
            self._reference.traced(trace, self._wrapped(trace, inputs), y)
        except UnknownFunction:  # it can still be checked with a stated tolerance
            elements = sum(x.size for x in (*inputs, *named_outputs(y).values()))
            trace.work = max(trace.work, 10 * elements)
        return trace.work, trace.longest_sum

    def _taken(self, inputs: tuple[Any, ...]) -> list[Any]:
        arrays = list(map(_read, inputs))
        check_inputs(self.shapes, self._arguments, arrays)
        taken = []
        for argument, x in zip(self._arguments, arrays, strict=True):
            if argument.is_float:
                taken.append(self.backend.asarray(x, np.float64))
            else:
                taken.append(np.asarray(plain(x), bool if argument.is_bool else np.int64))
        return taken

    def _trace(self, is_recording: bool = False) -> Trace:
        tracker = getattr(self.backend, "tracker", None)
        if tracker and is_recording:
            tracker = replace(tracker, ties_in_doubt=True, from_stored_output=True)
        return Trace(tracker, is_recording)

    def _wrapped(self, trace: Trace, arrays: list[Any]) -> list[Traced]:
        return [
            Traced(
                trace, _under(trace, x), not a.is_float, Node(x.shape) if a.has_gradient else None
            )
            for a, x in zip(self._arguments, arrays, strict=True)
        ]


def _formula(role: str, function: Any, count: int) -> Formula:
    if not callable(function):
        raise TypeError(f"Op: {role} is {function!r}; expected a function")
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        arguments = f"{count} argument{'s' * (count != 1)}"
        raise TypeError(
            f"Op: `shapes` means that the {role} gets {arguments}, but: {error}"
        ) from None
    except ValueError:
        pass  # a ufunc has no signature
    return Formula(role, function)


def _read(x: Any) -> Any:
    return x if isinstance(x, Tracked) else to_host(x)


def _under(trace: Trace, x: Any) -> Any:
    """The same numbers, under this trace's rules."""
    return Tracked(trace.tracker, *x.pair) if trace.tracker and isinstance(x, Tracked) else x


def _numbers(trace: Trace, y: Any) -> Any:
    return trace.as_float(numbers_of(y)) if is_float(plain(y)) else numbers_of(y)
