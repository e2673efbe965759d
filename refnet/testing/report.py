"""Comparing arrays element by element, and telling the result."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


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
    problem: str = ""  # what kept the tensor from being compared at all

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
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self._caption(), *lines, *self._problems()])

    def _repr_html_(self) -> str:
        def tag(name: str, text: str) -> str:
            return f"<{name}>{html.escape(text)}</{name}>"

        rows = [
            f"<tr>{''.join(tag('td' if number else 'th', cell) for cell in row)}</tr>"
            for number, row in enumerate(self._rows())
        ]
        problems = "".join(tag("p", problem) for problem in self._problems())
        return f"<table>{tag('caption', self._caption())}{''.join(rows)}</table>{problems}"

    def _caption(self) -> str:
        return f"{_printable(self.title)}: {'ok' if self.ok else 'FAILED'}"

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for c in self.comparisons:
            figures: tuple[str, ...] = ("-",) * 5
            if c.index is not None:
                values = (f"{c.got:.9g}", f"{c.expected:.9g}")
                figures = (f"{c.error:.2e}", f"{c.allowed:.2e}", str(list(c.index)), *values)
            rows.append((_printable(c.name), "ok" if c.ok else "FAILED", *figures))
        return rows

    def _problems(self) -> list[str]:
        return [_printable(f"{c.name} {c.problem}") for c in self.comparisons if c.problem]


def _printable(text: Any) -> str:
    """Names come from users' layers, and must not move a terminal's cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
