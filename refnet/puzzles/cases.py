"""A puzzle's cases: the oracle's hard values, and a few sizes in place of its whole sweep."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refnet.testing import Case, Op, list_cases
from refnet.testing.cases.formulas import HARD_KINDS
from refnet.testing.cases.hard import OTHER_LENGTHS
from refnet.testing.cases.kinds import KINDS
from refnet.testing.cases.patterns import PATTERNS
from refnet.testing.cases.sweep import CASE_WORK
from refnet.testing.listing import request_for
from refnet.testing.numerics.passes import Results, is_gradient, named_outputs
from refnet.testing.numerics.precision import is_float, largest, stated_precision
from refnet.testing.numerics.reference import Reference
from refnet.testing.sizes import Sizes
from refnet.testing.verdicts.expected import expected_of_case
from refnet.testing.verdicts.outcomes import Outcome, judge_case

SMALL = [3, 5, 7, 6, 9, 10, 11]  # all different, so that no size can stand in for another
# Each size in turn takes these values, which are just over a warp, a usual block and the largest
# block. The length of a row is also tried at just over four times the largest block.
ALONE, LONG_ROW = (33, 257, 1025), 4099
# An operation with one size is also tried at this length, to catch a grid of a fixed size.
LONG_VECTOR = 300_007
# Hard values are laid along rows of these widths. A puzzle's arrays are contiguous and of one rank.
HARD_WIDTHS = (3, 33, 257)
PUZZLE_KINDS = [kind for kind in HARD_KINDS if kind in PATTERNS and kind != "offset"]
# The oracle's negative rows lie near -100 and -300. These factors take them below -1e5, -1e9 and
# -1e30.
FAR, FARTHER, FARTHEST = 2.0**10, 2.0**25, 2.0**100
MAX_ELEMENTS = 2**21  # in the inputs, and in the outputs, where the budgets are measured


@dataclass(frozen=True, eq=False)
class Trial:
    """A case, as `solve` sees it. In a backward pass dy is an input, and the gradients outputs."""

    case: Case
    is_backward: bool

    @property
    def inputs(self) -> list[np.ndarray]:
        """A kernel cannot index an array with no axes, so a scalar gets one."""
        upstream = named_outputs(self.case.dy).values() if self.is_backward else ()
        return [np.atleast_1d(x) for x in (*upstream, *self.case.inputs) if x is not None]

    @cached_property
    def expected(self) -> Reference:
        everything = expected_of_case(
            self.case, stated_precision(self.case.dtype), self.is_backward
        )
        return {name: y for name, y in everything.items() if is_gradient(name) == self.is_backward}

    @property
    def outputs(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and the type of each."""
        values = (expected.value for expected in self.expected.values())
        return [(y.shape or (1,), self.case.dtype if is_float(y) else y.dtype) for y in values]

    @property
    def is_long_vector(self) -> bool:
        return list(self.case.sizes.values()) == [LONG_VECTOR]

    @cached_property
    def decoy(self) -> "Trial":
        """The same sizes, with other values. Scalars stay, since kernels take those by value."""
        other = _random_case(self.case.layer, self.case.dtype, self.case.sizes, seed=1)

        def mixed(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, tuple):
                return tuple(map(mixed, ours, theirs))
            return theirs if np.ndim(ours) else ours

        inputs, dy = mixed((self.case.inputs, self.case.dy), (other.inputs, other.dy))
        return Trial(replace(other, inputs=inputs, dy=dy), self.is_backward)

    def judge(self, outputs: Sequence[np.ndarray]) -> Outcome:
        pairs = zip(self.expected.items(), outputs, strict=True)
        got: Results = {name: y.reshape(expected.value.shape) for (name, expected), y in pairs}
        return judge_case(self.case, stated_precision(self.case.dtype), self.expected, got, [])


class Trials:
    """The cases of one puzzle."""

    def __init__(
        self, op: Op, dtype: Any, measure_at: Mapping[str, int], skip: Sequence[str], backward: bool
    ) -> None:
        self._op, self._dtype, self._skip, self._backward = op, dtype, skip, backward
        self._request = request_for(op, dtype)
        self._names, self._rules = self._request.names, self._request.rules
        self._arguments = self._request.arguments
        self._made: dict[tuple[int, ...], Trial] = {}
        self._small = {name: SMALL[i % len(SMALL)] for i, name in enumerate(self._names)}

        if backward and not any(argument.has_gradient for argument in self._arguments):
            raise ValueError(f"Puzzle: backward is true, but no input of {op!r} has a gradient")
        if unknown := sorted(set(skip) - set(PUZZLE_KINDS)):
            raise ValueError(
                f"Puzzle: skip has {unknown[0]!r}; expected some of {', '.join(PUZZLE_KINDS)}"
            )
        # The oracle runs once here, so that a mistake in the Op shows now and costs no one a mark.
        first = self._at(self._rules.nearest(self._small) or self._small)
        shapes = [x.shape for x in first.inputs] + [shape for shape, _ in first.outputs]
        self._most_axes = max(map(len, shapes))
        self.measure_at = self._completed(measure_at)
        if _output_sizes(self.measured.case) != _output_sizes(self.measured.decoy.case):
            raise ValueError(f"Puzzle: the shape of the output of {op!r} depends on the values")

    def _completed(self, measure_at: Mapping[str, int]) -> Sizes:
        for name, size in measure_at.items():
            if name not in self._names or not isinstance(size, int | np.integer) or size < 1:
                raise ValueError(
                    f"Puzzle: measure_at has {name}={size!r}; expected a whole number above 0 for "
                    f"any of {', '.join(self._names)}"
                )
        given = {name: int(size) for name, size in measure_at.items()}
        wanted = dict.fromkeys(self._names, self._side(2**12)) | given
        sizes = self._rules.nearest(wanted, keep=given) or {}
        if not sizes.items() >= given.items():
            raise ValueError(f"Puzzle: measure_at is {given}, which the Op's sizes rule out")
        _check_elements("inputs", sum(math.prod(a.shape(sizes)) for a in self._arguments))
        _check_elements("outputs", sum(_output_sizes(self._at(sizes).case)))
        return sizes

    @property
    def measured(self) -> Trial:
        return self._at(self.measure_at)

    @property
    def ragged(self) -> Trial:
        """About a thousand elements in an array, in sizes that differ and fill no tile."""
        side = self._side(2**10)
        sizes = {name: side + 1 + 2 * i for i, name in enumerate(self._names)}
        return self._at(self._rules.nearest(sizes) or self.measure_at)

    @cached_property
    def in_order(self) -> list[Trial]:
        """The smallest comes first, and ordinary values before hard ones of the same size."""
        allowed = filter(None, map(self._rules.nearest, self._sizes()))
        ordinary = dict.fromkeys([*map(self._at, allowed), self.ragged, self.measured])
        cases = list(self._hard_cases())
        hard = [Trial(case, self._backward) for case in cases]
        hard += self._far_below_zero(cases)
        trials = (trial for trial in (*ordinary, *hard) if all(_output_sizes(trial.case)))
        return sorted(trials, key=lambda trial: trial.case.size)

    def _hard_cases(self) -> Iterator[Case]:
        """The oracle's, less those that are long along another axis or of another width."""
        request, widths = self._request, self._request.widths
        fitted = (request.fit(dict.fromkeys(widths, n)) for n in HARD_WIDTHS)
        wanted = {request.width(sizes) for sizes in fitted if sizes}
        skip = {*KINDS} - {"random", *PUZZLE_KINDS} | {*self._skip}
        for case in list_cases(self._op, self._dtype, skip=skip, max_width=max(wanted)):
            is_long = any(
                n in OTHER_LENGTHS for name, n in case.sizes.items() if name not in widths
            )
            if case.kind != "random" and case.width in wanted and not is_long:
                yield case

    def _far_below_zero(self, cases: list[Case]) -> Iterator[Trial]:
        """The oracle's negative rows would let a maximum start at -999, but these do not."""
        first, *others = self._arguments
        if first.domain == "positive" or math.isfinite(first.low):
            return  # An input with a domain cannot be scaled.
        for case in cases:
            if case.kind == "negative" and np.all(case.inputs[0] < -1):
                inputs = self._negative_products(case) if others else self._negative_rows(case)
                arrays = (*inputs, *named_outputs(self._op(*inputs)).values())
                if all(np.all(np.abs(1.0 * y) < largest(case.dtype) / 2) for y in arrays):
                    stored = (x.astype(y.dtype) for x, y in zip(inputs, case.inputs, strict=True))
                    yield Trial(replace(case, inputs=tuple(stored)), self._backward)

    def _negative_rows(self, case: Case) -> list[np.ndarray]:
        """We go farthest only if the formula itself works there in the dtype. A variance fails."""
        x = case.inputs[0].astype(np.float64)
        with np.errstate(all="ignore"):
            farthest = (FARTHEST * x).astype(case.dtype)
            exact = named_outputs(self._op(farthest)).values()
            params = (p.astype(case.dtype) for p in self._op.params.values())
            in_dtype = self._op._reference.function(farthest, *params)  # which takes NumPy's arrays
            rounded = map(np.asarray, named_outputs(in_dtype).values())
        pairs = zip(rounded, exact, strict=True)
        works = all(a.dtype == b.dtype and np.allclose(a, b, rtol=1e-3, atol=0) for a, b in pairs)
        return [x * (FARTHEST if works and not self._backward else FARTHER)]

    def _negative_products(self, case: Case) -> list[np.ndarray]:
        """Inputs whose dot products, such as attention's scores, are minus several million.

        Near -1e9 their rounding errors would be in the hundreds, and exp of those overflows even in
        a right kernel.
        """
        pairs = zip(self._arguments[1:], case.inputs[1:], strict=True)
        others = (np.abs(x) if a.is_float and a.low == -math.inf else x for a, x in pairs)
        return [FAR * case.inputs[0].astype(np.float64), *others]

    def _sizes(self) -> Iterator[Sizes]:
        """Triton compiles again for each size that is 1 or a multiple of 16, so few here are."""
        names, small = list(self._names), self._small
        yield dict.fromkeys(names, 1)
        yield small
        yield dict(zip(names, reversed(small.values()), strict=True))
        for name in names:
            values = [*ALONE, LONG_ROW] if name in self._request.widths else [*ALONE]
            values += self._rules.choices.get(name, ())[-1:]  # the largest that the Op allows
            alone = filter(None, (self._rules.nearest(small | {name: n}) for n in values))
            yield from (sizes for sizes in alone if self._is_cheap(sizes, share=0.1))
            yield self.measure_at | {name: self.measure_at[name] + 1}
        yield {name: size + 1 + 2 * i for i, (name, size) in enumerate(self.measure_at.items())}
        long = dict.fromkeys(names, LONG_VECTOR)
        if len(long) == 1 and self._rules.allow(long) and self._is_cheap(long, share=1):
            yield long

    def _is_cheap(self, sizes: Sizes, share: float) -> bool:
        """Whether the reference costs at most this share of what the oracle allows a case."""
        return self._request.work(sizes, share * CASE_WORK) <= share * CASE_WORK

    def _side(self, elements: int) -> int:
        """The power of two at which the array with the most axes has at least so many elements."""
        return 2 ** math.ceil(math.log2(elements) / self._most_axes)

    def _at(self, sizes: Sizes) -> Trial:
        if (key := tuple(sizes.values())) not in self._made:
            self._made[key] = Trial(_random_case(self._op, self._dtype, sizes), self._backward)
        return self._made[key]


def _random_case(op: Op, dtype: Any, sizes: Sizes, seed: int = 0) -> Case:
    return list_cases(op, dtype, sizes=sizes, skip=set(KINDS) - {"random"}, seed=seed)[0]


def _output_sizes(case: Case) -> list[int]:
    return [np.size(y) for y in named_outputs(case.layer(*case.inputs)).values()]


def _check_elements(arrays: str, count: int) -> None:
    if count > MAX_ELEMENTS:
        raise ValueError(
            f"Puzzle: at measure_at the {arrays} have {count:,} elements; "
            f"expected at most {MAX_ELEMENTS:,}"
        )
