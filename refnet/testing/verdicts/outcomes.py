"""Judging what a candidate gave for one case, however it was obtained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refnet.testing.cases.case import Case
from refnet.testing.cases.kinds import ORDINARY
from refnet.testing.conventions import CandidateRun
from refnet.testing.known_bugs import WrongResult
from refnet.testing.numerics.passes import Results, is_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.operators import spec_named
from refnet.testing.verdicts import masks
from refnet.testing.verdicts.bias import find_bias
from refnet.testing.verdicts.comparison import (
    KERNEL_FAULT,
    Comparison,
    judge,
    with_useless_tolerances_marked,
    worst_of_blocks,
)
from refnet.testing.verdicts.expected import expected_of_case, expected_of_layer
from refnet.testing.verdicts.judgement import judge_with_conventions
from refnet.testing.verdicts.location import within_the_tensor
from refnet.testing.verdicts.outputs import in_expected_form

COPIES_AT_ONCE = 128  # of the expected rows of a huge case
MOST_KEPT = 2**17  # a wrong result of more elements is not tested for known bugs


@dataclass(frozen=True)
class Outcome:
    case: Case
    comparisons: tuple[Comparison, ...]
    conventions: tuple[str, ...] = ()  # under which the comparisons that failed would pass
    location: str = ""  # of the wrong elements in the first tensor that failed
    wrong_result: WrongResult | None = field(default=None, repr=False, compare=False)

    @property
    def worst(self) -> Comparison:
        """The output, if that is wrong, since wrong gradients usually follow from it."""
        failed = [c for c in self.comparisons if c.verdict == "FAILED"]
        return failed[0] if failed else max(self.comparisons, key=lambda c: (not c.ok, c.ratio))

    @property
    def is_kernel_fault(self) -> bool:
        return self.worst.problem.startswith(KERNEL_FAULT)

    @property
    def verdict(self) -> str:
        """One of ok, FAILED, inconclusive and convention."""
        return "convention" if self.conventions else self.worst.verdict


def judge_case(
    case: Case,
    precision: Precision,
    expected: Reference,
    got: Results,
    faults: list[Comparison],
    *,
    any_wider_result: bool = False,
) -> Outcome:
    """`faults` are what went wrong in obtaining the results, and explain those that are absent.

    With `any_wider_result`, a result may have any wider type, whatever the layer's spec says.
    """
    spec = spec_named(case.layer)
    if any_wider_result:
        spec = replace(spec, any_wider_result=True)
    got, misshapen = in_expected_form(got, expected, precision, spec, case.repeats)
    faults = [*faults, *misshapen]

    def against(wanted: Reference) -> tuple[Comparison, ...]:
        if case.repeats > 1:
            return tuple(_judge_copies(name, got[name], wanted[name], case.repeats) for name in got)
        return judge_results(got, wanted, precision, unbiased=case.kind in ORDINARY)

    if spec.draws_mask:
        expected = masks.expected_with_mask(expected, got)
        outcome = Outcome(case, (*faults, *against(expected), *masks.judge_mask(case, got)))
    elif faults or case.repeats > 1:
        outcome = Outcome(case, (*faults, *against(expected)))
    else:
        dy = case.dy if any(map(is_gradient, got)) else None
        run = CandidateRun(
            case.build, case.inputs, dy, precision, got, case.outputs, expected_of_layer
        )
        judgement = judge_with_conventions(run, expected, against)
        outcome = Outcome(case, judgement.strict, judgement.conventions)
        expected = judgement.expected

    if outcome.verdict != "FAILED" or outcome.worst.index is None or case.repeats > 1:
        return outcome
    name = outcome.worst.name
    result, wanted = got[name], expected[name].for_result(got[name], precision)
    failed = WrongResult(case, precision, name, result, wanted, expected_of_case)
    return _with_evidence(outcome, failed)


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
    conventions = spec_named(outcomes[0].case.layer).conventions if outcomes else ()
    for kind in (c.all_or_none_of for c in conventions if c.all_or_none_of):
        if not all(outcome.conventions for outcome in outcomes if outcome.case.kind == kind):
            outcomes = [replace(o, conventions=()) if o.case.kind == kind else o for o in outcomes]
    return tuple(outcomes)
