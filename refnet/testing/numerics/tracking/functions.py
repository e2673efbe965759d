"""The primitive NumPy functions on a Tracked array, beside the element-wise ufuncs and `@`."""

from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.tracking import rules
from refnet.testing.numerics.tracking.array import FUNCTIONS, Tracked, track
from refnet.testing.numerics.tracking.decompositions import DECOMPOSITIONS
from refnet.testing.numerics.tracking.duck_array import (
    EXTREMES,
    INSPECTIONS,
    JOINS,
    LIKES,
    MOVES,
    UnknownFunction,
    plain,
    rules_of,
)
from refnet.testing.numerics.tracking.rules import Tracker

# A rule is called with the NumPy function, the tracker, and then NumPy's own arguments.
_implements = rules_of(FUNCTIONS)


@_implements(*DECOMPOSITIONS)
def _decomposed(function: Any, tracker: Tracker, *args: Any, **options: Any) -> Any:
    if not any(isinstance(x, Tracked) for x in args):  # a mask that was in doubt
        return function(*args, **options)
    return DECOMPOSITIONS[function](*args, **options)


@_implements(*MOVES)
def _move(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(x, Tracked):
        return function(x, *plain(args), **options)
    return x.moved(lambda array: function(array, *plain(args), **options))


@_implements(*JOINS)
def _join(function: Any, tracker: Tracker, parts: Any, *args: Any, **options: Any) -> Tracked:
    values, errors = zip(*(track(tracker, part).pair for part in parts), strict=True)
    return Tracked(tracker, function(values, *args, **options), function(errors, *args, **options))


@_implements(np.where)
def _where(function: Any, tracker: Tracker, mask: Any, a: Any, b: Any) -> Tracked:
    a, b, mask = track(tracker, a), track(tracker, b), plain(mask)
    return Tracked(tracker, np.where(mask, a.value, b.value), np.where(mask, a.error, b.error))


@_implements(np.put_along_axis)
def _put(function: Any, tracker: Tracker, x: Tracked, indices: Any, values: Any, axis: int) -> None:
    x.write(lambda array, part: np.put_along_axis(array, indices, part, axis), values)


@_implements(*LIKES)
def _like(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Any:
    value = function(plain(x), *plain(args), **options)
    if value.dtype.kind != "f":
        return value
    result = Tracked(tracker, value.astype(np.float64, copy=False), np.zeros(value.shape))
    if function is np.full_like:
        result[...] = args[0] if args else options["fill_value"]
    return result


@_implements(*INSPECTIONS)
def _inspect(function: Any, tracker: Tracker, *args: Any, **options: Any) -> Any:
    return function(*plain(args), **options)


@_implements(*EXTREMES)
def _extreme(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Tracked:
    x, extreme = track(tracker, x), lambda values: function(values, *args, **options)
    value = extreme(x.value)
    if not x.error.any():
        return Tracked(tracker, value)
    return Tracked(
        tracker, *rules.exact_if_not_finite(value, rules.sensitivity(extreme, x.pair, value))
    )


@_implements(np.sum)
def _sum(
    function: Any, tracker: Tracker, x: Any, axis: Any = None, dtype: Any = None, **options: Any
) -> Tracked:
    if others := options.keys() - {"keepdims"}:
        raise UnknownFunction(f"np.sum with {', '.join(others)}")
    x = track(tracker, x)
    n = np.prod(x.shape if axis is None else np.take(x.shape, axis))
    return Tracked(
        tracker, *rules.summed(tracker, x.pair, partial(np.sum, axis=axis, **options), n)
    )


@_implements(np.cumsum)
def _cumsum(function: Any, tracker: Tracker, x: Any, axis: Any = None, dtype: Any = None) -> Any:
    x, add_up = track(tracker, x), partial(np.cumsum, axis=axis)
    return Tracked(tracker, *rules.summed(tracker, x.pair, add_up, add_up(np.ones(x.shape))))


@_implements((np.add, "at"))
def _add_at(function: Any, tracker: Tracker, x: Any, index: Any, terms: Any) -> None:
    def add_up(values: Any) -> np.ndarray:
        total = np.zeros(x.shape)
        np.add.at(total, plain(index), values)
        return total

    x += Tracked(tracker, *rules.summed(tracker, track(tracker, terms).pair, add_up, add_up(1)))
