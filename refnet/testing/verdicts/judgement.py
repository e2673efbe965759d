"""Judging a result that may follow other conventions than refnet does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from refnet.core.layer import Layer
from refnet.testing.conventions import Amendment, CandidateRun, Convention
from refnet.testing.numerics.reference import Reference
from refnet.testing.operators import spec_of
from refnet.testing.verdicts.comparison import Comparison, Verdict


class Judgement(NamedTuple):
    """How a run's results compare with the reference."""

    conventions: tuple[
        Convention, ...
    ]  # the fewest under which they pass; none if that does not help
    strict: tuple[Comparison, ...]  # these fail if a convention is needed
    lenient: tuple[Comparison, ...]  # these pass if a convention helps
    expected: Reference  # by which `lenient` was judged


def judge_with_conventions(
    run: CandidateRun, expected: Reference, judge: Callable[[Reference], tuple[Comparison, ...]]
) -> Judgement:
    """Judge a run, and if it fails, look for the fewest conventions under which it passes.

    If there are none, it is judged under as many as help, so that only the true fault is reported.
    """
    strict = judge(expected)
    nearest = Judgement((), strict, strict, expected)
    if not _failures(strict):
        return nearest
    with np.errstate(all="ignore"):
        amendments = _amendments_for(run)
        for count in range(1, len(amendments) + 1):
            for chosen in combinations(amendments, count):
                wanted = expected
                for convention in chosen:
                    wanted = amendments[convention](wanted)
                amended = judge(wanted)
                if all(comparison.ok for comparison in amended):
                    # A convention may accept zeros on purpose, so that is nothing to point out.
                    lenient = tuple(replace(c, problem="", cause=None) for c in amended)
                    return Judgement(chosen, strict, lenient, wanted)
                if _failures(amended) <= _failures(nearest.strict):
                    nearest = Judgement((), amended, amended, wanted)
    return nearest


def _failures(comparisons: tuple[Comparison, ...]) -> int:
    return sum(comparison.verdict is Verdict.FAILED for comparison in comparisons)


def _amendments_for(run: CandidateRun) -> dict[Convention, Amendment]:
    own = spec_of(run.layer).conventions
    # These come first, because TAILS replaces every tolerance and would undo an earlier amendment.
    shared = [c for c in _conventions_within(run.layer) if c.reaches_composites]
    conventions = {convention.name: convention for convention in (*shared, *own)}
    amendments = {c: c.amendment(run) for c in conventions.values()}
    return {c: amend for c, amend in amendments.items() if amend is not None}


def _conventions_within(layer: Layer) -> Iterator[Convention]:
    for member in (layer, *layer._tree().layers.values()):
        yield from spec_of(member).conventions
