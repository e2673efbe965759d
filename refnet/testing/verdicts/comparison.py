"""The one comparison that every check uses: element by element, each with its own tolerance."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto

import numpy as np
from numpy.typing import ArrayLike

from refnet._util.dtypes import is_float_type
from refnet.testing.numerics.distances import distance_between, largest_of, ratio_of
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.numerics.precision import underflow
from refnet.testing.numerics.reference import Expected

CHUNK = 2**16  # elements at a time, so that comparing takes no memory to speak of
TOO_WIDE = "has so wide a tolerance that zeros would pass, so this proves little"


class Verdict(StrEnum):
    """The worst comes first. Each is equal to its word."""

    FAILED = "FAILED"
    INCONCLUSIVE = "inconclusive"
    CONVENTION = "convention"  # of a case that passes once a convention is allowed for
    OK = "ok"

    def __repr__(self) -> str:
        return repr(self.value)


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=list(Verdict).index, default=Verdict.OK)


class Cause(Enum):
    """The kinds of problem that are treated in a way of their own."""

    RAISED = auto()  # The candidate raised an exception.
    OUT_OF_MEMORY = auto()  # That exception was for want of memory.
    KERNEL_FAULT = auto()  # The emulator stopped its kernel, as for a race.
    TOO_WIDE = auto()  # The tolerance is so wide that zeros would pass.


@dataclass(frozen=True)
class Comparison:
    """One tensor's worst element, whose error is the largest fraction of what it is allowed."""

    name: str
    ratio: float  # error / allowed, so that 1 is the limit
    error: float = 0.0
    allowed: float = 0.0
    index: tuple[int, ...] | None = None
    got: float = 0.0
    expected: float = 0.0
    problem: str = ""  # what kept the tensor from being compared, or a caution about the result
    conclusive: bool = True  # False if the tolerance is too wide for a pass to count
    cause: Cause | None = None

    @property
    def ok(self) -> bool:
        """Whether the verdict is "ok". An inconclusive comparison is not."""
        return self.verdict is Verdict.OK

    @property
    def verdict(self) -> Verdict:
        """One of "ok", "FAILED" and "inconclusive"."""
        if self.ratio > 1:
            return Verdict.FAILED
        return Verdict.OK if self.conclusive else Verdict.INCONCLUSIVE

    def __str__(self) -> str:
        if self.index is None:
            return f"{self.name} {self.problem or 'is empty'}"
        place = f"{self.name}{list(self.index) or ''}"
        values = f"is {self.got:.9g}; expected {self.expected:.9g} ± {self.allowed:.2g}"
        return f"{place} {values}" + (f", and {self.problem}" if self.problem else "")


Comparisons = tuple[Comparison, ...]


def failure(name: str, problem: str, cause: Cause | None = None) -> Comparison:
    return Comparison(name, np.inf, problem=problem, cause=cause)


def judge(name: str, got: ArrayLike, expected: Expected) -> Comparison:
    """`compare`, with what the reference knows of its own tolerance."""
    worst = compare(name, got, expected.value, expected.allowed)
    if worst.index is None:
        return worst
    if not worst.ok:
        return replace(worst, problem=expected.caution)
    if expected.inconclusive:
        return replace(worst, problem=expected.inconclusive, conclusive=False)
    # If zeros would fail at the worst element, there is no need to look at the others.
    excludes_zero = worst.allowed < abs(worst.expected)
    if not excludes_zero and _zeros_would_pass(expected, np.asarray(got).dtype):
        return replace(worst, problem=TOO_WIDE, cause=Cause.TOO_WIDE)
    return worst


def _zeros_would_pass(expected: Expected, dtype: np.dtype) -> bool:
    """Whether the tolerance is so wide that zeros would pass, though they are not the answer."""
    size, allowed = np.abs(expected.value.astype(np.float64)), expected.allowed
    floor = 2**8 * underflow(dtype.newbyteorder("=")) if is_float_type(dtype) else 0
    # Below this a value is about to underflow, or is only the reference's own rounding error.
    negligible = np.maximum(1e-6 * np.minimum(allowed, 1), floor)
    # Where a 0 would fail. That includes an expected NaN, unless the tolerance is infinite.
    is_wrong = ~(size <= allowed) & (allowed < np.inf)
    return bool(not is_wrong.any() and np.any((size > negligible) | np.isinf(allowed)))


def with_useless_tolerances_marked(runs: Sequence[Comparisons]) -> list[Comparisons]:
    """A tensor is inconclusive if zeros would pass for it in most of these runs of one layer.

    A few hard cases leave little to judge in any precision. So does one gradient among several in a
    single run, if it is the small difference of large terms.
    """
    seen = Counter(c.name for run in runs for c in run)
    wide = Counter(c.name for run in runs for c in run if c.cause is Cause.TOO_WIDE)
    useless = {name for name in wide if wide[name] > seen[name] / 2}
    if len(runs) == 1 and any(is_gradient(name) and name not in useless for name in seen):
        useless = {name for name in useless if not is_gradient(name)}
    return [
        tuple(
            replace(c, conclusive=False) if c.name in useless and c.cause is Cause.TOO_WIDE else c
            for c in run
        )
        for run in runs
    ]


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

    limit = largest_of(got)
    arrays = (got, expected, np.broadcast_to(allowed, got.shape))
    # `flat` is much slower to slice, but flattening a strided array would copy all of it.
    flat = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in arrays]
    worst = Comparison(name, 0.0)
    for start in range(0, got.size, CHUNK):
        found, wanted, room = (
            x[start : start + CHUNK].astype(np.float64, copy=False) for x in flat
        )
        error = distance_between(found, wanted, limit)
        ratio = ratio_of(error, room)
        at = np.argmax(ratio)
        if ratio[at] > worst.ratio or worst.index is None:
            index = tuple(map(int, np.unravel_index(start + at, got.shape)))
            sizes = (float(ratio[at]), float(error[at]), float(room[at]))
            worst = Comparison(name, *sizes, index, float(found[at]), float(wanted[at]))
    return worst
