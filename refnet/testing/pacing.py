"""Keeping a check of a slow candidate short, by leaving out its largest cases.

An emulated kernel is far slower than the reference, and compiling a Triton kernel takes four times
as long whenever its block doubles. Neither cost is known beforehand, so the cases run from the
smallest up, and each one's time is estimated from those before it.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from refnet.testing.cases.case import Case
from refnet.testing.cases.request import SMALL

# A case is always run, however long it takes, unless it is beyond one of these.
ALWAYS_RUN_ELEMENTS = 2**16
ALWAYS_RUN_SIZE = 4099


class Furthest(NamedTuple):
    """How far one size has gone, and how long the first case took that went so far."""

    size: int
    seconds: float


@dataclass
class Pacer:
    time_limit: float  # in seconds, for all the calls of the candidate
    listed: Collection[str] = ()  # the sizes of which the user has named each value
    spent: float = 0
    left_out: int = 0
    _furthest: dict[str, Furthest] = field(default_factory=dict)

    def affordable(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            if self._may_be_left_out(case) and self.spent + self._estimate(case) > self.time_limit:
                self.left_out += 1
            else:
                yield case

    @contextmanager
    def timing(self, case: Case) -> Iterator[None]:
        start = perf_counter()
        yield
        seconds = perf_counter() - start
        # The first call may import libraries and compile, which says nothing about the others.
        seconds = seconds if self._furthest else 0
        self.spent += seconds
        for name, n in case.sizes.items():
            if name not in self._furthest or n > self._furthest[name].size:
                self._furthest[name] = Furthest(n, seconds)

    def _may_be_left_out(self, case: Case) -> bool:
        """Not if it is small, nor if it is large only because the user has asked for that."""
        chosen_by_us = max(
            (n for name, n in case.sizes.items() if name not in self.listed), default=0
        )
        if case.kind == "huge" or chosen_by_us <= max(SMALL):
            return False
        elements = case.size + sum(param.size for param in case.params.values())
        return elements > ALWAYS_RUN_ELEMENTS or chosen_by_us > ALWAYS_RUN_SIZE

    def _estimate(self, case: Case) -> float:
        """Only a size that goes further than before is expected to take noticeable time.

        Doubling it is taken to cost four times as much, and any growth beyond that in proportion.
        """
        seconds = 0.0
        for name, furthest in self._furthest.items():
            if (growth := case.sizes[name] / furthest.size) > 1:
                seconds = max(seconds, furthest.seconds * growth * min(growth, 2))
        return seconds


def longest_size(case: Case) -> int:
    return max(case.sizes.values(), default=0)
