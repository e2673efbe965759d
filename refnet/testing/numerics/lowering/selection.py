"""Operators that choose elements by their order. Of equal elements they choose the first."""

from functools import partial
from typing import Any

import numpy as np

from refnet.testing.numerics.lowering.table import RULES
from refnet.testing.numerics.tracking.duck_array import plain


def _order(x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    if descending:  # ~x reverses the order of integers of any type, and cannot overflow
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(np.atleast_1d(x), dim, kind="stable")


def _ranked(x: Any, dim: int, ranks: slice, descending: bool = False) -> tuple[Any, Any]:
    """The values and the indices of the elements that have these ranks."""
    x = np.atleast_1d(x)
    indices = _order(x, dim, descending)[(slice(None),) * (dim % x.ndim) + (ranks,)]
    return np.take_along_axis(x, indices, dim), indices


def _sort(x: Any, dim: int, descending: bool, stable: Any = None) -> Any:
    return _ranked(x, dim, slice(None), descending)


def _median(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle, and not their mean as in NumPy."""
    if dim is None:
        return _median(np.ravel(x), 0)[0]
    middle = (x.shape[dim] - 1) // 2
    return _ranked(x, dim, slice(middle, middle + 1))


def _extreme(extreme: Any, position: Any, x: Any, dim: int, keepdim: bool) -> Any:
    x = np.atleast_1d(x)
    return extreme(x, dim, keepdims=keepdim), position(x, dim, keepdims=keepdim)


def _running_extreme(extreme: Any, x: Any, dim: int) -> Any:
    """Of equal elements, PyTorch's scans take the last."""
    values = extreme.accumulate(x, dim)
    positions = np.indices(x.shape, sparse=True)[dim]
    return values, np.maximum.accumulate(np.where(plain(x) == plain(values), positions, 0), dim)


RULES |= {
    "cummax": partial(_running_extreme, np.maximum),
    "cummin": partial(_running_extreme, np.minimum),
    "sort": _sort,
    "argsort": _order,
    "topk": lambda x, k, dim, largest, sorted: _ranked(x, dim, slice(k), largest),
    "kthvalue": lambda x, k, dim, keepdim: _ranked(x, dim, slice(k - 1, k)),
    "median": _median,
    "argmax": lambda x, dim, keepdim: np.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim, keepdim: np.argmin(x, dim, keepdims=keepdim),
    "max": np.max,
    "min": np.min,
    "max.dim": partial(_extreme, np.max, np.argmax),
    "min.dim": partial(_extreme, np.min, np.argmin),
}
# Those for which PyTorch itself may choose another of the equal elements.
SELECTIONS = {"sort", "argsort", "topk", "kthvalue", "median"}


def _search(edges: Any, x: Any, out_int32: bool, right: bool, side: Any, sorter: Any) -> Any:
    edges = edges if sorter is None else np.take_along_axis(edges, sorter, -1)
    side = side or ("right" if right else "left")
    if edges.ndim == 1:
        return np.searchsorted(edges, x, side)
    rows = np.ndindex(edges.shape[:-1])
    return np.stack([np.searchsorted(edges[i], x[i], side) for i in rows]).reshape(x.shape)


RULES["searchsorted"] = _search
RULES["bucketize"] = lambda x, edges, **options: _search(
    edges, x, side=None, sorter=None, **options
)
