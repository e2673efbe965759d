"""The sweep over an operation's sizes: each one alone, then pairs, then three or more together.

Kernels work in tiles whose sides are powers of two, so faults hide on either side of those. Many
faults need several sizes to show, as when a fast path for whole tiles forgets the tail of one axis.
Trying every combination of a few factors is known as combinatorial testing (Kuhn, Wallace and
Gallo, 2004).

Each part has a budget, in the units of `Inputs.work`. A million of those take about half a second.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from refnet.testing.cases.request import SMALL, CaseRequest, distinct
from refnet.testing.sizes import Sizes

CASE_WORK = 600_000  # the most that a usual case may cost
OVERHEAD = 4000  # what any case costs, however small it is
PART_WORK = 4_000_000  # for all the cases of one part of the sweep
LONG_WORK = 8_000_000  # for a size that would otherwise stay short, such as the steps of a scan

ALONE = sorted(
    {1, 2, 3, 24, 96, 384, 768}
    | {2**bits + step for bits in range(2, 9) for step in (-1, 0, 1)}
    | {2**bits + step for bits in range(9, 13) for step in (0, 1)}
    | {2**bits + 1 for bits in range(13, 18)}
)
PAST_A_TILE = [2**bits + 1 for bits in range(3, 18)]
LONG_SEQUENCE = 4097  # A size that does not get this far on the usual budget gets a larger one.
# Each of these is paired with the largest other size that the budget allows.
PARTNERS = [33, 1, 129, 9, 513, 1025]
TILES = [2**bits for bits in range(3, 10)]
# What is added to a whole number of tiles to leave a partial one. A multiple of 8 takes a kernel's
# vectorised path, and an odd number does not.
ODD_TAIL, TAILS_OF_ALL = 5, (-8, -3)
FEW_CHOICES = 16  # a user's list of up to this many values is run in full


def sweep(request: CaseRequest) -> list[Sizes]:
    """Sizes that obey the rules and stay within the budgets, each once."""
    choices = request.rules.choices
    listed = [
        request.fit({name: n})
        for name, values in choices.items()
        if len(values) <= FEW_CHOICES
        for n in values
    ]
    names = [name for name in request.names if len(choices.get(name, ())) != 1]
    alone = {name: _alone(request, name, PART_WORK / len(names)) for name in names}
    short = [
        name
        for name, found in alone.items()
        if max((sizes[name] for sizes in found), default=0)
        < min(LONG_SEQUENCE, request.largest(name)) / 1.5
    ]
    found = [
        *listed,
        *(sizes for cases in alone.values() for sizes in cases),
        *(longest(request, name, LONG_WORK / len(short)) for name in short),
        *_thinned(request, list(_pairs(request, names)), 2 * PART_WORK),
        *_thinned(request, list(_together(request, names)), 2 * PART_WORK),
        *(past(request, constant, held) for constant, held in constants_in_reach(request)),
    ]
    return distinct(found)


def _alone(request: CaseRequest, name: str, budget: float) -> list[Sizes]:
    found = []
    for turn, n in enumerate(n for n in ALONE if n <= request.largest(name)):
        if sizes := with_room(request, {name: n}, min(budget / 3, CASE_WORK), turn):
            found.append(sizes)
        elif found:
            break
    return _thinned(request, found, 2 * budget)


def longest(
    request: CaseRequest, name: str, budget: float, limit: int = LONG_SEQUENCE
) -> Sizes | None:
    """As much of `limit` as the budget allows for this size, with 2 or else 1 for the others."""
    steps = [{name: n} for n in PAST_A_TILE if n <= limit]
    found = distinct(_furthest(request, steps, budget, request.small(most=n)) for n in (2, 1))
    return max(found, key=lambda sizes: sizes[name], default=None)


def _pairs(request: CaseRequest, names: Sequence[str]) -> Iterator[Sizes | None]:
    """Each two sizes as large as they can be: equal, and then with one far above the other."""
    pairs = math.comb(len(names), 2)
    for turn, pair in enumerate(combinations(names, 2)):
        steps = [dict.fromkeys(pair, n) for n in PAST_A_TILE]
        yield _furthest(request, steps, min(PART_WORK / pairs, CASE_WORK), request.small(turn, 3))
    for turn, (first, second) in enumerate(permutations(names, 2)):
        for m in PARTNERS[: max(1, 18 // pairs)]:
            steps = [{first: m, second: n} for n in PAST_A_TILE if n > m]
            yield _furthest(request, steps, CASE_WORK / pairs, request.small(turn))


def _together(request: CaseRequest, names: Sequence[str]) -> Iterator[Sizes | None]:
    """Each three sizes large together, and then all of them, with and without a partial tile."""
    if len(names) < 2:
        return
    groups = [tuple(names)] if len(names) <= 3 else [*combinations(names, 3), tuple(names)]
    for turn, group in enumerate(groups):
        small = enumerate(request.small().items())
        others = {name: min(n, 1 + (i + turn) % 2) for i, (name, n) in small}  # 1 and 2 by turns
        budget = min(2 * PART_WORK / len(groups) / (len(group) + 2), CASE_WORK)
        steps = list(_doubling_in_turn(request, group, turn))
        steps = steps[: _count_affordable(request, steps, budget, others)]
        chosen = steps[-1:]
        if len(groups) == 1:  # There is time for a smaller set, which even a slow kernel can run.
            chosen += [sizes for sizes in steps if max(sizes.values()) <= 128][-1:]
        for whole in chosen:
            for wanted in _with_partial_tiles(request, whole, TAILS_OF_ALL[turn % 2]):
                yield request.fit(wanted, others)


def _with_partial_tiles(request: CaseRequest, whole: Sizes, tail_of_all: int) -> Iterator[Sizes]:
    """Along no axis, along each axis in turn, and along all of them."""
    yield whole
    for name, n in whole.items():
        yield whole | {name: _with_tail(request, name, n, ODD_TAIL)}
    yield {name: _with_tail(request, name, n, tail_of_all) for name, n in whole.items()}


def _doubling_in_turn(request: CaseRequest, group: Sequence[str], turn: int) -> Iterator[Sizes]:
    """Whole tiles along every axis of the group. One size at a time is doubled."""
    sizes = {name: min(2, request.largest(name)) for name in group}
    for tile in [4, *TILES]:
        for name in (group[(turn + i) % len(group)] for i in range(len(group))):
            if tile <= request.largest(name):
                yield (sizes := sizes | {name: tile})


def _with_tail(request: CaseRequest, name: str, whole: int, tail: int) -> int:
    """A little more than `whole`, unless that is too large, and then a little less."""
    ragged = whole + tail if whole + tail <= request.largest(name) else whole - abs(tail)
    return ragged if ragged > whole / 2 else max(whole - 1, 1)


def constants_in_reach(request: CaseRequest) -> Iterator[tuple[int, Sequence[str]]]:
    """Each number in the formula that the user's rules let the sizes exceed, with those sizes."""
    for constant, names in request.inputs.constants(request):
        nearest = request.fit(dict.fromkeys(names, constant + 2))
        if nearest and min(nearest[name] for name in names) > constant:
            yield constant, names


def past(request: CaseRequest, constant: int, names: Sequence[str]) -> Sizes | None:
    """Sizes that exceed a number in the formula: by far if that is cheap, and else by a little.

    A sliding window of 1,024 changes nothing until there are more positions than that.
    """
    steps = (2 * constant + 3, CASE_WORK), (constant * 9 // 8, LONG_WORK), (constant + 2, LONG_WORK)
    for n, budget in steps:
        sizes = with_room(request, dict.fromkeys(names, n), budget)
        if sizes and min(sizes[name] for name in names) > constant:
            return sizes
    return None


def with_room(request: CaseRequest, wanted: Sizes, budget: float, turn: int = 0) -> Sizes | None:
    """The other sizes are small and unequal if the budget allows, and else shrink to make room."""
    for most in (max(SMALL), 2, 1):
        sizes = request.fit(wanted, request.small(turn, most))
        if sizes is not None and request.work(sizes, budget) <= budget:
            return sizes
    return None


def affordable(
    request: CaseRequest, wanted: Sizes, budget: float, others: Sizes | None = None
) -> Sizes | None:
    """The allowed sizes nearest to the wanted ones, unless they go too far or cost too much."""
    if any(n > request.largest(name) for name, n in wanted.items()):
        return None
    sizes = request.fit(wanted, others)
    return sizes if sizes is not None and request.work(sizes, budget) <= budget else None


def cheap(request: CaseRequest, *wanted: Sizes) -> list[Sizes]:
    return distinct(affordable(request, sizes, CASE_WORK / 4) for sizes in wanted)


def _count_affordable(
    request: CaseRequest, steps: list[Sizes], budget: float, others: Sizes
) -> int:
    """How many of these ever larger sizes are within the budget, found by bisection."""
    return bisect_left(steps, True, key=lambda s: not affordable(request, s, budget, others))


def _furthest(
    request: CaseRequest, steps: list[Sizes], budget: float, others: Sizes
) -> Sizes | None:
    count = _count_affordable(request, steps, budget, others)
    return request.fit(steps[count - 1], others) if count else None


def _thinned(request: CaseRequest, found: Sequence[Sizes | None], budget: float) -> list[Sizes]:
    """As many evenly spaced cases as the budget allows, with the last among them."""
    costs = ((s, request.work(s, 2 * CASE_WORK)) for s in distinct(found))
    within = [(sizes, work + OVERHEAD) for sizes, work in costs if work <= 2 * CASE_WORK]
    stride = math.ceil(sum(work for _, work in within) / budget)
    return [sizes for sizes, _ in within[::-1][:: max(stride, 1)][::-1]]
