"""The array that a user's formula sees. It wraps the numbers, and records what is done to them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.testing.numerics.precision import is_float8, rounding
from refnet.testing.numerics.tracing import casts, costs, derivatives
from refnet.testing.numerics.tracing.trace import Moved, Node, Overwritten, Sliced, Trace
from refnet.testing.numerics.tracking.array import COMPARISONS, Tracked
from refnet.testing.numerics.tracking.decompositions import DECOMPOSITIONS, UFUNC_METHODS
from refnet.testing.numerics.tracking.duck_array import (
    DuckArray,
    UnknownFunction,
    dtype_of,
    is_basic,
    name_of,
    plain,
    result_kind,
)
from refnet.testing.numerics.tracking.rules import elementwise, exact_if_not_finite

PRIMITIVES: dict[Any, Callable[..., Any]] = {}  # as primitives.py defines them

SCATTER_WORK = 3  # elements of work for each that is sorted, or is sent to a place of its own

_STEPS = {np.floor, np.ceil, np.rint, np.trunc}
_INEQUALITIES = {np.less, np.less_equal, np.greater, np.greater_equal}

# From the gradient of a result to the gradient of one of its operands.
Gradient = Callable[[Any], Any]


class LostTrack(UnknownFunction):
    """The data were turned into a plain array, which would drop their errors and their gradient."""


class Traced(DuckArray):
    """`numbers` is a Tracked array or NumPy's. A constant does not depend on any float input.

    The backward pass may still need the numbers that an operation has read. So they are copied on
    write: an assignment changes them in place only if nothing has read them since the last copy.
    """

    known = PRIMITIVES
    # For indices that a Chooser gave, the number of each one's slot in its sort, or else 0.
    slots: np.ndarray | None = None
    terms: tuple[np.ndarray, ...] = ()  # for a sum or a difference: see `_in_any_order`
    after_a_maximum = False  # whether it comes from a maximum along an axis, as shifted logits do

    def __init__(
        self, trace: Trace, numbers: Any, is_constant: bool, node: Node | None = None
    ) -> None:
        self.trace, self.is_constant, self.node = trace, is_constant, node
        self._numbers: Any = numbers if isinstance(numbers, DuckArray) else np.asarray(numbers)
        self._is_shared = True

    @property
    def numbers(self) -> Any:
        self._is_shared = True
        return self._numbers

    @property
    def value(self) -> np.ndarray:  # type: ignore[override]
        return plain(self.numbers)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._numbers.shape

    @property
    def dtype(self) -> np.dtype:
        return self._numbers.dtype

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        return repr(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.is_constant and self.dtype.kind == "f":
            raise LostTrack("a conversion to a plain array or number")
        return np.array(self.value, dtype)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return self.value.__index__()

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Traced":
        y = self.numbers.moved(move) if isinstance(self.numbers, DuckArray) else move(self.numbers)
        trace, shape = self.trace, self.shape

        def gradient(g: Any) -> Moved:
            """Moving an array of positions in the same way shows where each element came from."""
            return Moved(g, np.asarray(move(trace.positions(shape))) - 1)

        result = result_of(y, (self, gradient))
        result.slots = None if self.slots is None else np.asarray(move(self.slots))
        return result

    def __getitem__(self, index: Any) -> Any:
        index, was_shared = self._checked(index), self._is_shared
        if is_basic(index) and self.slots is None:
            y = self._numbers[index]
            part = result_of(y if was_shared else y.copy(), (self, lambda g: Sliced(g, index)))
        else:
            part = self.moved(lambda array: array[index])
        self._is_shared = was_shared
        return part.value[()] if part.ndim == 0 and part.dtype.kind in "iu" else part

    def __setitem__(self, index: Any, new: Any) -> None:
        index, trace, shape = self._checked(index), self.trace, self.shape
        new_shape, new_numbers = np.shape(plain(new)), numbers_of(new)
        was_shared = self._is_shared
        if self.dtype.kind == "f":
            y, new_numbers = as_floats(self, new)
        else:
            y, new_numbers = self.value, plain(new)
        if was_shared:
            trace.spend(self.size)
            y = y.copy()
        y[index] = new_numbers

        def gradient(g: Any) -> Any:
            places = None if is_basic(index) else trace.positions(shape)[index]
            return derivatives.of_assigned(g[index].copy(), new_shape, places)

        operands = (new, gradient), (self, lambda g: Overwritten(index))
        work = np.size(plain(y)[index]) * (1 if is_basic(index) else SCATTER_WORK)
        result = result_of(y, *operands, work=work)
        if have_slots(self, new):
            result.slots = slots_of(self).copy()
            result.slots[index] = slots_of(new)
        self._become(result)
        self._is_shared = False

    def _checked(self, index: Any) -> Any:
        """The bare index, once the trace has seen what it asks for."""
        index = plain(index)
        if not is_basic(index):
            self.trace.note_gather()
        if self.trace.budget is not None:
            for bound, length in costs.slice_bounds(self.shape, index):
                self.trace.note_constant(bound, length)
            if not is_basic(index):
                self.trace.afford(costs.indexed_size(plain(self._numbers), index))
        return index

    def _become(self, other: "Traced") -> None:
        self._numbers, self.is_constant, self.node = other.numbers, other.is_constant, other.node
        self.slots, self.terms, self._is_shared = other.slots, other.terms, True
        self.after_a_maximum = other.after_a_maximum

    def astype(self, dtype: Any, **options: Any) -> "Traced":
        dtype = np.dtype(dtype)
        if dtype.kind in "biu":
            return self._as_integers(dtype)
        (x,) = as_floats(self)
        if is_float8(dtype):  # the gradient passes straight through
            return result_of(casts.as_float8(x, dtype), (self, lambda g: g), work=3 * x.size)
        if not is_float_type(dtype):
            raise UnknownFunction(f"a cast to {dtype}")
        return result_of(x.astype(dtype) if isinstance(x, DuckArray) else x, (self, lambda g: g))

    def _as_integers(self, dtype: np.dtype) -> "Traced":
        x, chooser = self.numbers, self.trace.chooser
        if chooser and isinstance(x, Tracked) and x.dtype.kind == "f" and dtype.kind != "b":
            step = casts.step_of_cast(x)
            x = chooser.before_step(step, x) if step is np.trunc else x
        result = Traced(self.trace, casts.as_integers(x, dtype), is_constant=True)
        result.slots = self.slots
        self.trace.record(result, ())
        return result

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def item(self) -> Any:
        return np.asarray(self).item()

    # NumPy's hooks

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in PRIMITIVES:
            return PRIMITIVES[function](*args, **options)
        return _on_constants(function, name_of(function), args, options)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = f"np.{ufunc.__name__}.{method}".removesuffix(".__call__")
        (out, *_), where = options.pop("out", (None,)), options.pop("where", True)
        if method in UFUNC_METHODS and where is True:
            y = UFUNC_METHODS[method](ufunc, *args, **options)
        elif (key := ufunc if method == "__call__" else (ufunc, method)) in PRIMITIVES:
            y = PRIMITIVES[key](*args, **options)
        elif method == "__call__" and ufunc.nout == 1 and ufunc.signature is None:
            y = _elementwise(ufunc, args)
        else:
            y = _on_constants(getattr(ufunc, method), name, args, options)
        if out is None:
            return y
        y = y if where is True else np.where(where, y, out)
        if not isinstance(out, Traced):  # `total += x` binds the name to what is returned
            return y
        out._become(
            y if y.shape == out.shape else y.moved(partial(np.broadcast_to, shape=out.shape))
        )
        return out


def traced_among(*arrays: Any) -> list[Traced]:
    return [x for x in arrays if isinstance(x, Traced)]


def as_floats(*arrays: Any) -> list[Any]:
    """The numbers of the operands of one floating-point operation."""
    traced = traced_among(*arrays)
    is_constant = all(x.is_constant for x in traced)
    return [traced[0].trace.as_float(numbers_of(x), is_constant) for x in arrays]


def numbers_of(x: Any) -> Any:
    return x.numbers if isinstance(x, Traced) else x


def have_slots(*arrays: Any) -> bool:
    has_some = any(x.slots is not None for x in traced_among(*arrays))
    return has_some and all(dtype_of(x).kind in "iu" for x in arrays)


def slots_of(x: Any) -> np.ndarray:
    slots = x.slots if isinstance(x, Traced) else None
    return np.zeros(np.shape(x), int) if slots is None else slots


def result_of(y: Any, *operands: tuple[Any, Gradient], work: float | None = None) -> Traced:
    """Record an operation. Each operand comes with the function that gives its gradient."""
    traced = [(x, gradient) for x, gradient in operands if isinstance(x, Traced)]
    trace, y = traced[0][0].trace, y if isinstance(y, DuckArray) else np.asarray(y)
    sources = [(x.node, gradient) for x, gradient in traced] if y.dtype.kind == "f" else []
    result = Traced(trace, y, all(x.is_constant for x, _ in traced), trace.record(y, sources, work))
    result.after_a_maximum = any(x.after_a_maximum for x, _ in traced)
    return result


def afford_broadcast(*arrays: Any) -> None:
    if (trace := traced_among(*arrays)[0].trace).budget is not None:
        trace.afford(np.broadcast(*plain(arrays)).size)


def _note_constants(ufunc: Any, args: tuple[Any, ...]) -> None:
    """Note a number that an array of positions meets, as in i - j < 1024."""
    for x in traced_among(*args):
        if x.trace.budget is not None and x.is_constant and x.ndim and ufunc is not np.multiply:
            for number in plain(args):
                is_whole = x.dtype.kind in "iu" and dtype_of(number).kind in "iu"
                if np.ndim(number) == 0 and (is_whole or ufunc in COMPARISONS):
                    x.trace.note_constant(np.asarray(number)[()], x.shape)


def _chosen(ufunc: Any, args: tuple[Any, ...], operands: list[Any]) -> Any:
    """The operands of a step or an inequality, moved to the side that a Chooser takes."""
    chooser = traced_among(*args)[0].trace.chooser
    if not (chooser and all(isinstance(x, Tracked) and x.dtype.kind == "f" for x in operands)):
        return operands
    if ufunc in _STEPS:
        return [chooser.before_step(ufunc, *operands)]
    return chooser.before_comparison(*operands) if ufunc in _INEQUALITIES else operands


def _compared(ufunc: Any, args: tuple[Any, ...]) -> Any:
    """The operands of a comparison. A tie is a kink only if one of them has a gradient."""
    operands = _chosen(ufunc, args, as_floats(*args))
    if any(x.node and not x.node.is_flat for x in traced_among(*args)):
        return operands
    return [
        Tracked(replace(x.tracker, ties_in_doubt=False), *x.pair)
        if isinstance(x, Tracked) and x.tracker.ties_in_doubt
        else x
        for x in operands
    ]


def _in_any_order(y: Tracked, args: tuple[Any, ...]) -> tuple[Tracked, tuple[np.ndarray, ...]]:
    """A kernel may take a - b + c as a + c - b, whose first sum is rounded at the size of a or c.

    Returns y with that error if it goes on from another sum, and the terms for the next one. A term
    that is broadcast ends the chain: a row's maximum or mean is subtracted first for a reason.
    """
    arrays = traced_among(*args)
    if len(arrays) < 2 or any(x.shape != y.shape for x in arrays):
        return y, ()
    terms = tuple(term for x in arrays for term in x.terms or (x.value,))
    if len(terms) == 2:
        return y, terms
    largest = reduce(np.fmax, (np.where(np.isfinite(term), np.abs(term), 0) for term in terms))
    error = np.hypot(y.error, rounding(largest, y.tracker.precision.compute))
    return Tracked(y.tracker, *exact_if_not_finite(y.value, error)), (largest, largest)


def _exp_of_shifted_logits(x: Tracked) -> Any:
    """The convention "tails" is for activations, and would be ruinous in a softmax.

    An absolute error in each of 100,000 tiny probabilities would add up to more than most faults.
    All that it allows here is a backward pass that starts from the stored probabilities.
    """
    tracker = x.tracker
    if not tracker.absolute_tails:
        return np.exp(x)
    y = Tracked(tracker, *elementwise(replace(tracker, absolute_tails=False), np.exp, x.pair))
    if not tracker.from_stored_output:
        return y
    return Tracked(tracker, y.value, y.error + rounding(y.value, tracker.precision.storage))


def _elementwise(ufunc: Any, args: tuple[Any, ...]) -> Any:
    afford_broadcast(*args)
    _note_constants(ufunc, args)
    name, kind = ufunc.__name__, result_kind(ufunc, args)
    if kind == "c":
        return _on_constants(ufunc, "complex numbers", args, {})
    if kind != "f":  # a comparison, or arithmetic on integers
        has_floats = any(dtype_of(x).kind == "f" for x in args)
        y = ufunc(*(_compared(ufunc, args) if has_floats else map(numbers_of, args)))
        return result_of(y, *((x, np.copy) for x in args))

    # A Python number stays one, so that multiplying by 1 is seen to round nothing.
    arrays = iter(as_floats(*(x for x in args if not isinstance(x, int | float))))
    operands = [x if isinstance(x, int | float) else next(arrays) for x in args]
    if ufunc is np.exp and args[0].after_a_maximum and isinstance(operands[0], Tracked):
        y = _exp_of_shifted_logits(operands[0])
    else:
        y = ufunc(*_chosen(ufunc, args, operands))
    terms: tuple[np.ndarray, ...] = ()
    if ufunc in (np.add, np.subtract) and isinstance(y, Tracked):
        y, terms = _in_any_order(y, args)

    def gradient(position: int, g: Any) -> Any:
        if name not in derivatives.ELEMENTWISE:
            raise TypeError(
                f"refnet does not know the derivative of {name}. Give the Op a backward="
            )
        return derivatives.of_elementwise(name, position, g, y, operands)

    result = result_of(y, *((x, partial(gradient, i)) for i, x in enumerate(args)))
    result.terms = terms
    if ufunc in _STEPS and result.node:
        result.node.is_flat = True
    return result


def _on_constants(function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
    """Any function at all can be applied to constants. Its result is taken as exact."""

    def bare(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(bare, x))
        if isinstance(x, Traced) and not x.is_constant and x.dtype.kind == "f":
            raise UnknownFunction(name)
        return plain(x)

    return function(*bare(args), **{key: bare(value) for key, value in options.items()})


def decomposed(function: Any, *args: Any, **options: Any) -> Any:
    try:
        return DECOMPOSITIONS[function](*args, **options)
    except UnknownFunction as error:
        return _on_constants(function, error.name, args, options)
