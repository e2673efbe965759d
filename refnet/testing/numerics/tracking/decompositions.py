"""NumPy's functions in terms of a few primitive ones, as in PyTorch's and JAX's decompositions.

The primitives are the ufuncs, `@`, `where`, `sum`, `cumsum`, `max`, `min` and moving elements. An
array type that can carry errors or gradients through those can carry them through all of these.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refnet.testing.numerics.tracking.duck_array import DuckArray, UnknownFunction, axes_of, plain
from refnet.testing.numerics.tracking.einsum import einsum

Function = Callable[..., Any]

DECOMPOSITIONS: dict[Any, Function] = {np.einsum: einsum}


def _decomposes(*functions: Any) -> Callable[[Function], Function]:
    def register(formula: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(functions, formula))
        return formula

    return register


def _along(x: Any, axis: int, part: Any) -> Any:
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (part,)]


# Statistics. Their `dtype` is ignored, since the precision is stated for the whole check.


@_decomposes(np.mean)
def _mean(
    x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = None
) -> Any:
    if where is not None:
        counts = np.broadcast_to(plain(where), x.shape).sum(axis, keepdims=keepdims)
        return np.sum(np.where(where, x, 0), axis, keepdims=keepdims) / counts
    return np.sum(x, axis, keepdims=keepdims) / math.prod(x.shape[a] for a in axes_of(x, axis))


@_decomposes(np.var)
def _variance(
    x: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    squares = np.square(x - np.mean(x, axis, keepdims=True))
    n = math.prod(x.shape[a] for a in axes_of(x, axis))
    return np.sum(squares, axis, keepdims=keepdims) / (n - ddof)


@_decomposes(np.std)
def _standard_deviation(x: Any, *args: Any, **options: Any) -> Any:
    return np.sqrt(np.var(x, *args, **options))


@_decomposes(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro") or (ord == 2 and len(axes_of(x, axis)) == 1):
        return np.sqrt(np.sum(np.square(x), axis, keepdims=keepdims))
    if len(axes_of(x, axis)) > 1 or ord <= 0:
        raise UnknownFunction(f"np.linalg.norm with ord={ord!r} over these axes")
    if ord == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims)
    return np.sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@_decomposes(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(x, None if ord == 2 else ord, axis, keepdims)


# Reductions and scans by any ufunc


def reduced(ufunc: Any, x: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """`ufunc.reduce`, by combining one half of the elements with the other until one is left."""
    if ufunc in (primitives := {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}):
        return primitives[ufunc](x, axis, keepdims=keepdims)  # type: ignore[operator]
    _check_associative(ufunc, "reduce")
    axes = axes_of(x, axis)
    for a in axes:
        while (n := x.shape[a]) > 1:
            first, second, odd = np.split(x, [n // 2, n - n % 2], a)
            x = np.concatenate([ufunc(first, second), odd], a)
    return x if keepdims else np.squeeze(x, axes)


def accumulated(ufunc: Any, x: Any, axis: Any = 0, dtype: Any = None) -> Any:
    """`ufunc.accumulate`, by the scan of Hillis and Steele (1986), which doubles its reach."""
    if ufunc is np.add:
        return np.cumsum(x, axis)
    _check_associative(ufunc, "accumulate")
    x, axis = (np.ravel(x), 0) if axis is None else (x, axis)
    reach = 1
    while reach < x.shape[axis]:
        done, rest = np.split(x, [reach], axis)
        x = np.concatenate([done, ufunc(_along(x, axis, slice(-reach)), rest)], axis)
        reach *= 2
    return x


def _check_associative(ufunc: Any, method: str) -> None:
    if ufunc.identity is None and ufunc not in (np.maximum, np.minimum):
        raise UnknownFunction(f"np.{ufunc.__name__}.{method}")


def outer(ufunc: Any, a: Any, b: Any) -> Any:
    return ufunc(np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)


UFUNC_METHODS: dict[str, Function] = {"reduce": reduced, "accumulate": accumulated, "outer": outer}


@_decomposes(np.prod)
def _product(x: Any, axis: Any = None, **options: Any) -> Any:
    return reduced(np.multiply, x, axis, **options)


@_decomposes(np.cumprod)
def _cumulative_product(x: Any, axis: Any = None) -> Any:
    return accumulated(np.multiply, x, axis)


# Products


@_decomposes(np.outer)
def _outer_product(a: Any, b: Any) -> Any:
    return outer(np.multiply, np.ravel(a), np.ravel(b))


@_decomposes(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    a = np.moveaxis(a, ours, range(-len(ours), 0))
    b = np.moveaxis(b, theirs, range(len(theirs)))
    terms = math.prod(b.shape[: len(theirs)])
    product = a.reshape(-1, terms) @ b.reshape(terms, -1)
    return product.reshape(a.shape[: a.ndim - len(ours)] + b.shape[len(theirs) :])


@_decomposes(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return _tensordot(a, b, (-1, max(np.ndim(b) - 2, 0)))


@_decomposes(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return _tensordot(a, b, (-1, -1))


@_decomposes(np.vdot)
def _dot_of_all_elements(a: Any, b: Any) -> Any:
    return np.ravel(a) @ np.ravel(b)


@_decomposes(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Any, b: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    return np.sum(a * b, axis, keepdims=keepdims)


@_decomposes(np.trace)
def _trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return np.diagonal(x, offset, axis1, axis2).sum(-1)


# Element by element


@_decomposes(np.clip)
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@_decomposes(np.round, np.around)
def _round(x: Any, decimals: int = 0) -> Any:
    return np.rint(x * 10.0**decimals) / 10.0**decimals


@_decomposes(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    value = plain(x)
    return np.where(np.isfinite(value), x, np.nan_to_num(value, True, nan, posinf, neginf))


# Rearranging


def _pieces(split: Function, x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    indices = split(np.arange(x.shape[axis]), plain(indices_or_sections))
    return [_along(x, axis, slice(i[0], i[-1] + 1) if i.size else slice(0)) for i in indices]


DECOMPOSITIONS |= {split: partial(_pieces, split) for split in (np.split, np.array_split)}


@_decomposes(np.append)
def _append(x: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([x, values], axis)


@_decomposes(np.diff)
def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = _along(x, axis, slice(1, None)) - _along(x, axis, slice(-1))
    return x


@_decomposes(np.sort)
def _sort(x: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x, axis = (np.ravel(x), 0) if axis is None else (x, axis)
    return np.take_along_axis(x, np.argsort(x, axis, kind="stable"), axis)


@_decomposes(np.partition)
def _partition(x: Any, kth: Any, axis: Any = -1) -> Any:
    """The sorted values, in the arrangement that NumPy gives them."""
    x, axis = (np.ravel(x), 0) if axis is None else (x, axis)
    ranks = np.argsort(np.argsort(np.partition(plain(x), kth, axis), axis, kind="stable"), axis)
    return np.take_along_axis(np.sort(x, axis), ranks, axis)


@_decomposes(np.median)
def _median(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    kept = [1 if a in axes else n for a, n in enumerate(x.shape)]
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = np.sort(rows.reshape(*rows.shape[: x.ndim - len(axes)], -1))
    n = rows.shape[-1]
    middle = rows[..., n // 2] if n % 2 else (rows[..., n // 2 - 1] + rows[..., n // 2]) / 2
    middle = np.where(np.isnan(plain(rows)[..., -1]), np.nan, middle)
    return np.reshape(middle, kept) if keepdims else middle


@_decomposes(np.pad)
def _pad(x: DuckArray, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnknownFunction(f"np.pad with mode={mode!r}")
    padded = x.moved(lambda array: np.pad(array, pad_width, mode))
    if not np.any(constant_values):
        return padded
    border = np.pad(np.zeros(x.shape), pad_width, constant_values=constant_values)
    return np.where(np.pad(np.ones(x.shape, bool), pad_width), padded, border)
