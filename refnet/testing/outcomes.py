"""Judging what a candidate gave for one case, however it was obtained."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from refnet.testing import masks
from refnet.testing.cases import Case
from refnet.testing.comparison import Comparison, failure, judge, worst_of_blocks
from refnet.testing.conventions import Trial, conventions_followed
from refnet.testing.passes import Results, is_gradient
from refnet.testing.precision import Precision
from refnet.testing.reference import Expected, Reference, reference

COPIES_AT_ONCE = 128  # of the expected rows of a huge case


@dataclass(frozen=True)
class Outcome:
    case: Case
    comparisons: tuple[Comparison, ...]
    conventions: tuple[str, ...] = ()  # under which the comparisons that failed would pass

    @property
    def worst(self) -> Comparison:
        """The output, if that is wrong, since wrong gradients usually follow from it."""
        failed = [c for c in self.comparisons if c.verdict == "FAILED"]
        return failed[0] if failed else max(self.comparisons, key=lambda c: (not c.ok, c.ratio))

    @property
    def verdict(self) -> str:
        """One of ok, FAILED, inconclusive and convention."""
        return "convention" if self.conventions else self.worst.verdict


def expected_of(case: Case, precision: Precision, backward: bool = True) -> Reference:
    dy = case.dy if backward else None
    if case.layer == "dropout":
        return masks.expected_if_kept(case, dy, precision)
    return reference(case.build(), case.inputs, dy, precision)


def judge_case(
    case: Case, precision: Precision, expected: Reference, got: Results, faults: list[Comparison]
) -> Outcome:
    """`faults` are what went wrong in obtaining the results, and explain those that are absent."""
    got = dict(got)
    for name in [name for name in expected if name in got]:
        shape = expected[name].value.shape
        shape = shape if case.repeats == 1 else (case.repeats * shape[0], *shape[1:])
        if got[name].shape != shape:
            faults = [*faults, failure(name, f"has shape {got.pop(name).shape}; expected {shape}")]
        elif got[name].dtype.name != case.dtype.name:
            faults = [*faults, failure(name, f"has dtype {got[name].dtype}; expected {case.dtype}")]
    got = {name: got[name] for name in expected if name in got}

    def against(wanted: Reference) -> tuple[Comparison, ...]:
        return tuple(_judge_copies(name, got[name], wanted[name], case.repeats) for name in got)

    if case.layer == "dropout":
        return Outcome(case, (*faults, *masks.judge_properties(case, expected, got)))
    comparisons = against(expected)
    if faults or case.repeats > 1 or all(c.verdict != "FAILED" for c in comparisons):
        return Outcome(case, (*faults, *comparisons))
    dy = case.dy if any(map(is_gradient, got)) else None
    trial = Trial(case.build(), case.inputs, dy, precision, got)
    conventions, remaining = conventions_followed(trial, expected, against)
    return Outcome(case, comparisons if conventions else remaining, conventions)


def _judge_copies(name: str, got: np.ndarray, expected: Expected, copies: int) -> Comparison:
    if copies == 1:
        return judge(name, got, expected)
    value, allowed = (np.concatenate([array] * COPIES_AT_ONCE) for array in expected[:2])

    def blocks() -> Iterator[tuple[int, Comparison]]:
        for start in range(0, len(got), len(value)):
            part = got[start : start + len(value)]
            yield start, judge(name, part, Expected(value[: len(part)], allowed[: len(part)]))

    return worst_of_blocks(blocks())


def held_to_one_rule(outcomes: list[Outcome]) -> tuple[Outcome, ...]:
    """A maximum may skip NaN or pass it on, but not each by turns: that is a fault."""
    with_nan = [o for o in outcomes if (o.case.layer, o.case.kind) == ("reduction", "nan")]
    if all(outcome.conventions for outcome in with_nan):
        return tuple(outcomes)
    return tuple(replace(o, conventions=()) if o in with_nan else o for o in outcomes)
