"""Discrete choices in an Op's formula, where more than one result is right.

Keys that are tied may be sorted either way, and a float that is within its error of a step may
land on either side of it. Everything that depends on the choice changes with it, by far more than
any rounding error. So the reference is run again, and makes the choices that the candidate made.

Take the top 2 of [5, 3, 3]. The formula picks the indices [0, 1], and a kernel may pick [0, 2]. Its
indices show that, or failing those its gradient does, which is 0 at index 1. We call a tensor that
can show the choice a clue. The reference then picks [0, 2] too, and everything is judged in full.
To learn what depends on a choice, the reference is also run with the ties broken in two other ways,
and those runs are the probes. A step has no order to follow, so it is taken low and high: a lean.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.conventions import Amendment, CandidateRun, Convention
from refnet.testing.numerics.distances import ratios
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.numerics.tracing.chooser import (
    REVERSED,
    ROTATED,
    UNKNOWN,
    Chooser,
    Ordering,
    as_rows,
)
from refnet.testing.numerics.tracking.duck_array import UnknownFunction

MOST_CLUES = 4  # since each takes several runs of the reference
NO_LEAN = (0, 0)
# Every step goes low, and then high. Two steps, as for the two axes of an image, may also disagree.
LEANS = [(-1, -1), (1, 1), (-1, 1), (1, -1)]

Tensors = Mapping[str, np.ndarray]
Wanted = dict[int, np.ndarray]  # see `Chooser.wanted`
Bounds = dict[str, tuple[np.ndarray, np.ndarray]]  # the least and the most that each element may be


class Clue(NamedTuple):
    """A tensor of the keys' shape, whose values may show which of some tied keys went where."""

    name: str
    measure: Callable[[np.ndarray], np.ndarray]


class Survey:
    """The choices that the formula meets on one case, and the results of making them otherwise."""

    def __init__(self, reference_for: Callable[..., Reference]) -> None:
        self._reference_for, self.met = reference_for, Chooser()
        self.reference = reference_for(chooser=self.met)
        self.revealed = self._indices_in(_values(self.reference)).keys()
        # The order within the parts of a partition is free, if the indices say what it is.
        shuffled = self.met.partitions & self.revealed
        self.tied = {
            i: o._replace(in_doubt=o.in_doubt | (i in shuffled))
            for i, o in enumerate(self.met.orderings)
            if o.in_doubt.any() or i in shuffled
        }
        others = [(REVERSED, NO_LEAN), (ROTATED, NO_LEAN)] if self.tied or self.met.splits else []
        if self.tied and self.met.has_steps:  # a tie may matter on only one side of a step
            others += [(ROTATED, leans) for leans in LEANS[:2]]
        runs = ((leans, self._run(Chooser(way, shuffled, leans=leans))) for way, leans in others)
        self.probes = [(leans, run) for leans, run in runs if run]
        self.has_doubts = bool(others) or self.met.has_steps

    def _run(self, chooser: Chooser) -> Reference | None:
        """None if its choices put an index out of range, or change a shape."""
        with contextlib.suppress(IndexError, ValueError, UnknownFunction):
            run = self._reference_for(chooser=chooser)
            if all(run[name].value.shape == e.value.shape for name, e in self.reference.items()):
                return run
        return None

    def following(self, wanted: Wanted, leans: tuple[int, int] = NO_LEAN) -> Reference:
        if not wanted and leans == NO_LEAN:
            return self.reference
        return self._run(Chooser(wanted=wanted, leans=leans)) or self.reference

    def leaning(self, wanted: Wanted) -> list[Reference]:
        if not self.met.has_steps:
            return []
        count = len(LEANS) if self.met.steps > 1 else 2
        runs = (self._run(Chooser(wanted=wanted, leans=leans)) for leans in LEANS[:count])
        return [run for run in runs if run]

    @cached_property
    def own_leaning(self) -> list[Reference]:
        return self.leaning({})

    def clues(self) -> list[Clue | None]:
        shapes = {o.shape for i, o in self.tied.items() if i not in self.revealed}
        names = [
            name
            for name, varies in self.missed_by(None).items()
            if varies.shape in shapes and varies.any()
        ]
        # The size alone tells what a mask has kept, and the sign helps to tell gradients apart.
        clues = [Clue(name, measure) for name in names for measure in (np.positive, np.abs)]
        return [*clues[:MOST_CLUES]] or [None]

    def choices_in(self, results: Tensors, clue: Clue | None) -> Wanted:
        """The orders that these results seem to have come from."""
        wanted = self._indices_in(results) if self.tied else {}
        for i, ordering in self.tied.items():
            if clue and i not in wanted and results[clue.name].shape == ordering.shape:
                # Slots with equal values are told apart by what a step's other side puts there.
                own = [run[clue.name].value for run in (self.reference, *self.own_leaning)]
                *ours, theirs = (clue.measure(x.astype(float)) for x in (*own, results[clue.name]))
                wanted[i] = _matched(ordering, [np.sum(ours, axis=0), ours[0]], theirs)
        return wanted

    def _indices_in(self, results: Tensors) -> Wanted:
        orderings = self.met.orderings
        indices = np.full(1 + sum(len(o.slots) for o in orderings), UNKNOWN)
        for name, slots in self.met.slots.items():
            indices[slots] = results[name]
        parts = (
            indices[1:][o.slots.start : o.slots.stop].reshape(o.order.shape) for o in orderings
        )
        return {i: part for i, part in enumerate(parts) if np.any(part != UNKNOWN)}

    def missed_by(self, clue: Clue | None, *, follow: bool = False) -> dict[str, np.ndarray]:
        """The elements for which the reference's own other tie-breaks would be called wrong."""
        missed = {name: np.zeros(e.value.shape, bool) for name, e in self.reference.items()}
        for leans, probe in self.probes if self.tied else ():
            wanted = self.choices_in(_values(probe), clue) if follow else {}
            followed = self.following(wanted, leans)
            for name, expected in followed.items():
                # Where the tolerance is far narrower than the probe's, as for a 0, only it counts.
                allowed = np.fmin(probe[name].allowed, expected.allowed)
                missed[name] |= _differ(probe[name]._replace(allowed=allowed), expected)
        return missed

    def bounds(
        self, reference: Reference, leaning: Sequence[Reference], missed: Tensors | None = None
    ) -> Bounds:
        """Between the runs. What a gather fetches from between two indices may be anything."""
        bounds = {}
        for name, expected in reference.items():
            runs = [expected, *(run[name] for run in leaning)]
            is_free = self._reach_of(name, missed[name]) if missed else np.False_
            for other in runs[2:] if self.met.gathers else ():
                is_free = is_free | _differ(runs[1], other)
            low = np.fmin.reduce([run.value - run.allowed for run in runs])
            high = np.fmax.reduce([run.value + run.allowed for run in runs])
            bounds[name] = np.where(is_free, -np.inf, low), np.where(is_free, np.inf, high)
        return bounds

    def _reach_of(self, name: str, varies: np.ndarray) -> Any:
        """Other tie-breaks may reach other elements: of the same rows, or of the whole tensor."""
        tied = self.tied.values()
        if not (varies.any() and all(o.axis and o.shape[:1] == varies.shape[:1] for o in tied)):
            return varies.any()
        rows = np.asarray(varies.any(tuple(range(1, varies.ndim)), keepdims=True))
        lines = np.hstack([o.in_doubt.reshape(len(rows), -1) for o in tied])
        in_doubt = np.reshape(lines.any(1), rows.shape)
        if np.any(rows & ~in_doubt):
            return np.True_
        return in_doubt if is_gradient(name) else rows


def _values(reference: Reference) -> Tensors:
    return {name: expected.value for name, expected in reference.items()}


def _differ(a: Expected, b: Expected) -> np.ndarray:
    return ratios(a.value, np.asarray(b.value, np.float64), a.allowed + b.allowed) > 1


def _is_wrong(got: np.ndarray, expected: Expected) -> np.ndarray:
    return ratios(got, np.asarray(expected.value, np.float64), expected.allowed) > 1


def _matched(ordering: Ordering, ours: Sequence[np.ndarray], theirs: np.ndarray) -> np.ndarray:
    """The order of tied keys that best explains their values in the candidate's tensor.

    Within each group of ties, both tensors' values are sorted and then paired off. A key takes the
    slot at which the reference has the value that it is paired with.
    Our values are sorted by the last of `ours`, and then by those before it.
    """
    order, wanted = ordering.order, np.empty_like(ordering.order)

    def sorted_in_groups(*tensors: np.ndarray) -> np.ndarray:
        in_slots = (np.take_along_axis(as_rows(x, ordering.axis), order, 1) for x in tensors)
        return np.lexsort((*in_slots, ordering.groups))

    # Where rounding has made their values equal, ours decide, so that nothing moves without cause.
    slots, sources = sorted_in_groups(*ours), sorted_in_groups(*ours, theirs)
    np.put_along_axis(wanted, slots, np.take_along_axis(order, sources, 1), 1)
    return wanted


def _wrong_totals(got: np.ndarray, runs: Sequence[Expected], any_axes: bool) -> np.ndarray:
    """Where the candidate has another sum, along axes on which the sum is the same in all runs.

    Ties may share a gradient in any way, but they cannot each have the whole of it. The first run
    is the one with wide tolerances at the ties.
    """
    values, is_wrong = np.array([run.value for run in runs]), np.zeros(got.shape, bool)
    allowed = np.max([run.allowed for run in runs[1:]], axis=0)
    for axes in _summed_axes(got.ndim) if any_axes else [tuple(range(got.ndim))]:
        total = partial(np.sum, axis=axes, keepdims=True)
        totals = np.array(list(map(total, values)))
        if not np.any(np.ptp(totals, axis=0) > 1e-12 * total(np.abs(values).max(0))):
            is_wrong |= np.abs(total(got.astype(np.float64)) - totals[0]) > total(allowed)
    return is_wrong


def _summed_axes(ndim: int) -> Iterator[tuple[int, ...]]:
    yield from ((axis,) for axis in range(ndim))
    yield from (tuple(range(axis, ndim)) for axis in range(ndim - 1))


def _admitting(
    survey: Survey, got: Tensors, followed: Reference, leaning: list[Reference], missed: Any = None
) -> Reference:
    """The reference, with the candidate's own values wherever another valid choice gives them."""
    amended, probes = dict(followed), [run for _, run in survey.probes]
    for name, (low, high) in survey.bounds(followed, leaning, missed).items():
        expected, result = followed[name], got[name]
        is_valid = ((low <= result) & (result <= high)) | (high - low == np.inf)
        is_valid &= _is_wrong(result, expected)
        if is_gradient(name) and probes:
            runs = [run[name] for run in (followed, *probes, *leaning)]
            is_wrong = _wrong_totals(result, runs, any_axes=not survey.tied)
            narrow = np.fmin(expected.allowed, np.fmax.reduce([run.allowed for run in runs[1:]]))
            expected = expected._replace(allowed=np.where(is_wrong, narrow, expected.allowed))
            is_valid &= ~is_wrong
        value = np.where(is_valid, result.astype(expected.value.dtype), expected.value)
        amended[name] = expected._replace(value=value)
    return amended


def _for_candidate(survey: Survey, got: Tensors) -> Reference:
    """Follow the candidate by each clue, until one explains its results.

    If none does, either the candidate is wrong or the clues do not show its choice. The reference's
    own other tie-breaks tell which: what cannot be followed for them is left unjudged.
    """
    attempts = {}
    for clue in survey.clues():
        wanted = survey.choices_in(got, clue)
        leaning = survey.leaning(wanted) if wanted else survey.own_leaning
        attempts[clue] = survey.following(wanted), leaning
        amended = _admitting(survey, got, *attempts[clue])
        if not any(_is_wrong(got[name], expected).any() for name, expected in amended.items()):
            return amended
    misses = {}
    for clue in attempts:
        misses[clue] = survey.missed_by(clue, follow=True)
        if not any(map(np.any, misses[clue].values())):
            break
    best = min(misses, key=lambda clue: sum(map(np.count_nonzero, misses[clue].values())))
    return _admitting(survey, got, *attempts[best], misses[best])


def _survey_of_doubts(reference_for: Callable[..., Reference]) -> Survey | None:
    """None if the formula makes no choice that is in doubt, or cannot be followed."""
    with contextlib.suppress(UnknownFunction):
        if (survey := Survey(reference_for)).has_doubts:
            return survey
    return None


def _any_valid_choice(run: CandidateRun) -> Amendment | None:
    # This replaces every tolerance, as TAILS does, so it has to allow what that allows.
    survey = _survey_of_doubts(partial(run.reference_for, run.inputs, absolute_tails=True))
    if survey is None:
        return None
    amended = _for_candidate(survey, {**_values(survey.reference), **run.got})
    return lambda expected: {name: amended[name] for name in expected}


def for_any_choice(reference_for: Callable[..., Reference]) -> Reference:
    """The reference, with tolerances that every valid choice meets, however wide that makes them.

    `reference_for(**options)` runs the reference on a case.
    """
    usual = reference_for()  # which also raises whatever is wrong with the formula
    with np.errstate(all="ignore"):
        if (survey := _survey_of_doubts(reference_for)) is None:
            return usual
        bounds = survey.bounds(survey.reference, survey.own_leaning, survey.missed_by(None))
        widened = {}
        for name, (low, high) in bounds.items():
            value, allowed, *_ = expected = survey.reference[name]
            reach = np.where(high - low == np.inf, np.inf, np.fmax(high - value, value - low))
            widened[name] = expected._replace(allowed=np.fmax(allowed, reach))
        return widened


CHOICES = [
    Convention(
        "choice",
        "a tie is broken another way, or a value at a boundary is rounded to its other side",
        _any_valid_choice,
    )
]
