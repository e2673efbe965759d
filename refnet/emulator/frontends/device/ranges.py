"""Sets of bytes, as ranges of addresses: an array with a row for each, of its start and its end."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np


class Strided(NamedTuple):
    """The bytes of an array. Few are ever compared, so their ranges are listed only on demand."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.ctypes.data, array.shape, array.strides, array.itemsize)

    @lru_cache(1024)  # noqa: B019, since it is a small tuple that is kept
    def ranges(self) -> np.ndarray:
        starts, width = np.array([self.start]), self.itemsize
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride == width:  # The elements along this axis follow one another.
                width *= size
            elif stride:
                starts = np.add.outer(stride * np.arange(size), starts).ravel()
        return union([np.stack([starts, starts + width], axis=1)])


class Listed(NamedTuple):
    """Ranges in a form that can be hashed."""

    data: bytes

    @classmethod
    def of(cls, ranges: np.ndarray) -> Self:
        return cls(ranges.astype(np.int64).tobytes())

    def ranges(self) -> np.ndarray:
        return np.frombuffer(self.data, np.int64).reshape(-1, 2)


def union(sets: list[np.ndarray]) -> np.ndarray:
    """The same bytes, as ranges that are in order and do not touch one another."""
    ranges = np.concatenate([np.empty((0, 2), np.int64), *sets])
    starts, ends = np.sort(ranges, axis=0).T
    is_gap = starts[1:] > ends[:-1]
    return np.stack([np.r_[starts[:1], starts[1:][is_gap]], np.r_[ends[:-1][is_gap], ends[-1:]]], 1)


def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The bytes that are in `a` and not in `b`. Each must be as `union` leaves it."""
    edges = np.unique(np.concatenate([a, b]))
    # A byte is in a set if an odd number of the set's edges are at or before it.
    in_a, in_b = (np.searchsorted(own.ravel(), edges[:-1], side="right") % 2 for own in (a, b))
    return np.stack([edges[:-1], edges[1:]], axis=1)[in_a > in_b]


def rounded_out(ranges: np.ndarray, unit: int) -> np.ndarray:
    """All the units, such as pages, that have any of these bytes."""
    return union([(ranges + np.array([0, unit - 1])) // unit * unit])


def rounded_in(ranges: np.ndarray, unit: int) -> np.ndarray:
    """The units that have only these bytes."""
    rounded = (ranges + np.array([unit - 1, 0])) // unit * unit
    return rounded[rounded[:, 0] < rounded[:, 1]]


def first_overlap(a: np.ndarray, b: np.ndarray) -> tuple[int, int] | None:
    """The first range that is in both. Each must be as `union` leaves it."""
    following = np.searchsorted(b[:, 1], a[:, 0], side="right")  # the first of b that ends later
    a, b = a[following < len(b)], b[following[following < len(b)]]
    starts, ends = np.maximum(a[:, 0], b[:, 0]), np.minimum(a[:, 1], b[:, 1])
    return next(((int(starts[i]), int(ends[i])) for i in np.flatnonzero(starts < ends)), None)
