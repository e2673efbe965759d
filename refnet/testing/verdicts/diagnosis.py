"""A report's hints: the cause, if a test of it holds, and where the errors lie."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refnet.testing.cases.kinds import KINDS, OPTIONAL, ORDINARY
from refnet.testing.known_bugs import GENERAL_BUGS, KnownBug, WrongResult
from refnet.testing.numerics.distances import ratios
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.operators import spec_named
from refnet.testing.verdicts.location import among_the_sizes
from refnet.testing.verdicts.outcomes import Outcome

Outcomes = Sequence[Outcome]

SAMPLE = 12  # each known bug is tested on this many failures
MOST = 0.8  # the share of those that it must explain


def hints_for(outcomes: Outcomes) -> list[str]:
    failed = sorted((o for o in outcomes if o.verdict == "FAILED"), key=lambda o: o.case.size)
    if not failed:
        return []
    if all("MemoryError" in outcome.worst.problem for outcome in failed):
        return ["It fails only by running out of memory, so its arithmetic may well be right."]
    passed = [outcome for outcome in outcomes if outcome.verdict != "FAILED"]
    with np.errstate(all="ignore"):
        cause = _cause([outcome for outcome in failed if not outcome.is_kernel_fault])
    place = _limitation(failed, passed) or _by_kind(failed, passed) or _by_size(failed, passed)
    hints = [cause, place, "" if cause else _by_element(failed)]

    wrong = dict.fromkeys(c.name for o in failed for c in o.comparisons if c.verdict == "FAILED")
    if all(map(is_gradient, wrong)):
        hints.append(f"The forward pass is right: what fails is {', '.join(wrong)}.")
    return list(filter(None, hints))


# Causes


def _cause(failed: Outcomes) -> str:
    results = [outcome.wrong_result for outcome in failed if outcome.wrong_result]
    # Wrong gradients usually follow from a wrong output.
    results = [result for result in results if not is_gradient(result.name)] or results
    # Most of the failures have no wrong values to test, as when the function raised.
    if not results or len(results) < len(failed) / 4:
        return ""
    sample = results[:: -(-len(results) // SAMPLE)]
    spec = spec_named(sample[0].case.layer)
    general = [*GENERAL_BUGS, *_factor(sample[-1]), *_narrower(sample[0])]
    return _best_hint(spec.known_bugs, sample) or _best_hint(general, sample)


def _best_hint(bugs: Iterable[KnownBug], sample: list[WrongResult]) -> str:
    """The hint of the first bug with the fewest exceptions, if it explains most of the sample."""
    hint, limit = "", int((1 - MOST) * len(sample))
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


def _factor(example: WrongResult) -> Iterator[KnownBug]:
    factor = float(np.median((example.got / example.expected.value)[example.wrong]))

    def explains(failed: WrongResult) -> bool:
        """The factor must also bring the result nearer at the elements that passed."""
        value = failed.expected.value
        before, after = (np.nansum(np.abs(failed.got - c * value)) for c in (1, factor))
        return bool(after <= before / 2) and failed.matches(factor * value)

    if np.isfinite(factor) and factor:
        question = "is a factor missing, or wrong?"
        yield KnownBug(f"The result is {factor:.6g} times the right one: {question}", explains)


def _narrower(example: WrongResult) -> Iterator[KnownBug]:
    """The arithmetic that people use for this storage type without saying so.

    In a composite its tolerances grow so wide that they would explain any small fault.
    """
    stated = example.precision
    if stated.compute.itemsize == 2 or stated.tf32 or example.layer._tree().layers:
        return
    if stated.storage.itemsize == 2:
        narrower = replace(stated, compute=stated.storage)
    else:
        narrower = replace(stated, compute=np.dtype("float32"), tf32=stated.compute == np.float32)

    # TF32 uses up to a third of its tolerance. A stray rounding to bfloat16 often fits in the rest.
    most = 0.5 if narrower.tf32 else 1

    def explains(failed: WrongResult) -> bool:
        value, allowed, *_ = failed.reference_for(failed.case, narrower)
        used = ratios(failed.result, value, allowed)
        # A large error is not explained by a tolerance that is larger still.
        is_small = np.abs(failed.got - value).max() < 0.05 * np.abs(value).max()
        return bool(is_small and 0.02 < used.max() <= most)

    name = narrower.compute_name
    yield KnownBug(
        f"The errors are of the size that {name} arithmetic makes. If that is by design, state it: "
        f'compute="{name}".',
        explains,
    )


# Places


def _all_raise(failed: Outcomes) -> bool:
    """Only code that refuses an input knows its limit. Wrong numbers are a fault on any input.

    So are races and stray accesses, which a GPU would not have refused.
    """
    return all(o.worst.problem.startswith("raised") and not o.is_kernel_fault for o in failed)


def _limitation(failed: Outcomes, passed: Outcomes) -> str:
    for kind, limitation in OPTIONAL.items() if passed else ():
        own = [o.case.kind == kind for o in failed if kind in (o.case.kind, *o.case.tags)]
        # Many kernels take contiguous arrays for granted, and do not check.
        if len(own) == len(failed) and any(own) and (kind == "strided" or _all_raise(failed)):
            return (
                f'It fails only when {KINDS[kind]}. If it takes only {limitation}, skip "{kind}".'
            )
    return ""


def _by_kind(failed: Outcomes, passed: Outcomes) -> str:
    kinds = list(dict.fromkeys(outcome.case.kind for outcome in failed))
    if not any(o.case.kind in ORDINARY for o in passed) or set(kinds) & set(ORDINARY):
        return ""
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
