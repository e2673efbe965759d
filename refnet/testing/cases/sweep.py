"""The sweep over an operation's sizes: each one alone, and then every pair (pairwise testing).

Kernels work in tiles whose sides are powers of two, so faults hide on either side of those. A fault
in a path that is taken only for wide rows may also need many rows to show, and pairs find that.
"""

import math
from itertools import count, permutations, takewhile

from refnet.testing.sizes import Rules, Sizes, SizeSpec

ALONE = sorted(
    {1, 2, 3}
    | {2**bits + step for bits in range(2, 9) for step in (-1, 0, 1)}
    | {2**bits + step for bits in range(9, 13) for step in (0, 1)}
    | {2**bits + 1 for bits in range(13, 17)}
)
# Pairs of sizes that leave a partial tile along one axis, along both, or along neither. Each pair
# is also tried with its two sizes exchanged.
SMALL_PAIRS = [(33, 64), (65, 31), (32, 128), (129, 129)]
PAST_A_TILE = [2**bits + 1 for bits in range(5, 17)]
# Each of these is paired with the largest other size that the budget allows.
PARTNERS = [1, 9, 33, 129, 513, 1025]
SMALL = [3, 5, 7, 6, 9, 10, 11]  # all different, so that no size can stand in for another
FEW_CHOICES = 16  # a user's list of up to this many values is run in full


def sweep(spec: SizeSpec, rules: Rules, max_width: float) -> list[Sizes]:
    """Sizes that obey the rules and stay within the spec's budget, each once."""
    turns = count()

    def most(name: str) -> float:
        size = spec.sizes[name]
        return min(size.largest, max_width) if size.is_width else size.largest

    def around(chosen: Sizes, turn: int) -> Sizes | None:
        """The chosen sizes with small values for the rest, which rotate with `turn`."""
        small = {
            name: size.usual or SMALL[(position + turn) % max(len(spec.sizes), 3) % len(SMALL)]
            for position, (name, size) in enumerate(spec.sizes.items())
        }
        small = {name: int(min(n, most(name))) or 1 for name, n in small.items()}
        return rules.nearest(small | chosen, keep=chosen)

    def affordable(chosen: Sizes, budget: float) -> Sizes | None:
        if not all(spec.sizes[name].smallest <= n <= most(name) for name, n in chosen.items()):
            return None
        turn, ones = next(turns), {name: 1 for name, size in spec.sizes.items() if size.usual}
        tried = (around(sizes, turn) for sizes in (chosen, ones | chosen))
        return next((sizes for sizes in tried if sizes and spec.work(sizes) <= budget), None)

    def rising(fixed: Sizes, name: str, values: list[int], budget: float) -> list[Sizes | None]:
        """The sizes with each of these values for `name`, until one is too large."""
        return list(takewhile(bool, (affordable(fixed | {name: n}, budget) for n in values)))

    found: list[Sizes | None] = []
    for name in spec.sizes:
        if len(listed := rules.choices.get(name, ())) <= FEW_CHOICES:
            found += [around({name: n}, 0) for n in listed]
        alone = [n for n in ALONE if n >= spec.sizes[name].smallest]
        found += rising({}, name, alone, spec.max_work)
    for first, second in permutations(spec.sizes, 2):
        is_main = {first, second} == set(spec.main_pair or ())
        budget = spec.max_work / (1 if is_main else math.comb(len(spec.sizes), 2))
        found += [affordable({first: m, second: n}, budget) for m, n in SMALL_PAIRS]
        for m in PARTNERS:
            found += rising({first: m}, second, [n for n in PAST_A_TILE if n >= m], budget)[-1:]
    return list({tuple(sizes.values()): sizes for sizes in found if sizes}.values())
