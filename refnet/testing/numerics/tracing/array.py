"""The array that a user's formula sees. It wraps the numbers, and records what is done to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.testing.numerics.tracing import derivatives
from refnet.testing.numerics.tracing.trace import Moved, Node, Trace
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.decompositions import DECOMPOSITIONS, UFUNC_METHODS
from refnet.testing.numerics.tracking.duck_array import (
    DuckArray,
    UnknownFunction,
    name_of,
    plain,
    result_kind,
)

PRIMITIVES: dict[Any, Callable[..., Any]] = {}  # as primitives.py defines them

# From the gradient of a result to the gradient of one of its operands.
Gradient = Callable[[Any], Any]


class LostTrack(UnknownFunction):
    """The data were turned into a plain array, which would drop their errors and their gradient."""


class Traced(DuckArray):
    """`numbers` is a Tracked array or NumPy's. A constant does not depend on any float input.

    No operation changes `numbers` in place, since the backward pass may still need them.
    """

    known = PRIMITIVES

    def __init__(
        self, trace: Trace, numbers: Any, is_constant: bool, node: Node | None = None
    ) -> None:
        self.trace, self.is_constant, self.node = trace, is_constant, node
        self.numbers = numbers if isinstance(numbers, DuckArray) else np.asarray(numbers)

    @property
    def value(self) -> np.ndarray:  # type: ignore[override]
        return plain(self.numbers)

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
        shape, size = self.shape, self.size

        def gradient(g: Any) -> Moved:
            """Moving an array of positions in the same way shows where each element came from."""
            return Moved(g, np.asarray(move(np.arange(1, size + 1).reshape(shape))) - 1)

        return result_of(y, (self, gradient))

    def __getitem__(self, index: Any) -> Any:
        index = plain(index)
        part = self.moved(lambda array: array[index])
        return part.value[()] if part.ndim == 0 and part.dtype.kind in "iu" else part

    def __setitem__(self, index: Any, new: Any) -> None:
        index, shape = plain(index), self.shape
        if self.dtype.kind == "f":
            old_numbers, new_numbers = as_floats(self, new)
        else:
            old_numbers, new_numbers = self.value, plain(new)
        y = old_numbers.copy()
        y[index] = new_numbers
        new_shape = np.shape(plain(new))

        def written() -> np.ndarray:
            """For each element, its position in `new`, or -1."""
            sources = np.full(shape, -1)
            sources[index] = np.arange(np.prod(new_shape, dtype=int)).reshape(new_shape)
            return sources

        self._become(
            result_of(
                y,
                (self, lambda g: np.where(written() < 0, g, 0)),
                (new, lambda g: Moved(g, written())),
            )
        )

    def _become(self, other: "Traced") -> None:
        self.numbers, self.is_constant, self.node = other.numbers, other.is_constant, other.node

    def astype(self, dtype: Any, **options: Any) -> "Traced":
        if not is_float_type(np.dtype(dtype)):
            if np.dtype(dtype).kind not in "biu":
                raise UnknownFunction(f"a cast to {np.dtype(dtype)}")
            return Traced(self.trace, _as_integers(self.numbers, dtype), is_constant=True)
        (x,) = as_floats(self)
        return result_of(x.astype(dtype) if isinstance(x, DuckArray) else x, (self, lambda g: g))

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


def _as_integers(x: Any, dtype: Any) -> Any:
    """A float that is within its error of a step, as in quantisation, may land on either side."""
    integers = plain(x).astype(dtype)
    if not isinstance(x, Tracked) or x.dtype.kind != "f" or integers.dtype == bool:
        return integers
    # A cast truncates. But a sum of whole numbers, as when a zero point is added, is exact in a
    # kernel too, so it cannot fall just short and be truncated to the integer below.
    step: Any = np.rint if np.array_equal(x.value, np.rint(x.value)) else np.trunc
    error = step(x).error
    return Tracked(x.tracker, integers, error) if error.any() else integers


def traced_among(*arrays: Any) -> list[Traced]:
    return [x for x in arrays if isinstance(x, Traced)]


def as_floats(*arrays: Any) -> list[Any]:
    """The numbers of the operands of one floating-point operation."""
    traced = traced_among(*arrays)
    is_constant = all(x.is_constant for x in traced)
    return [traced[0].trace.as_float(numbers_of(x), is_constant) for x in arrays]


def numbers_of(x: Any) -> Any:
    return x.numbers if isinstance(x, Traced) else x


def result_of(y: Any, *operands: tuple[Any, Gradient]) -> Traced:
    """Record an operation. Each operand comes with the function that gives its gradient."""
    traced = [(x, gradient) for x, gradient in operands if isinstance(x, Traced)]
    trace, is_float = traced[0][0].trace, np.asarray(plain(y)).dtype.kind == "f"
    node = trace.record(y, [(x.node, gradient) for x, gradient in traced if is_float])
    return Traced(trace, y, all(x.is_constant for x, _ in traced), node)


def _elementwise(ufunc: Any, args: tuple[Any, ...]) -> Any:
    name, kind = ufunc.__name__, result_kind(ufunc, args)
    if kind == "c":
        return _on_constants(ufunc, "complex numbers", args, {})
    if kind != "f":  # a comparison, or arithmetic on integers
        has_floats = any(np.asarray(plain(x)).dtype.kind == "f" for x in args)
        y = ufunc(*(as_floats(*args) if has_floats else map(numbers_of, args)))
        return result_of(y, *((x, np.copy) for x in args))

    # A Python number stays one, so that multiplying by 1 is seen to round nothing.
    pairs = zip(args, as_floats(*args), strict=True)
    operands = [x if isinstance(x, int | float) else numbers for x, numbers in pairs]
    y = ufunc(*operands)

    def gradient(position: int, g: Any) -> Any:
        if name not in derivatives.ELEMENTWISE:
            raise TypeError(
                f"refnet does not know the derivative of {name}. Give the Op a backward="
            )
        return derivatives.of_elementwise(name, position, g, y, operands)

    return result_of(y, *((x, partial(gradient, i)) for i, x in enumerate(args)))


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
