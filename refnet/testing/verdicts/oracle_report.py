"""The result of running many cases: a row for each kind, and then the smallest failure in full."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import ml_dtypes
import numpy as np

from refnet._util.tables import Table
from refnet.testing.cases.case import Case
from refnet.testing.conventions import Convention
from refnet.testing.numerics.passes import BACKWARD, FORWARD, is_gradient, named_outputs
from refnet.testing.numerics.precision import Precision
from refnet.testing.operators import is_op
from refnet.testing.verdicts.comparison import TOO_WIDE, Comparison, Verdict, worst_verdict
from refnet.testing.verdicts.diagnosis import Diagnosis, diagnose
from refnet.testing.verdicts.outcomes import Outcome, with_consistent_conventions
from refnet.testing.verdicts.report import Report

# A failing case of up to this many elements is printed in full, and a larger one as a call.
MOST_WRITTEN_OUT = 150
# The report prints this many different faults. `failures` has them all.
MOST_FAULTS = 5


@dataclass(frozen=True, repr=False)
class OracleReport(Report):
    outcomes: tuple[Outcome, ...]
    strict: bool
    blind_spots: tuple[str, ...] = ()  # what no case could show, and what to change so that one can
    left_out: int = 0  # how many large cases were not run, since the candidate is slow

    @classmethod
    def of(
        cls,
        outcomes: Sequence[Outcome],
        precision: Precision,
        strict: bool,
        blind_spots: Iterable[str] = (),
        left_out: int = 0,
    ) -> Self:
        outcomes = with_consistent_conventions(list(outcomes))
        comparisons = tuple(
            replace(comparison, name=f"{outcome.case.name}: {comparison.name}")
            for outcome in outcomes
            if strict or not outcome.followed
            for comparison in outcome.comparisons
        )
        passes = {is_gradient(c.name) for outcome in outcomes for c in outcome.comparisons}
        which = (
            "forward and backward"
            if len(passes) > 1
            else f"{BACKWARD if any(passes) else FORWARD} only"
        )
        title = (
            f"{outcomes[0].case.layer} in {precision.storage}, computing in "
            f"{precision.compute_name}, {which}"
        )
        return cls(title, comparisons, outcomes, strict, tuple(blind_spots), left_out)

    def _verdicts(self) -> set[Verdict]:
        return super()._verdicts() | {Verdict.INCONCLUSIVE for _ in self.blind_spots}

    @property
    def failures(self) -> list[Outcome]:
        """The cases that failed, the smallest first."""
        failed = [o for o in self.outcomes if self._verdict_on(o) is Verdict.FAILED]
        return sorted(failed, key=lambda outcome: outcome.case.size)

    @property
    def conventions(self) -> list[str]:
        """The names of the conventions in which the candidate differs from refnet."""
        return [convention.name for convention in self._followed]

    @property
    def _followed(self) -> list[Convention]:
        return sorted({c for o in self.outcomes for c in o.followed}, key=lambda c: c.name)

    @property
    def hints(self) -> list[str]:
        """The cause, if a test of it holds, and then where the errors lie."""
        return self._diagnosis.hints

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnose(self.outcomes)

    @property
    def reach(self) -> dict[str, int]:
        """How far each size went, in the cases whose tolerances could show a fault."""
        judged = [o.case.sizes for o in self.outcomes if not o.proves_little]
        return {name: max(sizes[name] for sizes in judged) for name in next(iter(judged), ())}

    def _verdict_on(self, outcome: Outcome) -> Verdict:
        return Verdict.FAILED if self.strict and outcome.followed else outcome.verdict

    def _headline(self) -> str:
        if narrower := self._diagnosis.right_for:
            what = "products" if narrower.tf32 else "intermediates"
            return f"{self.title}: {self.verdict}, but right for {narrower.compute_name} {what}"
        if self.left_out and self.ok:
            return f"{self.title}: {self.verdict}, as far as the time allowed"
        return f"{self.title}: {self.verdict}"

    def as_dict(self) -> dict[str, Any]:
        """For JSON, in which NaN and the infinities are the strings "nan", "inf" and "-inf"."""
        cases = [
            {
                "name": outcome.case.name,
                "kind": outcome.case.kind,
                "result": self._verdict_on(outcome).lower(),
                "conventions": list(outcome.conventions),
                "tensors": list(map(_as_dict, outcome.comparisons)),
            }
            for outcome in self.outcomes
        ]
        summary = {"title": self.title, "ok": self.ok, "result": self.verdict.lower()}
        notes = {"hints": self.hints, "conventions": self.conventions, "reach": self.reach}
        return (
            summary
            | notes
            | {"blind_spots": list(self.blind_spots), "left_out": self.left_out, "cases": cases}
        )

    def _table(self) -> Table:
        rows = []
        for kind in dict.fromkeys(outcome.case.kind for outcome in self.outcomes):
            outcomes = [outcome for outcome in self.outcomes if outcome.case.kind == kind]
            verdicts = list(map(self._verdict_on, outcomes))
            worst = worst_verdict(verdicts)
            verdict = str(worst) if worst is Verdict.OK else f"{worst} in {verdicts.count(worst)}"
            ratio = max(c.ratio for outcome in outcomes for c in outcome.comparisons)
            rows.append((kind, str(len(outcomes)), verdict, f"{ratio:.2g}"))

        notes, code = list(self._notes()), []
        if self.failures:
            smallest = self.failures[0]
            notes.append(
                f"{len(self.failures)} of {len(self.outcomes)} cases fail. The smallest is "
                f"{smallest.case.name}, where {smallest.worst}."
            )
            for outcome in _one_of_each_fault(self.failures)[1:MOST_FAULTS]:
                notes.append(f"Another fault shows in {outcome.case.name}, where {outcome.worst}.")
            notes += self.hints
            code = _code_for(smallest)
        headings = ("kind", "cases", "result", "worst error / allowed")
        return Table(self._headline(), headings, rows, notes, code)

    def _notes(self) -> list[str]:
        reach = ", ".join(f"{name} = {n:,}" for name, n in self.reach.items())
        notes = [f"The sizes went up to {reach}."] * bool(reach) + list(self.blind_spots)
        if self.left_out:
            notes.append(
                f"{self.left_out} of the largest cases would have taken too long, and were left "
                "out. To run them, raise time_limit."
            )
        for name, difference, *_ in self._followed:
            shown = [outcome for outcome in self.outcomes if name in outcome.conventions]
            case = min((outcome.case for outcome in shown), key=lambda case: case.size)
            status = "fails, since the check is strict" if self.strict else "is no fault"
            notes.append(f'The convention "{name}" {status}: {difference} ({case}).')
        # A few hard cases have very wide tolerances in any precision, so only many get a note.
        wide = [o for o in self.outcomes if o.proves_little]
        if len(wide) > len(self.outcomes) / 4:
            notes.append(f"In {len(wide)} of {len(self.outcomes)} cases the output {TOO_WIDE}.")
        doubtful = [outcome for outcome in self.outcomes if outcome.verdict is Verdict.INCONCLUSIVE]
        return notes + [f"In {o.case}, {o.worst.name} {o.worst.problem}." for o in doubtful[:1]]


def _one_of_each_fault(failures: list[Outcome]) -> list[Outcome]:
    """The first failure of each fault that the emulator found, and the first of all the others."""
    first: dict[str, Outcome] = {}
    for outcome in failures:
        message = outcome.worst.problem if outcome.is_kernel_fault else ""
        # One fault gives other threads and elements in each case, but the same line numbers.
        first.setdefault(re.sub(r"(:\d+|line \d+)|-?(0x\w+|\d+)", r"\1", message), outcome)
    return list(first.values())


def _as_dict(comparison: Comparison) -> dict[str, Any]:
    found = {"name": comparison.name, "result": comparison.verdict.lower()}
    figures: dict[str, Any] = {"problem": comparison.problem} if comparison.problem else {}
    if comparison.index is not None:
        figures["index"] = list(comparison.index)
        for name in ("got", "expected", "error", "allowed", "ratio"):
            value = getattr(comparison, name)
            figures[name] = value if math.isfinite(value) else str(value)
    return found | figures


def _code_for(outcome: Outcome) -> list[str]:
    """Python that builds the arguments, and a comment with the call that fails."""
    case, backward = outcome.case, is_gradient(outcome.worst.name)
    dy = named_outputs(case.dy if backward else None).values()
    arrays = [x for x in (*case.inputs, *case.params.values(), *dy) if x is not None]
    small = case.repeats * sum(x.size for x in arrays) <= MOST_WRITTEN_OUT
    if small and case.layout == "contiguous" and not case.earlier:
        names = [*(f"x{i or ''}" for i in range(len(case.inputs))), *case.params]
        names = [name.replace(".", "_") for name in names]
        lines = ["import ml_dtypes"] * any(hasattr(ml_dtypes, x.dtype.name) for x in arrays)
        lines += ["import numpy as np", "from numpy import inf, nan", ""]
        lines += [f"{name} = {_literal(x)}" for name, x in zip(names, case.arguments, strict=True)]
        lines += [f"dy = {_literal(case.dy)}"] * backward
    elif not case.listed_with:  # it was read from an export
        return [f"# The case's arrays are the .npy files in the folder {case.name}."]
    else:
        names, lines = ["*case.arguments"], _fetching(case)
        lines += ["dy = case.dy"] * backward
        if case.earlier:
            lines.append("# It is first called with case.earlier.arguments, in the same arrays.")
    names += [f"seed={case.seed}"] * (case.seed is not None)
    call = f"backward(dy, {', '.join(names)})" if backward else f"forward({', '.join(names)})"
    return [*lines, f"# {call}: {outcome.worst}"]


def _literal(x: Any) -> str:
    if x is None or isinstance(x, int):
        return repr(x)
    if isinstance(x, tuple):
        return f"({', '.join(map(_literal, x))},)"
    if hasattr(ml_dtypes, x.dtype.name):
        return f"np.array({x.astype(float).tolist()}, ml_dtypes.{x.dtype})"
    # NumPy writes the fewest digits that give the same bits.
    values = np.array2string(x, sys.maxsize, separator=", ", formatter={"all": str})
    return f"np.array({' '.join(values.split())}, np.{x.dtype})"


def _fetching(case: Case) -> list[str]:
    """Python that gives the case again: from the report, if it depends on a user's function."""
    keywords = {
        key: value for key, value in case.listed_with.items() if value and value != math.inf
    }
    if is_op(case.layer) or any(map(callable, keywords.get("sizes", {}).values())):
        return ["case = report.failures[0].case"]
    keywords |= {"outputs": case.outputs, "huge": case.repeats > 1, "seed": case.draw}
    asked = {name: np.asarray(value).tolist() for name, value in case.asked.items()}
    arguments = [repr(case.layer), repr(case.dtype.name), *[repr(asked)] * bool(asked)]
    arguments += [f"{key}={value!r}" for key, value in keywords.items() if value]
    return [
        "from refnet.testing import list_cases",
        "",
        f"cases = list_cases({', '.join(arguments)})",
        f"case = next(case for case in cases if case.name == {case.name!r})",
    ]
