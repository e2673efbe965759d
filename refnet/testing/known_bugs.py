"""Known bugs, each with a test of whether it explains a wrong result. Specs list their own.

A hint is given only when its test holds, since a wrong guess leads away from the fault.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refnet._util.dtypes import FLOAT_TYPES
from refnet.testing.cases.case import Case
from refnet.testing.numerics.distances import ratios
from refnet.testing.numerics.passes import OUTPUT, is_gradient, map_outputs
from refnet.testing.numerics.precision import Precision, is_float, largest, rounded
from refnet.testing.numerics.reference import Expected, Reference

MOST = 0.95  # the share of the elements that must be what a bug would give


@dataclass(frozen=True, eq=False)
class WrongResult:
    """One tensor that failed in one case."""

    case: Case
    precision: Precision
    name: str
    result: np.ndarray  # as it was returned
    expected: Expected
    # function(case, precision, backward) gives the reference for any other case.
    expected_of: Callable[[Case, Precision, bool], Reference]

    @property
    def got(self) -> np.ndarray:
        return self.result.astype(np.float64)

    @property
    def wrong(self) -> np.ndarray:
        return ratios(self.result, self.expected.value, self.expected.allowed) > 1

    @cached_property
    def layer(self) -> Any:
        return self.case.build()

    @property
    def arguments(self) -> list[Any]:
        """What the failing pass was given, as a kernel holds it in registers."""
        arrays = [self.case.dy] * is_gradient(self.name) + list(self.case.arguments)
        return [x.astype(self.precision.accumulator) if is_float(x) else x for x in arrays]

    def matches(self, values: Any) -> bool:
        """Whether these values are wrong where the result is, and in the same way."""
        values, (right, allowed, *_) = rounded(values, self.result.dtype), self.expected
        if values.shape != right.shape:
            return False
        either = self.wrong | (ratios(values, right, allowed) > 1)
        got, values = self.got, values.astype(np.float64)
        room = 2 * allowed + 0.05 * np.abs(np.nan_to_num(values - right, posinf=0, neginf=0))
        # A wrong element must also be nearer to these values than to the right ones.
        room = np.where(self.wrong, np.fmin(room, np.abs(got - right) / 2), room)
        alike = (np.abs(got - values) <= room) | ~(np.isfinite(got) | np.isfinite(values))
        return bool(np.mean(alike[either]) >= MOST)

    def reference_for(self, case: Case, precision: Precision | None = None) -> Expected:
        if case.seed is not None:
            raise ValueError("the reference would draw another mask")
        found = self.expected_of(case, precision or self.precision, is_gradient(self.name))
        return found[self.name]


class KnownBug(NamedTuple):
    hint: str  # what the test has shown, and the question to ask of the code
    explains: Callable[[WrongResult], bool]


def gives(hint: str, formula: Callable[..., Any], tensor: str = OUTPUT) -> KnownBug:
    """The bug in `formula(layer, *arguments)`, which gets dy first for a gradient."""

    def explains(failed: WrongResult) -> bool:
        return failed.name == tensor and failed.matches(formula(failed.layer, *failed.arguments))

    return KnownBug(f"The result is that of {hint}", explains)


def other_options(name: str, *values: Any) -> Iterator[KnownBug]:
    """The layer itself, with one option changed."""

    def with_value(value: Any) -> KnownBug:
        def explains(failed: WrongResult) -> bool:
            case = replace(failed.case, options=failed.case.options | {name: value})
            return failed.matches(failed.reference_for(case).value)

        question = "is that meant? Then give it in the options"
        return KnownBug(f"The result is that for {name}={value!r}: {question}.", explains)

    return map(with_value, values)


def _overflows(failed: WrongResult) -> bool:
    inputs = [np.abs(x.astype(np.float64)) for x in failed.case.inputs if is_float(x)]
    most = max((x.max(initial=0) for x in inputs), default=0)
    is_large = np.log(largest(failed.precision.compute)) / 2 < most < np.inf
    return bool(is_large and not np.isfinite(failed.got[failed.wrong]).any())


def _ignores_dy(failed: WrongResult) -> bool:
    if not is_gradient(failed.name):
        return False
    ones = map_outputs(lambda part: part if part is None else np.ones_like(part), failed.case.dy)
    return failed.matches(failed.reference_for(replace(failed.case, dy=ones)).value)


def _stored_as(dtype: str) -> KnownBug:
    def explains(failed: WrongResult) -> bool:
        narrow = FLOAT_TYPES[dtype].dtype
        is_narrow = np.array_equal(rounded(failed.got, narrow), failed.got, equal_nan=True)
        if narrow.itemsize >= failed.result.itemsize or not is_narrow:
            return False
        return failed.matches(rounded(failed.expected.value, narrow))

    return KnownBug(
        f"The result is the right one rounded to {dtype}: is it stored so on the way?", explains
    )


OVERFLOW = KnownBug(
    "Every wrong element is NaN or infinite, and comes from large inputs: does exp overflow, or "
    "something else, perhaps in a branch not taken?",
    _overflows,
)
GENERAL_BUGS = [
    *map(_stored_as, ("bfloat16", "float16", "float32")),
    KnownBug("The gradient is that for dy = 1: is dy left out?", _ignores_dy),
    OVERFLOW,
]
