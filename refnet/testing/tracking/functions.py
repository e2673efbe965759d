"""The NumPy functions that a Tracked array accepts, beside every element-wise ufunc and `@`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.tracking import rules
from refnet.testing.tracking.array import FUNCTIONS, Tracked, UnknownFunction, plain, track
from refnet.testing.tracking.rules import Tracker


def _stands_for(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The rule is called with the NumPy function, the tracker, and then NumPy's own arguments."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update({function: partial(rule, function) for function in functions})
        return rule

    return register


@_stands_for(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.copy)
@_stands_for(np.transpose, np.swapaxes, np.moveaxis, np.flip, np.roll, np.repeat, np.tile)
@_stands_for(np.take, np.take_along_axis, np.tril, np.triu)
def _move(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(x, Tracked):
        return function(x, *plain(args), **options)
    return x.moved(lambda array: function(array, *plain(args), **options))


@_stands_for(np.concatenate, np.stack, np.hstack, np.vstack)
def _join(function: Any, tracker: Tracker, parts: Any, *args: Any, **options: Any) -> Tracked:
    values, errors = zip(*(track(tracker, part).pair for part in parts), strict=True)
    return Tracked(tracker, function(values, *args, **options), function(errors, *args, **options))


@_stands_for(np.split, np.array_split)
def _split(function: Any, tracker: Tracker, x: Tracked, *args: Any, **options: Any) -> Any:
    return list(map(partial(Tracked, tracker), *(function(a, *args, **options) for a in x.pair)))


@_stands_for(np.where)
def _where(function: Any, tracker: Tracker, mask: Any, a: Any, b: Any) -> Tracked:
    a, b, mask = track(tracker, a), track(tracker, b), plain(mask)
    return Tracked(tracker, np.where(mask, a.value, b.value), np.where(mask, a.error, b.error))


@_stands_for(np.put_along_axis)
def _put(function: Any, tracker: Tracker, x: Tracked, indices: Any, values: Any, axis: int) -> None:
    x.write(lambda array, part: np.put_along_axis(array, indices, part, axis), values)


@_stands_for(np.zeros_like, np.ones_like, np.empty_like, np.full_like)
def _like(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Any:
    value = function(plain(x), *plain(args), **options)
    if value.dtype.kind != "f":
        return value
    result = Tracked(tracker, value.astype(np.float64, copy=False), np.zeros(value.shape))
    if function is np.full_like:
        result[...] = args[0] if args else options["fill_value"]
    return result


@_stands_for(np.shape, np.ndim, np.size, np.count_nonzero, np.any, np.all, np.argmax, np.argmin)
def _inspect(function: Any, tracker: Tracker, *args: Any, **options: Any) -> Any:
    return function(*plain(args), **options)


@_stands_for(np.max, np.min, np.amax, np.amin)
def _extreme(function: Any, tracker: Tracker, x: Any, *args: Any, **options: Any) -> Tracked:
    x, extreme = track(tracker, x), lambda values: function(values, *args, **options)
    value = extreme(x.value)
    if not x.error.any():
        return Tracked(tracker, value)
    return Tracked(tracker, *rules.settled(value, rules.sensitivity(extreme, x.pair, value)))


@_stands_for(np.sum, np.mean, np.var, np.std)
def _sum(
    function: Any, tracker: Tracker, x: Any, axis: Any = None, keepdims: bool = False, **others: Any
) -> Any:
    ddof = others.pop("ddof", 0)
    if others:
        raise UnknownFunction(f"np.{function.__name__} with {', '.join(others)}")
    x = track(tracker, x)
    if function in (np.var, np.std):
        x = np.square(x - np.mean(x, axis, keepdims=True))
    n = np.prod(x.shape if axis is None else np.take(x.shape, axis))
    add_up = partial(np.sum, axis=axis, keepdims=keepdims)
    total = Tracked(tracker, *rules.summed(tracker, x.pair, add_up, n))
    result = total if function is np.sum else total / (n - ddof)
    return np.sqrt(result) if function is np.std else result


@_stands_for((np.add, "at"))
def _add_at(function: Any, tracker: Tracker, x: Any, index: Any, terms: Any) -> None:
    def add_up(values: Any) -> np.ndarray:
        total = np.zeros(x.shape)
        np.add.at(total, plain(index), values)
        return total

    x += Tracked(tracker, *rules.summed(tracker, track(tracker, terms).pair, add_up, add_up(1)))


@_stands_for(np.clip)
def _clip(
    function: Any, tracker: Tracker, x: Any, a_min: Any = None, a_max: Any = None, **named: Any
) -> Any:
    low, high = named.get("min", a_min), named.get("max", a_max)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@_stands_for(np.dot)
def _dot(function: Any, tracker: Tracker, a: Any, b: Any) -> Any:
    if np.ndim(b) > 2:
        raise UnknownFunction("np.dot with more than two axes")
    return a @ b if np.ndim(a) and np.ndim(b) else a * b
