"""A report's hints: the cause, if a test of it holds, and where the errors lie."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refnet._util.progress import with_progress_bar
from refnet.testing.cases.kinds import KINDS, OPTIONAL, ORDINARY
from refnet.testing.known_bugs import GENERAL_BUGS, KnownBug, WrongResult
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.operators import spec_of
from refnet.testing.verdicts.comparison import Cause, Verdict
from refnet.testing.verdicts.expected import NoFormula
from refnet.testing.verdicts.location import among_the_sizes
from refnet.testing.verdicts.outcomes import Outcome

Outcomes = Sequence[Outcome]

SAMPLE = 12  # each known bug is tested on this many failures
MOST = 0.8  # the share of those that it must explain
NEAR = 10  # times the tolerance
GROSS = 0.2  # an error of this share of a tensor's largest value is no rounding error


class Diagnosis(NamedTuple):
    hints: list[str]
    right_for: Precision | None = None  # a narrower arithmetic, by which nothing would fail


def diagnose(outcomes: Outcomes) -> Diagnosis:
    failed = sorted((o for o in outcomes if o.verdict is Verdict.FAILED), key=lambda o: o.case.size)
    if not failed:
        return Diagnosis([])
    if all(outcome.worst.cause is Cause.OUT_OF_MEMORY for outcome in failed):
        hint = "It fails only by running out of memory, so its arithmetic may well be right."
        return Diagnosis([hint])
    passed = [outcome for outcome in outcomes if outcome.verdict is not Verdict.FAILED]
    with np.errstate(all="ignore"):
        cause = _cause([outcome for outcome in failed if not outcome.is_kernel_fault])
        cause = cause or _near_miss(failed)
        if not cause and (narrower := _narrower_that_passes(failed)):
            name = narrower.compute_name
            hint = (
                f"The errors are of the size that {name} arithmetic makes. If that is by design, "
                f'state it: compute="{name}". Any other fault of that size then passes too.'
            )
            return Diagnosis([hint], narrower)
    place = _limitation(failed, passed) or _by_kind_or_size(failed, passed)
    hints = [cause, place, "" if cause else _by_element(failed)]

    wrong = dict.fromkeys(
        c.name for o in failed for c in o.comparisons if c.verdict is Verdict.FAILED
    )
    went_forward = not all(is_gradient(c.name) for o in outcomes for c in o.comparisons)
    if went_forward and all(map(is_gradient, wrong)):
        hints.append(f"The forward pass is right: what fails is {', '.join(wrong)}.")
    return Diagnosis(list(filter(None, hints)))


# Causes


def _cause(failed: Outcomes) -> str:
    results = [outcome.wrong_result for outcome in failed if outcome.wrong_result]
    # Wrong gradients usually follow from a wrong output.
    results = [result for result in results if not is_gradient(result.name)] or results
    # Most of the failures have no wrong values to test, as when the function raised.
    if not results or len(results) < len(failed) / 4:
        return ""
    sample = results[:: -(-len(results) // SAMPLE)]
    spec = spec_of(sample[0].case.layer)
    general = [*GENERAL_BUGS, *_factor(sample)]
    return _best_hint(spec.known_bugs, sample) or _best_hint(general, sample)


def _best_hint(bugs: Iterable[KnownBug], sample: list[WrongResult]) -> str:
    """The hint of the first bug with the fewest exceptions, if it explains most of the sample."""
    hint, limit = "", len(sample) - math.ceil(MOST * len(sample))
    for bug in bugs:
        if limit >= 0 and (exceptions := _exceptions(bug.explains, sample, limit)) <= limit:
            hint, limit = bug.hint, exceptions - 1
    return hint


def _exceptions(test: Callable[[WrongResult], bool], sample: list[WrongResult], limit: int) -> int:
    """How many results fail the test. The count stops once it is past the limit."""
    exceptions = 0
    for result in sample:
        try:
            exceptions += not test(result)
        except (ValueError, TypeError, LookupError):  # a test need not suit every shape and option
            exceptions += 1
        if exceptions > limit:
            break
    return exceptions


def _factor(sample: list[WrongResult]) -> Iterator[KnownBug]:
    factors = [np.median((r.got / r.expected.value)[r.wrong]) for r in sample]
    factor = float(np.median([f for f in factors if np.isfinite(f)] or [0]))

    def explains(failed: WrongResult) -> bool:
        """The factor must also bring the result nearer at the elements that passed."""
        value = failed.expected.value
        before, after = (np.nansum(np.abs(failed.got - c * value)) for c in (1, factor))
        return bool(after <= before / 2) and failed.matches(factor * value)

    # Any one or two numbers are some multiple of the right ones.
    if np.isfinite(factor) and factor and sum(r.wrong.sum() for r in sample) > 2:
        question = "is a factor missing, or wrong?"
        yield KnownBug(f"The result is {factor:.6g} times the right one: {question}", explains)


def _near_miss(failed: Outcomes) -> str:
    """In 32 bits or more, errors this small are far below those of any narrower arithmetic."""
    worst = max(outcome.worst.ratio for outcome in failed)
    if worst > NEAR or failed[0].case.dtype.itemsize < 4:
        return ""
    return (
        f"The worst error is only {worst:.2f} times its tolerance, which is that of the "
        "reference's own steps. Does the kernel take others, which round more?"
    )


def _narrower_that_passes(failed: Outcomes) -> Precision | None:
    """Judge the failures again, by the arithmetic that people use without saying so."""
    example = next((outcome.wrong_result for outcome in failed if outcome.wrong_result), None)
    narrower = example.precision.narrower if example and not example.expected.is_stated else None
    # In a composite those tolerances grow so wide that they would explain any small fault.
    if narrower is None or not example or example.layer._tree().layers:
        return None
    # TF32 uses up to half of its tolerance. A stray rounding to bfloat16 often fits in the rest.
    most, unlike_rounding = 0.5 if narrower.tf32 else 1, 0
    for outcome in with_progress_bar(failed, f"trying compute={narrower.compute_name}"):
        try:
            again = outcome.judge_by(narrower) if outcome.judge_by else outcome
        except NoFormula:
            return None
        if again.verdict is Verdict.FAILED:
            return None
        # A gross error is not explained by a tolerance that is larger still.
        is_gross = again.proves_little or not outcome.worst.error < GROSS * _size_of(outcome)
        unlike_rounding += is_gross or (not again.followed and again.worst.ratio > most)
    return narrower if unlike_rounding <= (1 - MOST) * len(failed) + 0.5 else None


def _size_of(outcome: Outcome) -> float:
    """How large the wrong tensor's values are, if they have been kept."""
    result = outcome.wrong_result
    return float(np.nanmax(np.abs(result.expected.value))) if result else np.inf


# Places


def _all_raise(failed: Outcomes) -> bool:
    """Only code that refuses an input knows its limit. Wrong numbers are a fault on any input.

    So are races and stray accesses, which a GPU would not have refused.
    """
    return all(outcome.worst.cause in (Cause.RAISED, Cause.OUT_OF_MEMORY) for outcome in failed)


def _limitation(failed: Outcomes, passed: Outcomes) -> str:
    for kind, limitation in OPTIONAL.items() if passed else ():
        own = [o.case.kind == kind for o in failed if kind in (o.case.kind, *o.case.tags)]
        # Many kernels take contiguous arrays for granted, and do not check.
        if len(own) == len(failed) and any(own) and (kind == "strided" or _all_raise(failed)):
            return (
                f'It fails only when {KINDS[kind]}. If it takes only {limitation}, skip "{kind}".'
            )
    return ""


def _by_kind_or_size(failed: Outcomes, passed: Outcomes) -> str:
    kinds = list(dict.fromkeys(outcome.case.kind for outcome in failed))
    if not any(o.case.kind in ORDINARY for o in passed) or set(kinds) & set(ORDINARY):
        return _by_size(failed, passed)
    if len(kinds) > 2:
        return f"It passes on ordinary input, and fails on these kinds: {', '.join(kinds)}."
    return f"It fails only when {', or '.join(KINDS[kind] for kind in kinds)}."


def _by_size(failed: Outcomes, passed: Outcomes) -> str:
    # A hard case may pass for its values alone, as when every element is the same.
    ordinary = [o.case.sizes for o in passed if o.case.kind in ORDINARY]
    conditions = among_the_sizes([o.case.sizes for o in failed], ordinary) if ordinary else []
    if not conditions:
        return ""
    hint = f"It fails only when {' and '.join(condition.text for condition in conditions)}."
    if len(conditions) == 1 and _all_raise(failed):
        hint += f" It raises there. If that is a known limit, give sizes={{{conditions[0].rule}}}."
    return hint


def _by_element(failed: Outcomes) -> str:
    located = [outcome for outcome in failed if outcome.location]
    if not located:
        return ""
    # The smallest cases have too few elements to show a pattern.
    shown = max(located, key=lambda o: (o.case.kind in ORDINARY, min(o.case.size, 256)))
    return f"In {shown.case.name}, {shown.location}."
