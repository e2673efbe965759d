"""Comparing arrays element by element, and telling the result."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from refnet._tables import Table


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

    @property
    def ok(self) -> bool:
        return self.ratio <= 1


def failure(name: str, problem: str) -> Comparison:
    return Comparison(name, np.inf, problem=problem)


def compare(name: str, got: ArrayLike, expected: ArrayLike, allowed: ArrayLike) -> Comparison:
    """NaN and the infinities match only themselves, whatever is allowed."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    if got.shape != expected.shape:
        return failure(name, f"has shape {got.shape}; expected {expected.shape}")
    if got.size == 0:
        return Comparison(name, 0.0)

    allowed = np.broadcast_to(allowed, got.shape)
    with np.errstate(all="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        error = np.where(same, 0, np.abs(got - expected))
        ratio = np.where(same, 0, error / allowed)
    ratio = np.where(np.isnan(ratio), np.inf, ratio)

    at = tuple(map(int, np.unravel_index(np.argmax(ratio), ratio.shape)))
    worst = (float(ratio[at]), float(error[at]), float(allowed[at]))
    return Comparison(name, *worst, at, float(got[at]), float(expected[at]))


_HEADINGS = ("tensor", "result", "error", "allowed", "at", "got", "expected")


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. It prints as a table, in a terminal and in a notebook."""

    title: str
    comparisons: tuple[Comparison, ...]

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    def assert_ok(self) -> None:
        __tracebackhide__ = True  # for pytest
        if not self.ok:
            raise AssertionError(f"\n{self}")

    def __bool__(self) -> bool:
        raise TypeError("a report has no truth value; use report.ok or report.assert_ok()")

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        rows = []
        for c in self.comparisons:
            figures: tuple[str, ...] = ("-",) * 5
            if c.index is not None:
                values = (f"{c.got:.9g}", f"{c.expected:.9g}")
                figures = (f"{c.error:.2e}", f"{c.allowed:.2e}", str(list(c.index)), *values)
            rows.append((c.name, "ok" if c.ok else "FAILED", *figures))
        problems = [f"{c.name} {c.problem}" for c in self.comparisons if c.problem]
        return Table(f"{self.title}: {'ok' if self.ok else 'FAILED'}", _HEADINGS, rows, problems)
