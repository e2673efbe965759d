"""The result of a check, as a table."""

from dataclasses import dataclass

from refnet._util.tables import Table
from refnet.testing.verdicts.comparison import Comparison, Verdict, worst_verdict

_HEADINGS = ("tensor", "result", "error", "allowed", "at", "got", "expected")


class TableReport:
    """A verdict on several rows, which prints as a table, in a terminal and in a notebook."""

    def _verdicts(self) -> set[Verdict]:
        raise NotImplementedError

    def _table(self) -> Table:
        raise NotImplementedError

    @property
    def ok(self) -> bool:
        """Whether the check passed. An inconclusive one did not."""
        return self.verdict is Verdict.OK

    @property
    def verdict(self) -> Verdict:
        """One of ok, FAILED and, if nothing failed but a pass proves little, inconclusive."""
        return worst_verdict(self._verdicts())

    def assert_ok(self) -> None:
        """Raise an AssertionError with the report, unless it is ok."""
        __tracebackhide__ = True  # for pytest
        if not self.ok:
            raise AssertionError(f"\n{self}")

    def __bool__(self) -> bool:
        raise TypeError("a report has no truth value; use report.ok or report.assert_ok()")

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


@dataclass(frozen=True, repr=False)
class Report(TableReport):
    """The result of a check. It prints as a table, in a terminal and in a notebook."""

    title: str
    comparisons: tuple[Comparison, ...]

    def _verdicts(self) -> set[Verdict]:
        return {comparison.verdict for comparison in self.comparisons}

    def _table(self) -> Table:
        rows = []
        for c in self.comparisons:
            figures: tuple[str, ...] = ("-",) * 5
            if c.index is not None:
                values = (f"{c.got:.9g}", f"{c.expected:.9g}")
                figures = (f"{c.error:.2e}", f"{c.allowed:.2e}", str(list(c.index)), *values)
            rows.append((c.name, c.verdict, *figures))
        problems = [f"{c.name} {c.problem}" for c in self.comparisons if c.problem]
        return Table(f"{self.title}: {self.verdict}", _HEADINGS, rows, problems)
