"""The NumPy functions that find indices by comparing floats, which a Chooser may have a say in."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refnet.testing.numerics.tracing.array import Traced, as_floats, traced_among
from refnet.testing.numerics.tracing.chooser import Chooser, from_rows
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.rules import MARGIN


def _indices(chooser: Chooser, x: Traced, axis: Any, cuts: Any, sign: int, nan: float) -> Traced:
    """The argsort of sign * x, in which each index knows its slot. NaN counts as `nan`."""
    (keys,) = as_floats(np.ravel(x) if axis is None else x)
    axis = normalize_axis_index(axis or 0, keys.ndim)
    keys = Tracked(keys.tracker, np.where(np.isnan(keys.value), nan, sign * keys.value), keys.error)
    cuts = np.intersect1d(cuts, np.arange(1, keys.shape[axis]))
    ordering = chooser.ordering(keys, axis, cuts)
    indices = Traced(x.trace, from_rows(ordering.order, keys.shape, axis), is_constant=True)
    slots = np.arange(ordering.slots.start, ordering.slots.stop) + 1
    indices.slots = from_rows(slots, keys.shape, axis)
    return indices


def _argsort(chooser: Chooser, a: Traced, axis: Any = -1, *args: Any, **options: Any) -> Traced:
    return _indices(chooser, a, axis, np.arange(_length(a, axis)), 1, np.inf)


def _argpartition(chooser: Chooser, a: Traced, kth: Any, axis: Any = -1, **options: Any) -> Traced:
    kth = np.ravel(kth) % _length(a, axis)
    known = len(chooser.orderings)
    indices = _indices(chooser, a, axis, np.append(kth, kth + 1), 1, np.inf)
    chooser.partitions.update(range(known, len(chooser.orderings)))
    return indices


def _first(sign: int) -> Any:
    def find(chooser: Chooser, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
        first = _indices(chooser, a, axis, [1], sign, -np.inf).moved(lambda x: np.take(x, 0, axis))
        if not keepdims:
            return first
        return np.reshape(first, [1] * a.ndim) if axis is None else np.expand_dims(first, axis)

    return find


def _searchsorted(chooser: Chooser, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    edges, x = as_floats(a, v)
    edges = edges if sorter is None else edges[sorter]

    def found(lean: int) -> Any:
        moved = np.maximum.accumulate(edges.value - lean * MARGIN * edges.error)
        return np.searchsorted(moved, x.value + lean * MARGIN * x.error, side)

    indices = found(chooser.lean(found(-1) != found(1)))
    return Traced(traced_among(a, v)[0].trace, indices, is_constant=True)


def _length(x: Traced, axis: Any) -> int:
    return x.size if axis is None else x.shape[axis]


# Each is called with the Chooser, and then with NumPy's own arguments.
SEARCHES: dict[Any, Any] = {
    np.argsort: _argsort,
    np.argpartition: _argpartition,
    np.argmin: _first(1),
    np.argmax: _first(-1),
    np.searchsorted: _searchsorted,
}
