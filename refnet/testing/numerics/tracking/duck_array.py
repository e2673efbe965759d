"""What an array type needs in order to stand in for NumPy's, and the functions that only move.

NumPy hands a call to any argument that defines `__array_ufunc__` (NEP 13) or `__array_function__`
(NEP 18). Its documentation calls such a type a duck array.
"""

import math
from collections.abc import Callable, Container
from functools import cache, partial
from operator import methodcaller
from typing import Any, ClassVar, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import sliding_window_view

# Each element of the result is an element of the first argument, or 0.
MOVES: set[Any] = {np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.copy}
MOVES |= {np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.atleast_1d, np.atleast_2d}
MOVES |= {np.flip, np.fliplr, np.flipud, np.rot90, np.roll, np.repeat, np.tile, np.resize}
MOVES |= {np.take, np.take_along_axis, np.delete, np.tril, np.triu, np.diag, np.diagonal}
MOVES |= {sliding_window_view}
# The first argument is a sequence of arrays, and each of their elements is in the result once.
JOINS: set[Any] = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack}
# The result is a size, an index or a truth value, and so has neither an error nor a gradient.
INSPECTIONS: set[Any] = {np.shape, np.ndim, np.size, np.count_nonzero, np.nonzero, np.flatnonzero}
INSPECTIONS |= {np.any, np.all, np.argmax, np.argmin, np.argsort, np.argpartition, np.result_type}
INSPECTIONS |= {np.isneginf, np.isposinf, np.iscomplexobj, np.searchsorted, np.array_equal}
LIKES: set[Any] = {np.zeros_like, np.ones_like, np.empty_like, np.full_like}
EXTREMES: set[Any] = {np.max, np.min, np.amax, np.amin}


class UnknownFunction(TypeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"refnet cannot carry rounding errors through {name}. Write the formula without it, "
            "from arithmetic, sums, products and indexing, or state a tolerance with rtol= and "
            "atol="
        )
        self.name = name


def rules_of(table: dict[Any, Callable[..., Any]]) -> Callable[..., Any]:
    """A decorator that enters a rule in `table`, with the NumPy function as its first argument."""

    def implements(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(rule: Callable[..., Any]) -> Callable[..., Any]:
            table.update({function: partial(rule, function) for function in functions})
            return rule

        return register

    return implements


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np', 1)}.{function.__name__}"


class DuckArray(NDArrayOperatorsMixin):
    """A subclass has `value` and `moved`, and NumPy's two hooks for the functions in `known`."""

    value: np.ndarray
    known: ClassVar[Container[Any]]

    def moved(self, move: Callable[[np.ndarray], Any]) -> Self:
        """The array with its elements rearranged as `move` rearranges a NumPy array's."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name == "itemsize":
            return self.dtype.itemsize
        if name in ("T", "mT", "real"):
            return self.moved(lambda array: getattr(array, name))
        if name in ("reshape", "transpose", "flatten"):  # these differ from their functions
            return lambda *args, **options: self.moved(methodcaller(name, *args, **options))
        if name in ("sort", "resize") or getattr(np, name, None) not in self.known:
            raise UnknownFunction(f"ndarray.{name}")  # those two methods work in place
        return partial(getattr(np, name), self)


def plain(x: Any) -> Any:
    """The bare values of an index, a mask or an option."""
    if isinstance(x, tuple):
        return tuple(map(plain, x))
    return x.value if isinstance(x, DuckArray) else x


def is_basic(index: Any) -> bool:
    """Whether an index has only slices and single positions, and so takes no element twice."""
    if isinstance(index, tuple):
        return all(map(is_basic, index))
    return index is None or index is Ellipsis or isinstance(index, slice | int | np.integer)


def dtype_of(x: Any) -> np.dtype:
    return x.dtype if isinstance(x, DuckArray) else np.asarray(x).dtype


def result_kind(ufunc: Any, args: tuple[Any, ...]) -> str:
    """The kind of the dtype that a ufunc gives for these arguments, such as "f" or "b"."""
    return _result_kind(ufunc, *(None if type(x) is int else dtype_of(x) for x in args))


@cache
def _result_kind(ufunc: Any, *dtypes: np.dtype | None) -> str:
    """None stands for a Python integer, which takes the type of the array that it meets."""
    return ufunc(*(1 if dtype is None else np.ones((1, 1), dtype) for dtype in dtypes)).dtype.kind
