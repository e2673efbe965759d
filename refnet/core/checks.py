"""Checks of options and shapes. A message says what was given, and what was expected."""

import contextlib
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from types import EllipsisType
from typing import Any

import numpy as np

from refnet._util.dtypes import FLOAT_TYPES, as_dtype, is_float_type

Shape = tuple[int, ...]

MAX_WINDOW = 2**16  # for a window's size, stride, padding and dilation


def error_message(owner: object, name: str, got: str, expected: str) -> str:
    """`owner` is the layer, or the function, that was called."""
    return f"{getattr(owner, '__name__', type(owner).__name__)}: {name} {got}; expected {expected}"


def integer(owner: object, name: str, value: Any, least: int | None = None) -> int:
    expected = "an integer" if least is None else f"an integer of at least {least}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(error_message(owner, name, f"is {value!r}", expected))
    if least is not None and value < least:
        raise ValueError(error_message(owner, name, f"is {value}", expected))
    return int(value)


def number(
    owner: object,
    name: str,
    value: Any,
    allowed: Callable[[float], bool] = math.isfinite,
    expected: str = "a finite number",
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(error_message(owner, name, f"is {value!r}", expected))
    try:
        as_float = float(value)
    except OverflowError:  # Python's integers have no largest value.
        raise ValueError(error_message(owner, name, "is too large for a float", expected)) from None
    if not allowed(as_float):
        raise ValueError(error_message(owner, name, f"is {value}", expected))
    return as_float


def not_negative(owner: object, name: str, value: Any) -> float:
    return number(owner, name, value, lambda v: 0 <= v < math.inf, "a finite number, 0 or more")


def fraction(owner: object, name: str, value: Any) -> float:
    return number(owner, name, value, lambda v: 0 <= v < 1, "a number from 0 up to, but not, 1")


def flag(owner: object, name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(error_message(owner, name, f"is {value!r}", "True or False"))
    return bool(value)


def choice(owner: object, name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        expected = f"one of {', '.join(map(repr, choices))}"
        raise ValueError(error_message(owner, name, f"is {value!r}", expected))
    return value


def storage_type(owner: object, value: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if value is not None and is_float_type(dtype := as_dtype(value)) and dtype.isnative:
            return dtype
    *others, last = FLOAT_TYPES
    expected = f"{', '.join(others)} or {last}"
    raise TypeError(error_message(owner, "dtype", f"is {value!r}", expected))


def shape(owner: object, name: str, value: Any) -> Shape:
    if type(value) is tuple and {*map(type, value)} == {int} and min(value) >= 0:
        return value  # the usual case: an array's own shape, which needs no checks
    if not isinstance(value, Iterable):
        raise TypeError(error_message(owner, f"the shape of {name}", f"is {value!r}", "a tuple"))
    return tuple(integer(owner, f"a size of {name}", size, least=0) for size in value)


def shapes_of(*arrays: Any) -> list[Any]:
    return [None if array is None else array.shape for array in arrays]


def matching(owner: object, name: str, value: Any, *pattern: int | str | EllipsisType) -> Shape:
    """A shape that fits the pattern. A name stands for any size, and `...` for any first axes."""
    found = shape(owner, name, value)
    sizes, wanted = found, pattern
    if pattern[:1] == (...,):
        sizes, wanted = found[1 - len(pattern) :], pattern[1:]
    fits = (isinstance(want, str) or want == size for size, want in zip(sizes, wanted, strict=True))
    if len(sizes) != len(wanted) or not all(fits):
        expected = str(pattern).replace("'", "").replace("Ellipsis", "...")
        raise ValueError(error_message(owner, name, f"has shape {found}", expected))
    return found


def counts(owner: object, name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable):
        expected = "the number of classes of each variable, such as (24, 7)"
        raise TypeError(error_message(owner, name, f"is {value!r}", expected))
    return tuple(integer(owner, f"an entry of {name}", count, least=1) for count in value)


def pair(owner: object, name: str, value: Any, least: int) -> tuple[int, int]:
    """A window's size, step or padding as (height, width). One integer stands for both."""
    given = value.tolist() if isinstance(value, np.ndarray) else value
    both = given if isinstance(given, tuple | list) else (given, given)
    if len(both) != 2:
        expected = "an integer, or two: (height, width)"
        raise ValueError(error_message(owner, name, f"is {value!r}", expected))
    height, width = (integer(owner, name, size, least) for size in both)
    if max(height, width) > MAX_WINDOW:
        expected = f"less: the limit is {MAX_WINDOW:,}"
        raise ValueError(error_message(owner, name, f"is {value!r}", expected))
    return height, width


def normalized_shape(owner: object, value: Any) -> Shape:
    given = value if isinstance(value, Iterable) else (value,)
    sizes = tuple(integer(owner, "normalized_shape", size, least=1) for size in given)
    if not sizes:
        raise ValueError(error_message(owner, "normalized_shape", "is ()", "at least one axis"))
    return sizes


def ending_in(owner: object, x: Any, normalized: Shape) -> Shape:
    x = shape(owner, "x", x)
    if x[-len(normalized) :] != normalized:
        expected = f"one that ends in the normalized_shape, {normalized}"
        raise ValueError(error_message(owner, "x", f"has shape {x}", expected))
    return x


def axis_of(owner: object, name: str, axis: int, shape: Shape) -> int:
    """The axis counted from the front. A scalar is taken for a vector of one element."""
    rank = max(len(shape), 1)
    if not -rank <= axis < rank:
        expected = f"{-rank} to {rank - 1} for an input of shape {shape}"
        raise ValueError(error_message(owner, name, f"is {axis}", expected))
    return axis % rank


def fold(shape: Shape, first: int, last: int) -> tuple[int, int, int]:
    """The shape collapsed to (outer, n, inner), where n covers the axes from `first` to `last`.

    It lets one function, on three axes, serve arrays of any rank.
    """
    return (
        math.prod(shape[:first]),
        math.prod(shape[first : last + 1]),
        math.prod(shape[last + 1 :]),
    )


def leading_axes(owner: object, name: str, shape: Shape, axis: int, features: int) -> Shape:
    """The axes before `axis`, given that the others together hold `features` elements."""
    first = axis_of(owner, "axis", axis, shape)
    if (found := math.prod(shape[first:])) != features:
        got = f"has shape {shape}, with {found} features from axis {axis} on"
        raise ValueError(error_message(owner, name, got, str(features)))
    return shape[:first]
