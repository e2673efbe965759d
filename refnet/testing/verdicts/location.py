"""Where the errors lie: in which rows and columns, and from which size on."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.sizes import Sizes

# A condition is worth stating only if this share of the cases that meet it fail.
MOSTLY = 0.7
TILES = [2**bits for bits in range(1, 11)]


def within_the_tensor(wrong: np.ndarray, got: np.ndarray, expected: np.ndarray) -> str:
    """Such as "12 of 30 elements are wrong, in columns 6 to 9 of 10, and all of those are 0"."""
    count = np.count_nonzero(wrong)
    text = f"{count:,} of {wrong.size:,} elements {'is' if count == 1 else 'are'} wrong"
    words = [f"axis {axis}'s position" for axis in range(wrong.ndim - 2)] + ["row", "column"]
    words = ["position"] if wrong.ndim == 1 else words[: wrong.ndim]
    spans = [
        _span(word, wrong.any(axis=tuple(a for a in range(wrong.ndim) if a != axis)))
        for axis, word in enumerate(words)
    ]
    if any(spans):
        text += f", in {' and '.join(filter(None, spans))}"
    found, wanted = got[wrong].astype(np.float64), expected[wrong]
    if count > 1 and len(np.unique(found)) == 1:
        return f"{text}, and all of those are {found[0]:g}"
    with np.errstate(all="ignore"):
        relative = np.median(np.abs(found / wanted - 1))
    return f"{text}, with a typical relative error of {relative:.2g}" if relative < np.inf else text


def _span(word: str, affected: Any) -> str:
    first, last = np.flatnonzero(affected)[[0, -1]]
    if last - first + 1 == len(affected):
        return ""
    which = f"{word} {first:,}" if first == last else f"{word}s {first:,} to {last:,}"
    return f"{which} of {len(affected):,}"


class Condition(NamedTuple):
    text: str
    holds: Callable[[Sizes], bool]
    rule: str = ""  # for `sizes=`, to keep clear of the condition


def among_the_sizes(failed: Sequence[Sizes], passed: Sequence[Sizes]) -> list[Condition]:
    """Up to three conditions that all the failed cases meet, and few that passed do."""
    conditions = [c for c in _conditions(failed, passed) if all(map(c.holds, failed))]

    def spared(chosen: Sequence[Condition]) -> int:
        return sum(all(c.holds(sizes) for c in chosen) for sizes in passed)

    for count in (1, 2, 3):
        best = min(combinations(conditions, count), key=spared, default=())
        if best and spared(best) < min(len(failed) * (1 / MOSTLY - 1), len(passed) / 2):
            return list(best)
    return []


def _conditions(failed: Sequence[Sizes], passed: Sequence[Sizes]) -> Iterator[Condition]:
    names = list(failed[0])
    for name in names:
        lengths = [sizes[name] for sizes in failed]
        below = max((s[name] for s in passed if s[name] < min(lengths)), default=0)
        if below > 2:  # Passing with one or two elements says little about a limit.
            yield _above(name, below)
        if len(failed) > 1 and any(s[name] > max(lengths) for s in passed):
            yield _at_most(name, max(lengths))
    if len(failed) < 4:
        return  # So few failures could share one of the conditions below by mere chance.
    for a, b in permutations(names, 2):
        yield _exceeds(a, b)
    for a, b in combinations(names, 2):
        yield _differs(a, b)
    for name in names:
        yield from (_not_a_multiple(name, tile) for tile in TILES)


def _above(name: str, n: int) -> Condition:
    return Condition(f"{name} > {n:,}", lambda s: s[name] > n, f'"{name}": range(1, {n + 1})')


def _at_most(name: str, n: int) -> Condition:
    text = f"{name} ≤ {n:,}" if n > 1 else f"{name} = 1"
    return Condition(text, lambda s: s[name] <= n, f'"{name}": lambda {name}: {name} > {n}')


def _exceeds(a: str, b: str) -> Condition:
    return Condition(f"{a} > {b}", lambda s: s[a] > s[b], f'"{a}": lambda {a}, {b}: {a} <= {b}')


def _differs(a: str, b: str) -> Condition:
    return Condition(f"{a} ≠ {b}", lambda s: s[a] != s[b], f'"{a}": lambda {a}, {b}: {a} == {b}')


def _not_a_multiple(name: str, tile: int) -> Condition:
    rule = f'"{name}": lambda {name}: {name} % {tile} == 0'
    return Condition(f"{name} is not a multiple of {tile}", lambda s: s[name] % tile > 0, rule)
