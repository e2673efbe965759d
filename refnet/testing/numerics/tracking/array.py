"""An array of (value, error) pairs that NumPy's functions and operators accept."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.testing.numerics.precision import rounded, rounding
from refnet.testing.numerics.tracking import rules
from refnet.testing.numerics.tracking.decompositions import UFUNC_METHODS
from refnet.testing.numerics.tracking.duck_array import (
    DuckArray,
    UnknownFunction,
    name_of,
    plain,
    result_kind,
)
from refnet.testing.numerics.tracking.rules import MARGIN, Pair, Tracker

COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # NumPy's functions, as functions.py defines them


class Tracked(DuckArray):
    """float64 values with their errors, or a mask whose error marks the entries in doubt."""

    known = FUNCTIONS

    def __init__(
        self, tracker: Tracker, value: Any, error: Any = None, stored_as: str = ""
    ) -> None:
        self.tracker, self.value = tracker, np.asarray(value)
        self.stored_as = stored_as  # the dtype to which it has just been rounded, if any
        # Exact arrays, such as the inputs, spend no memory on their errors.
        self.error = _no_error(self.shape) if error is None else np.asarray(error)

    @property
    def pair(self) -> Pair:
        return Pair(self.value, self.error)

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __repr__(self) -> str:
        return f"Tracked({self.value!r}, error={self.error!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        labels = not self.error.any() and np.array_equal(self.value, np.rint(self.value * 1.0))
        self.tracker.lost_track |= not labels
        return np.array(self.value, dtype, copy=copy)

    # Moving elements about moves their errors with them.

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Tracked":
        return Tracked(self.tracker, move(self.value), move(self.error), self.stored_as)

    def __getitem__(self, index: Any) -> "Tracked":
        return self.moved(lambda array: array[plain(index)])

    def __setitem__(self, index: Any, new: Any) -> None:
        self.write(lambda array, part: array.__setitem__(plain(index), part), new)

    def write(self, put: Callable[[np.ndarray, np.ndarray], Any], new: Any) -> None:
        new = track(self.tracker, new)
        if not self.error.flags.writeable:
            self.error = self.error.copy()
        self.stored_as = ""
        put(self.value, new.value)
        put(self.error, new.error)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """The values stay in float64, but a cast to fewer digits adds its rounding to the error."""
        if not is_float_type(np.dtype(dtype)):
            return self.value.astype(dtype)
        if self.dtype == bool:
            return self * 1.0
        return stored(self, np.dtype(dtype)) if dtype != np.float64 else self.copy()

    # NumPy's hooks

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise UnknownFunction(name_of(function))
        return _on_either_side(self.tracker, partial(FUNCTIONS[function], **options), args)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if method in UFUNC_METHODS:
            return UFUNC_METHODS[method](ufunc, *args, **options)
        if (key := ufunc if method == "__call__" else (ufunc, method)) in FUNCTIONS:
            return FUNCTIONS[key](self.tracker, *args, **options)
        if method != "__call__" or ufunc.nout > 1 or (ufunc.signature and ufunc is not np.matmul):
            raise UnknownFunction(f"np.{ufunc.__name__}.{method}".removesuffix(".__call__"))

        result = _on_either_side(self.tracker, partial(_apply, ufunc), args)
        (out,), where = options.get("out", (None,)), plain(options.get("where", True))
        if isinstance(out, Tracked):
            out.write(partial(np.copyto, where=where), result)
        elif out is not None:
            np.copyto(out, np.asarray(result), where=where)
            # `total += x` on an array of plain zeros: the name can be bound to the tracked result.
            return result if where is True else out
        return result if out is None else out


@lru_cache(maxsize=64)
def _no_error(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(0.0, shape)


def track(tracker: Tracker, x: Any) -> Tracked:
    """A constant such as eps has to be rounded to the compute type, too."""
    if isinstance(x, Tracked):
        return x
    return stored(Tracked(tracker, np.asarray(x, np.float64)), tracker.precision.compute)


def stored(x: Tracked, dtype: np.dtype) -> Tracked:
    """x with the error of rounding it to `dtype`, which is 0 where an exact value fits."""
    if x.stored_as == dtype.char:
        return x
    inexact = (rounded(x.value, dtype) != x.value) | (x.error > 0)
    if not inexact.any():
        return x
    error = np.hypot(x.error, rounding(x.value, dtype) * inexact)
    return Tracked(x.tracker, *rules.exact_if_not_finite(x.value, error), dtype.char)


def _apply(ufunc: Any, tracker: Tracker, *args: Any) -> Any:
    if ufunc in COMPARISONS:
        return _compare(ufunc, *(track(tracker, x) for x in args))
    if result_kind(ufunc, args) != "f":
        return ufunc(*plain(args))
    operands = [track(tracker, x) for x in args]
    # A coefficient or divisor that is left at 1 rounds nothing.
    if ufunc in (np.multiply, np.divide) and _is_one(args[1]):
        return operands[0].moved(np.copy)
    if ufunc is np.multiply and _is_one(args[0]):
        return operands[1].moved(np.copy)
    if ufunc is not np.matmul:
        return Tracked(tracker, *rules.elementwise(tracker, ufunc, *(x.pair for x in operands)))
    if tracker.precision.storage.itemsize == 2:  # tensor cores take their operands as stored
        operands = [stored(x, tracker.precision.storage) for x in operands]
    return Tracked(tracker, *rules.product(tracker, *(x.pair for x in operands)))


def _is_one(x: Any) -> bool:
    return isinstance(x, int | float) and x == 1


def _compare(ufunc: Any, a: Tracked, b: Tracked) -> Any:
    mask = ufunc(a.value, b.value)
    if not (a.tracker.ties_in_doubt or a.error.any() or b.error.any()):
        return mask
    in_doubt = np.abs(a.value - b.value) < MARGIN * (a.error + b.error)
    if a.tracker.ties_in_doubt:
        in_doubt |= a.value == b.value
    if ufunc in (np.equal, np.not_equal):  # a maximum is equal to itself, whatever its error
        in_doubt &= a.value != b.value
    return Tracked(a.tracker, mask, in_doubt) if in_doubt.any() else mask


def _on_either_side(tracker: Tracker, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Where a mask is in doubt, as for a ReLU's input within its error of 0, allow both results."""
    masks = [isinstance(x, Tracked) and x.dtype == bool for x in args]
    if not any(masks):
        return function(tracker, *args)

    def with_masks(side: Callable[[Tracked], np.ndarray]) -> Any:
        return function(tracker, *(side(x) if m else x for x, m in zip(args, masks, strict=True)))

    result, other = with_masks(lambda m: m.value), with_masks(lambda m: m.value ^ m.error)
    if np.asarray(plain(result)).dtype == bool:
        return Tracked(tracker, plain(result), plain(result) != plain(other))
    result = track(tracker, result)
    jump = np.fmax(np.abs(plain(other) - result.value), 0)
    # jump / MARGIN would just let the other result pass. It is doubled, because the errors from
    # several jumps may add up in a later step.
    return Tracked(
        tracker, *rules.exact_if_not_finite(result.value, result.error + 2 * jump / MARGIN)
    )
