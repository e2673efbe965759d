"""What a call's arguments show: the size of its result, and the lengths that it names."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refnet.testing.numerics.tracking.duck_array import is_basic

Shape = tuple[int, ...]


def _elements(shape: Any) -> float:
    return math.prod(map(float, np.ravel(shape)))


def _of_shape(shape: Any, *args: Any, **options: Any) -> float:
    return _elements(shape)


def _of_matrix(N: int, M: int | None = None, *args: Any, **options: Any) -> float:
    return _elements((N, N if M is None else M))


def _of_range(start: Any = 0, stop: Any = None, step: Any = None, *args: Any, **_: Any) -> float:
    return max(float(start if stop is None else stop - start) / float(step or 1), 0)


def _of_repeat(x: np.ndarray, repeats: Any, axis: Any = None) -> float:
    return x.size * float(np.mean(repeats)) if x.size else 0


def _of_take(x: np.ndarray, indices: Any, axis: Any = None, **options: Any) -> float:
    return np.size(indices) * (1 if axis is None else x.size / max(x.shape[axis], 1))


def _of_take_along(x: np.ndarray, indices: Any, axis: Any = -1) -> float:
    if axis is None:
        return np.size(indices)
    sizes = np.maximum(x.shape, indices.shape)
    sizes[axis] = indices.shape[axis]
    return _elements(sizes)


def _of_triangle(x: np.ndarray, k: int = 0) -> float:
    return x.size**2 if x.ndim == 1 else 0


# For each function whose result may be far larger than its arguments, the number of its elements.
RESULT_SIZES: dict[Any, Callable[..., float]] = {
    **dict.fromkeys((np.zeros, np.ones, np.full), _of_shape),
    **dict.fromkeys((np.eye, np.tri), _of_matrix),
    **dict.fromkeys((np.diag, np.tril, np.triu), _of_triangle),
    np.arange: _of_range,
    np.linspace: lambda start, stop, num=50, *args, **options: num * np.broadcast(start, stop).size,
    np.indices: lambda dimensions, dtype=int, sparse=False: 0 if sparse else _elements(dimensions),
    np.repeat: _of_repeat,
    np.tile: lambda x, reps: x.size * _elements(reps),
    np.resize: lambda x, new_shape: _elements(new_shape),
    np.take: _of_take,
    np.take_along_axis: _of_take_along,
}


def indexed_size(x: np.ndarray, index: Any) -> float:
    """The size of x[index], from the result for one element of each array of indices."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [None if is_basic(part) else np.asarray(part) for part in parts]
    if not all(array is None or array.dtype.kind in "iu" for array in arrays):
        return 0  # A mask selects no more than there is.
    one = tuple(p if a is None else a.flat[:1] for p, a in zip(parts, arrays, strict=True))
    shapes = [array.shape for array in arrays if array is not None]
    return np.size(x[one]) * _elements(np.broadcast_shapes(*shapes))


def product_size(a: Shape, b: Shape) -> float:
    columns = b[-1:] if len(b) > 1 else ()
    return _elements((*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns))


def slice_bounds(shape: Shape, index: Any) -> Iterator[tuple[Any, Shape]]:
    """Each bound of a slice in the index, with the length of its axis."""
    parts = index if isinstance(index, tuple) else (index,)
    spans = list(map(_axes_taken, parts))
    axis = 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, slice):
            yield from ((bound, shape[axis : axis + 1]) for bound in (part.start, part.stop))
        axis += len(shape) - sum(spans) if part is Ellipsis else span


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1


# Where these functions take an offset between positions: its place among the arguments, its name.
_OFFSETS: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((np.tril, np.triu), (1, "k")),
    **dict.fromkeys((np.tri, np.eye), (2, "k")),
    np.roll: (1, "shift"),
}


def offsets(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    if function not in _OFFSETS:
        return []
    place, name = _OFFSETS[function]
    return list(np.ravel(args[place] if place < len(args) else options.get(name, 0)))
