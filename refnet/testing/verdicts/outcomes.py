"""Judging what a candidate gave for one case, however it was obtained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from refnet.testing.cases.case import Case
from refnet.testing.cases.kinds import ORDINARY
from refnet.testing.conventions import CandidateRun, Convention
from refnet.testing.known_bugs import WrongResult
from refnet.testing.numerics.passes import Results, is_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.operators import spec_of
from refnet.testing.verdicts import masks
from refnet.testing.verdicts.bias import find_bias
from refnet.testing.verdicts.comparison import (
    Cause,
    Comparison,
    Verdict,
    judge,
    with_useless_tolerances_marked,
    worst_of_blocks,
)
from refnet.testing.verdicts.expected import expected_of_case, expected_of_layer, options_of
from refnet.testing.verdicts.judgement import judge_with_conventions
from refnet.testing.verdicts.location import within_the_tensor
from refnet.testing.verdicts.outputs import in_expected_form

COPIES_AT_ONCE = 128  # of the expected rows of a huge case
MOST_KEPT = 2**17  # a wrong result of more elements is not tested for known bugs


@dataclass(frozen=True)
class Outcome:
    case: Case
    comparisons: tuple[Comparison, ...]
    followed: tuple[Convention, ...] = ()  # under which the comparisons that failed would pass
    location: str = ""  # of the wrong elements in the first tensor that failed
    wrong_result: WrongResult | None = field(default=None, repr=False, compare=False)
    # For a failure, the function that judges the same results by another arithmetic.
    judge_by: Callable[[Precision], "Outcome"] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def conventions(self) -> tuple[str, ...]:
        return tuple(convention.name for convention in self.followed)

    @property
    def worst(self) -> Comparison:
        """The output, if that is wrong, since wrong gradients usually follow from it."""
        failed = [c for c in self.comparisons if c.verdict is Verdict.FAILED]
        return failed[0] if failed else max(self.comparisons, key=lambda c: (not c.ok, c.ratio))

    @property
    def is_kernel_fault(self) -> bool:
        return self.worst.cause is Cause.KERNEL_FAULT

    @property
    def proves_little(self) -> bool:
        """Whether zeros would have passed for the first result."""
        return self.comparisons[0].cause is Cause.TOO_WIDE

    @property
    def verdict(self) -> Verdict:
        """One of ok, FAILED, inconclusive and convention."""
        return Verdict.CONVENTION if self.followed else self.worst.verdict


def judge_case(
    case: Case,
    precision: Precision,
    expected: Reference,
    got: Results,
    faults: list[Comparison],
    *,
    any_wider: bool = False,
) -> Outcome:
    """`faults` are what went wrong in obtaining the results, and explain those that are absent.

    With `any_wider`, a result may have any wider type, whatever the layer's spec says.
    """

    def judge_by(other: Precision) -> Outcome:
        found = expected_of_case(case, other, backward=any(map(is_gradient, expected)))
        return judge_case(
            case, other, {n: found[n] for n in expected}, got, [], any_wider=any_wider
        )

    described = spec_of(case.layer).outputs
    described = described._replace(any_wider=any_wider or described.any_wider)
    got, misshapen = in_expected_form(got, expected, precision, described, case.repeats)
    faults = [*faults, *misshapen]

    def against(wanted: Reference) -> tuple[Comparison, ...]:
        if case.repeats > 1:
            return tuple(_judge_copies(name, got[name], wanted[name], case.repeats) for name in got)
        return judge_results(got, wanted, precision, unbiased=case.kind in ORDINARY)

    if case.seed is not None:
        expected = masks.expected_with_mask(expected, got)
        outcome = Outcome(case, (*faults, *against(expected), *masks.judge_mask(case, got)))
    elif faults or case.repeats > 1:
        outcome = Outcome(case, (*faults, *against(expected)))
    else:
        dy = case.dy if any(map(is_gradient, got)) else None
        run = CandidateRun(
            case.build,
            case.inputs,
            dy,
            precision,
            got,
            case.outputs,
            partial(expected_of_layer, **options_of(case)),
        )
        judgement = judge_with_conventions(run, expected, against)
        outcome = Outcome(case, judgement.strict, judgement.conventions)
        expected = judgement.expected

    if outcome.verdict is not Verdict.FAILED or outcome.worst.index is None or case.repeats > 1:
        return outcome
    name = outcome.worst.name
    result, wanted = got[name], expected[name].for_result(got[name], precision)
    failed = WrongResult(case, precision, name, result, wanted, expected_of_case)
    return _with_evidence(replace(outcome, judge_by=None if faults else judge_by), failed)


def _with_evidence(outcome: Outcome, failed: WrongResult) -> Outcome:
    """Note where the wrong elements lie, and keep them for the hints unless there are too many."""
    if failed.result.size > 1:
        where = within_the_tensor(failed.wrong, failed.result, failed.expected.value)
        outcome = replace(outcome, location=f"{failed.name}: {where}")
    is_small = max(outcome.case.size, failed.result.size) <= MOST_KEPT
    return replace(outcome, wrong_result=failed) if is_small else outcome


def judge_results(
    got: Results, expected: Reference, precision: Precision, unbiased: bool
) -> tuple[Comparison, ...]:
    """Each result element by element and then, if its errors must be `unbiased`, as a whole."""

    def judged(name: str) -> Comparison:
        wanted = expected[name].for_result(got[name], precision)
        worst = judge(name, got[name], wanted)
        if unbiased and worst.ok and not wanted.is_stated:
            return find_bias(name, got[name], wanted, precision) or worst
        return worst

    return tuple(map(judged, got))


def _judge_copies(name: str, got: np.ndarray, expected: Expected, copies: int) -> Comparison:
    if copies == 1:
        return judge(name, got, expected)
    value, allowed = (np.concatenate([array] * COPIES_AT_ONCE) for array in expected[:2])

    def blocks() -> Iterator[tuple[int, Comparison]]:
        for start in range(0, len(got), len(value)):
            part = got[start : start + len(value)]
            yield start, judge(name, part, Expected(value[: len(part)], allowed[: len(part)]))

    return worst_of_blocks(blocks())


def with_useless_tolerances(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Mark the results as inconclusive for which zeros would pass in most of the cases."""
    marked = with_useless_tolerances_marked([outcome.comparisons for outcome in outcomes])
    return [replace(o, comparisons=new) for o, new in zip(outcomes, marked, strict=True)]


def with_consistent_conventions(outcomes: list[Outcome]) -> tuple[Outcome, ...]:
    """Stop excusing a convention that must hold in all the cases of a kind, and holds in only some.

    A maximum may skip NaN or pass it on, but one that does each by turns is wrong.
    """
    conventions = spec_of(outcomes[0].case.layer).conventions if outcomes else ()
    for kind in (c.all_or_none_of for c in conventions if c.all_or_none_of):
        if not all(outcome.followed for outcome in outcomes if outcome.case.kind == kind):
            outcomes = [replace(o, followed=()) if o.case.kind == kind else o for o in outcomes]
    return tuple(outcomes)
