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
LONG = 4097  # as far as real sequences commonly go, at the least
# Each of these is paired with the largest other size that the budget allows.
PARTNERS = [33, 1, 129, 9, 513, 1025]
TILES = [2**bits for bits in range(3, 10)]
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
        if max((sizes[name] for sizes in found), default=0) < min(LONG, request.largest(name)) / 1.5
    ]
    found = [
        *listed,
        *(sizes for cases in alone.values() for sizes in cases),
        *(longest(request, name, LONG_WORK / len(short)) for name in short),
        *_thinned(request, list(_pairs(request, names)), 2 * PART_WORK),
        *_thinned(request, list(_together(request, names)), 2 * PART_WORK),
        *(sizes for _, _, cases in past_the_constants(request) for sizes in cases),
    ]
    return distinct(found)


def _alone(request: CaseRequest, name: str, budget: float) -> list[Sizes]:
    """The other sizes are small and unequal while that is cheap, and then shrink to make room."""
    found = []
    for turn, n in enumerate(n for n in ALONE if n <= request.largest(name)):
        others = (request.small(turn, most) for most in (max(SMALL), 2, 1))
        tried = (affordable(request, {name: n}, min(budget / 3, CASE_WORK), s) for s in others)
        if sizes := next(filter(None, tried), None):
            found.append(sizes)
        elif found:
            break
    return _thinned(request, found, 2 * budget)


def longest(request: CaseRequest, name: str, budget: float) -> Sizes | None:
    """As much of LONG as the budget allows for this size, with little of the others."""
    steps = [{name: n} for n in PAST_A_TILE if n <= LONG]
    return _furthest(request, steps, budget, request.small(most=2))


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
    groups = list(combinations(names, min(len(names), 3))) + [tuple(names)] * (len(names) > 3)
    for turn, group in enumerate(groups if len(names) > 1 else ()):
        others = {
            name: min(n, 1 + (i + turn) % 2) for i, (name, n) in enumerate(request.small().items())
        }
        budget = min(2 * PART_WORK / len(groups) / (len(group) + 2), CASE_WORK)
        steps = list(_doubling_in_turn(request, group, turn))
        count = _count_affordable(request, steps, budget, others)
        # With few sizes there is time for a smaller set too, which even a slow kernel gets through.
        smaller = [s for s in steps[:count] if max(s.values()) <= 128][-1:] * (len(groups) == 1)
        for whole in smaller + steps[count - 1 : count]:
            yield request.fit(whole, others)
            # A multiple of 8 takes a vectorised path, and still leaves a partial tile.
            for ragged, tail in [*(([name], 5) for name in group), (group, (-8, -3)[turn % 2])]:
                tails = {name: _with_tail(request, name, whole[name], tail) for name in ragged}
                yield request.fit(whole | tails, others)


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


def past_the_constants(request: CaseRequest) -> Iterator[tuple[int, Sequence[str], list[Sizes]]]:
    """Each number in the formula, the sizes that must exceed it, and sizes that do, if any can.

    A sliding window of 1,024 changes nothing until there are more positions than that. A number
    that the user's rules keep the sizes below is left out.
    """
    for constant, names in request.inputs.constants(request):
        others = request.small(most=2)
        nearest = request.fit(dict.fromkeys(names, constant + 2), others)
        if nearest is None or min(nearest[name] for name in names) <= constant:
            continue
        tried = [(2 * constant + 3, CASE_WORK), (constant + constant // 8, LONG_WORK)]
        within = (
            affordable(request, dict.fromkeys(names, n), budget, request.small(most=most), True)
            for n, budget in (*tried, (constant + 2, LONG_WORK))
            for most in (max(SMALL), 1)
        )
        past = (sizes for sizes in within if sizes and min(sizes[n] for n in names) > constant)
        yield constant, names, list(filter(None, [next(past, None)]))


def affordable(
    request: CaseRequest,
    wanted: Sizes,
    budget: float,
    others: Sizes | None = None,
    past_largest: bool = False,
) -> Sizes | None:
    """The allowed sizes that are nearest to the wanted ones, unless those cost too much."""
    if not past_largest and any(n > request.largest(name) for name, n in wanted.items()):
        return None
    sizes = request.fit(wanted, others)
    return sizes if sizes is not None and request.work(sizes, budget) <= budget else None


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
