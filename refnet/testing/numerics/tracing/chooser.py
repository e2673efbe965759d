"""The discrete choices in one run of a formula: how ties are broken, and which way steps go.

A Chooser notes each choice that rounding or a tie leaves open, and makes it as it was told to. It
never makes one that a correct kernel could not.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.rules import MARGIN

UNKNOWN = -1  # in place of an index
# Tied keys may keep their order, be reversed, or have the first of them moved to the end.
STABLE, REVERSED, ROTATED = range(3)


class Ordering(NamedTuple):
    """One sort of some keys. A slot is a place in its result."""

    shape: tuple[int, ...]  # of the keys
    axis: int
    slots: range  # their numbers less 1, which go on from those of the sort before
    # These have a row for each line along the axis.
    order: np.ndarray
    groups: np.ndarray  # neighbouring slots have the same number if their keys may change places
    in_doubt: np.ndarray  # whether the row has more than one right result


@dataclass
class Chooser:
    tie_break: int = STABLE
    shuffled: Collection[int] = ()  # the numbers of the partitions whose parts are rearranged
    wanted: Mapping[int, np.ndarray] = field(default_factory=dict)  # some of an Ordering's `order`
    leans: tuple[int, int] = (0, 0)  # -1 for low and 1 for high, for steps in doubt by turns

    # What the run met.
    orderings: list[Ordering] = field(default_factory=list)
    partitions: set[int] = field(default_factory=set)  # their numbers among the orderings
    slots: dict[str, np.ndarray] = field(default_factory=dict)  # of each output made of indices
    splits: bool = False  # whether tied extremes had a gradient to share
    steps: int = 0  # the calls that were in doubt about a step, in the latest pass
    has_steps: bool = False
    gathers: bool = False  # whether an array of indices was used after one of them
    # By their keys, so that the backward pass makes the same choices as the forward pass.
    _made: dict[Any, Ordering] = field(default_factory=dict)

    def ordering(self, keys: Tracked, axis: int, cuts: np.ndarray) -> Ordering:
        """An order in which no key before any of the slots `cuts` is surely above one after it."""
        name = (keys.shape, axis, cuts.tobytes(), keys.value.tobytes())
        if name not in self._made:
            self._made[name] = self._ordered(keys, axis, cuts)
            self.orderings.append(self._made[name])
        return self._made[name]

    def _ordered(self, keys: Tracked, axis: int, cuts: np.ndarray) -> Ordering:
        number, n = len(self.orderings), keys.shape[axis]
        value, reach = as_rows(keys.value, axis), MARGIN * as_rows(keys.error, axis)
        order, low, high = np.argsort(value, kind="stable"), value - reach, value + reach
        highest = np.maximum.accumulate(_taken(high, order), 1)
        lowest = np.minimum.accumulate(_taken(low, order)[:, ::-1], 1)[:, ::-1]
        is_apart = highest[:, :-1] < lowest[:, 1:]
        groups = np.cumsum(np.pad(is_apart, ((0, 0), (1, 0))), 1)

        starts = np.maximum.accumulate(np.arange(n) * np.isin(np.arange(n), cuts))  # of the parts
        if self.tie_break != STABLE:
            order = _with_ties_broken(order, value, reach, self.tie_break)
        if number in self.shuffled:
            order = order[:, np.lexsort((starts == np.arange(n), starts))]
        if number in self.wanted and self.wanted[number].shape == order.shape:
            proposed = _completed(self.wanted[number], order)
            before = np.maximum.accumulate(_taken(low, proposed), 1)[:, starts - 1]
            is_valid = np.all((starts == 0) | (before <= _taken(high, proposed)), 1)
            order = np.where(is_valid[:, None], proposed, order)
        first = self.orderings[-1].slots.stop if number else 0
        in_doubt = np.asarray(~is_apart[:, cuts - 1].all(1))
        return Ordering(keys.shape, axis, range(first, first + order.size), order, groups, in_doubt)

    def lean(self, in_doubt: Any) -> int:
        """The side on which to take a step, or 0 to leave it and its errors as they are."""
        if not np.any(in_doubt):
            return 0
        self.steps, self.has_steps = self.steps + 1, True
        return self.leans[self.steps % 2]

    def before_step(self, step: Any, x: Tracked) -> Tracked:
        """The operand of a function such as `floor`."""
        reach = MARGIN * x.error
        side = self.lean(step(x.value - reach) < step(x.value + reach))
        return Tracked(x.tracker, x.value + side * reach) if side else x

    def before_comparison(self, a: Tracked, b: Tracked) -> tuple[Tracked, Tracked]:
        is_the_same = (a.value == b.value) & (a.error == b.error)  # as a maximum and its source are
        reach = np.where(is_the_same, 0, MARGIN * (a.error + b.error))
        if side := self.lean(np.abs(a.value - b.value) < reach):
            return Tracked(a.tracker, a.value + side * reach), Tracked(b.tracker, b.value)
        return a, b

    def note_gather(self) -> None:
        self.gathers |= self.steps > 0


def as_rows(x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def from_rows(rows: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.moveaxis(rows.reshape(*shape[:axis], *shape[axis + 1 :], -1), -1, axis)


def _taken(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rows, order, 1)


def _with_ties_broken(
    order: np.ndarray, value: np.ndarray, reach: np.ndarray, tie_break: int
) -> np.ndarray:
    """Sort again, with the distinct keys moved up and down by turns as far as their errors allow.

    So any two neighbours that may change places do so under one of the two tie-breaks.
    """
    value, reach = _taken(value, order), _taken(reach, order)
    is_new = np.pad(value[:, 1:] != value[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    moved = value + np.where((np.cumsum(is_new, 1) + tie_break) % 2, reach, -reach)
    return _taken(order, np.lexsort((-order if tie_break == REVERSED else is_new, moved)))


def _completed(wanted: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`wanted`, with the other indices in its unknown slots. A row with a repeat is ignored."""
    n = order.shape[1]
    is_known, is_used = (wanted > UNKNOWN) & (wanted < n), np.zeros((len(order), n + 1), bool)
    np.put_along_axis(is_used, np.where(is_known, wanted, n), True, 1)
    unused = _taken(order, np.argsort(_taken(is_used, order), kind="stable"))
    completed = np.where(is_known, wanted, _taken(unused, np.cumsum(~is_known, 1) - 1))
    is_distinct = is_used[:, :n].sum(1) == is_known.sum(1)
    return np.where(is_distinct[:, None], completed, order)
