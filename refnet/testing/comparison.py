"""The one comparison that every check uses: element by element, each with its own tolerance."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from refnet.testing.precision import is_float, largest
from refnet.testing.reference import Expected

CHUNK = 2**16  # elements at a time, so that comparing takes no memory to speak of
TOO_WIDE = "may be all zeros for all that rounding allows, so this says little"


@dataclass(frozen=True)
class Comparison:
    """One tensor's worst element, whose error is the largest share of what it is allowed."""

    name: str
    ratio: float  # error / allowed, so that 1 is the limit
    error: float = 0.0
    allowed: float = 0.0
    index: tuple[int, ...] | None = None
    got: float = 0.0
    expected: float = 0.0
    problem: str = ""  # what kept the tensor from being compared, or a caution about the result
    conclusive: bool = True  # False if the tolerance is too wide for a pass to count

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    @property
    def verdict(self) -> str:
        return "FAILED" if self.ratio > 1 else "ok" if self.conclusive else "inconclusive"

    def __str__(self) -> str:
        if self.index is None:
            return f"{self.name} {self.problem or 'is empty'}"
        place = f"{self.name}{list(self.index) or ''}"
        values = f"is {self.got:.9g}; expected {self.expected:.9g} ± {self.allowed:.2g}"
        return f"{place} {values}" + (f", and {self.problem}" if self.problem else "")


def failure(name: str, problem: str) -> Comparison:
    return Comparison(name, np.inf, problem=problem)


def judge(name: str, got: ArrayLike, expected: Expected) -> Comparison:
    """`compare`, with what the reference knows of its own tolerance."""
    worst = compare(name, got, expected.value, expected.allowed)
    if worst.index is None:
        return worst
    if not worst.ok:
        return replace(worst, problem=expected.caution)
    if expected.inconclusive:
        return replace(worst, problem=expected.inconclusive, conclusive=False)
    if worst.allowed >= abs(worst.expected) > 0 and np.all(abs(expected.value) <= expected.allowed):
        return replace(worst, problem=TOO_WIDE)
    return worst


def worst_of_blocks(blocks: Iterable[tuple[int, Comparison]]) -> Comparison:
    """For a tensor that was judged some rows at a time: each block's first row, and its result."""
    start, worst = max(blocks, key=lambda block: (not block[1].ok, block[1].ratio))
    if not worst.index:
        return worst
    return replace(worst, index=(start + worst.index[0], *worst.index[1:]))


def compare(name: str, got: ArrayLike, expected: ArrayLike, allowed: ArrayLike) -> Comparison:
    """NaN and the infinities match only themselves, or a value too large for `got`'s type."""
    got, expected = np.asarray(got), np.asarray(expected, np.float64)
    if got.shape != expected.shape:
        return failure(name, f"has shape {got.shape}; expected {expected.shape}")

    limit = largest(got.dtype.newbyteorder("=")) if is_float(got) else np.inf
    arrays = (got, expected, np.broadcast_to(allowed, got.shape))
    worst = Comparison(name, 0.0)
    for start in range(0, got.size, CHUNK):
        found, wanted, room = (x.flat[start : start + CHUNK].astype(np.float64) for x in arrays)
        error = _distance(found, wanted, limit)
        with np.errstate(all="ignore"):
            ratio = np.where(error == 0, 0, np.fmin(error / room, np.inf))
        at = np.argmax(ratio)
        if ratio[at] > worst.ratio or worst.index is None:
            index = tuple(map(int, np.unravel_index(start + at, got.shape)))
            sizes = (float(ratio[at]), float(error[at]), float(room[at]))
            worst = Comparison(name, *sizes, index, float(found[at]), float(wanted[at]))
    return worst


def _distance(got: np.ndarray, expected: np.ndarray, limit: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        short_of_overflow = np.maximum(limit - np.sign(got) * expected, 0)
        distance = np.where(np.isinf(got), short_of_overflow, np.abs(got - expected))
    return np.where(same, 0, distance)
