"""The named sizes of an operation, and the rules by which a user restricts them."""

import inspect
import numbers
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

Sizes = dict[str, int]
# One value, the values to choose from, or a test whose parameters are named after the sizes.
Rule = int | Iterable[int] | Callable[..., bool]

NEIGHBOURS = 8200  # how many values are tried on either side of one that a rule refuses
LARGEST_TESTED = 2**18  # a test of one size is turned into the list of those that pass it


class Rules:
    """The sizes that a candidate takes."""

    def __init__(self, owner: object, names: Collection[str], *given: Mapping[str, Any]) -> None:
        self.choices: dict[str, Sequence[int]] = {}  # in rising order
        # The tests that tie several sizes together, each with the names of those.
        self._ties: list[tuple[list[str], Callable[..., bool]]] = []
        self.restricted: set[str] = set()
        for rules in given:
            if not isinstance(rules, Mapping):
                raise TypeError(f"sizes is {rules!r}; expected a dict, such as {{'rows': 8}}")
            for name, rule in rules.items():
                if name not in names:
                    expected = f"some of {', '.join(names)}" if names else "none"
                    raise ValueError(f"{owner} has no size {name!r}; expected {expected}")
                if rule is not None:
                    self._add(name, rule, names)

    def _add(self, name: str, rule: Any, names: Collection[str]) -> None:
        self.restricted.add(name)
        if callable(rule):
            parameters = inspect.signature(rule).parameters
            required = [key for key, p in parameters.items() if p.default is p.empty]
            if len(required) > 1 and name in required and set(required) <= set(names):
                self._ties.append((required, rule))
                return
            if len(required) != 1 or (required[0] in names and required != [name]):
                raise ValueError(
                    f"the rule for {name!r} takes ({', '.join(required)}); expected {name} and any "
                    f"others of {', '.join(names)}"
                )
            choices: Sequence[int] = list(filter(rule, range(1, LARGEST_TESTED + 1)))
            if not choices:
                raise ValueError(f"the rule for {name!r} allows no size up to {LARGEST_TESTED:,}")
        else:
            choices = _choices(name, rule)
        if name in self.choices:
            fewer, more = sorted((self.choices[name], choices), key=len)
            if not (choices := [n for n in fewer if _holds(more, n)]):
                raise ValueError(f"sizes has {name}={rule!r}, which the options or skip rule out")
        self.choices[name] = choices

    def allow(self, sizes: Sizes) -> bool:
        listed = all(
            _holds(self.choices[name], n) for name, n in sizes.items() if name in self.choices
        )
        return listed and all(self._ties_hold(name, sizes) for name in sizes)

    def _ties_hold(self, name: str, sizes: Sizes) -> bool:
        return all(
            test(*(sizes[key] for key in keys))
            for keys, test in self._ties
            if name in keys and sizes.keys() >= set(keys)
        )

    def nearest(self, wanted: Sizes, keep: Collection[str] = ()) -> Sizes | None:
        """Allowed sizes near the wanted ones, if there are any.

        Where a rule ties several sizes together, those in `keep` are the last to give way.
        """
        sizes = {name: next(self._outward_from(name, wanted)) for name in wanted}
        for name in sorted(sizes, key=lambda name: (name in keep, name not in self.restricted)):
            tried = (sizes | {name: n} for n in self._outward_from(name, sizes))
            sizes = next((s for s in tried if self._ties_hold(name, s)), sizes)
        return sizes if self.allow(sizes) else None

    def _outward_from(self, name: str, sizes: Sizes) -> Iterator[int]:
        """The allowed values of one size, starting from the wanted one.

        The search first leads away from a power of two, so that 31 and 33 stay on either side of
        32.
        """
        n = sizes[name]
        values = self.choices.get(name) or range(1, 2 * max(sizes.values()) + 1)
        at = bisect_left(values, n)
        if _holds(values, n):
            yield n
        above, below = range(at, len(values)), range(at - 1, -1, -1)
        for side in (below, above) if n > 3 and (n + 1).bit_count() == 1 else (above, below):
            yield from (values[position] for position in side[:NEIGHBOURS])
        # Further away, only the other sizes' values and ever smaller ones are worth a try.
        yield from (other for other in sizes.values() if _holds(values, other))
        yield from (values[at >> halvings] for halvings in range(1, at.bit_length() + 1))


def _holds(rising: Sequence[int], n: int) -> bool:
    at = bisect_left(rising, n)
    return at < len(rising) and rising[at] == n


def _choices(name: str, rule: Any) -> Sequence[int]:
    if isinstance(rule, range) and rule and rule.start > 0 and rule.step > 0:
        return rule
    values = list(rule) if isinstance(rule, Iterable) else [rule]
    if not values or not all(_is_size(n) for n in values):
        raise ValueError(
            f"sizes has {name}={rule!r}; expected a whole number above 0, a list or range of them, "
            f"or a test such as lambda {name}: {name} % 8 == 0"
        )
    return sorted(set(map(int, values)))


def _is_size(n: Any) -> bool:
    return isinstance(n, numbers.Integral) and not isinstance(n, bool) and int(n) > 0
