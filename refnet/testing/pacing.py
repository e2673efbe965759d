"""Keeping a check of a slow candidate short, by leaving out its largest cases.

An emulated kernel is far slower than the reference, and compiling a Triton kernel takes four times
as long whenever its block doubles. Neither cost is known beforehand, so the cases run from the
smallest up, and each one's time is estimated from those before it.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from refnet.testing.cases.case import Case

# A case is always run, however long it takes, unless it is beyond one of these.
MOST_ELEMENTS = 2**16
LONGEST = 4099


@dataclass
class Pacer:
    time_limit: float  # in seconds, for all the calls of the candidate
    listed: Collection[str] = ()  # the sizes of which the user has named each value
    spent: float = 0
    left_out: int = 0
    # For each size, how far it has gone, and how long the first case took that went so far.
    _furthest: dict[str, tuple[int, float]] = field(default_factory=dict)

    def affordable(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            if self._is_large(case) and self.spent + self._estimate(case) > self.time_limit:
                self.left_out += 1
            else:
                yield case

    @contextmanager
    def timing(self, case: Case) -> Iterator[None]:
        start = perf_counter()
        yield
        self.spent += (seconds := perf_counter() - start)
        for name, n in case.sizes.items():
            if n > self._furthest.get(name, (0, 0))[0]:
                self._furthest[name] = n, seconds

    def _is_large(self, case: Case) -> bool:
        """What the user has asked for is never left out: a huge case, or a size that is listed."""
        new = [name for name, n in case.sizes.items() if n > self._furthest.get(name, (0, 0))[0]]
        if case.repeats > 1 or not set(new).isdisjoint(self.listed):
            return False
        elements = case.size + sum(param.size for param in case.params.values())
        return elements > MOST_ELEMENTS or longest_size(case) > LONGEST

    def _estimate(self, case: Case) -> float:
        """Only a size that goes further than before is expected to take noticeable time."""
        growths = ((case.sizes[name] / n, took) for name, (n, took) in self._furthest.items())
        return max((took * g * min(g, 2) for g, took in growths if g > 1), default=0)


def longest_size(case: Case) -> int:
    return max(case.sizes.values(), default=0)
