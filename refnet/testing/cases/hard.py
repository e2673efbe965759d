"""The cases of hard values: patterns along an axis, gates, mixed scales and skewed indices."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from refnet.testing.cases.patterns import PATTERNS, SOME_WIDTHS
from refnet.testing.cases.request import LARGEST, CaseInputs, CaseRequest, distinct
from refnet.testing.cases.shapes import Argument, words
from refnet.testing.cases.sweep import CASE_WORK, OVERHEAD, PART_WORK, affordable, cheap, longest
from refnet.testing.cases.values import GATE_LEVELS, gate_values, in_domain, skewed_values
from refnet.testing.sizes import Sizes

MOST_PARTS = 9  # into which a pattern is divided, if the input cannot hold all of its rows
# These patterns are also laid along the axes before the last, since a formula may reduce any axis.
ALONG_ANY_AXIS = ("one-hot", "large-mean", "overflow", "negative", "rising", "masked", "ties")
OTHER_LENGTHS = (35, 259)
# These are also tried while each other size is long, since a kernel may split any axis.
BESIDE_ANY_AXIS = ("overflow", "negative")
SCALE = 2.0**10  # With this on one input and its inverse on another, a product stays as it was.


def hard_inputs(request: CaseRequest) -> Iterator[CaseInputs]:
    yield from _patterns(request)
    own = {"rising": _long_rise, "gates": _gates, "mixed-scales": _mixed_scales, "skewed": _skewed}
    for kind, cases in own.items():
        if kind in request.inputs.kinds and request.wants(kind):
            yield from cases(request)


class Target(NamedTuple):
    """Where a pattern is laid: in which inputs, and along which size. None is the last axis."""

    kind: str
    positions: Sequence[int]
    size: str | None = None
    beside: str | None = None  # another size, which is long in place of the pattern's own


def generated_inputs(request: CaseRequest) -> Collection[int]:
    """The positions of the inputs that the operation makes by itself."""
    sizes = request.fit({})
    return () if sizes is None else request.inputs.generate(request.rng(), sizes).keys()


def varied_inputs(request: CaseRequest) -> list[int]:
    """The positions of the floats that may be given hard values."""
    own = generated_inputs(request)
    floats = (i for i, a in enumerate(request.arguments) if a.is_float and not a.is_constant)
    return [i for i in floats if i not in own]


def _patterns(request: CaseRequest) -> Iterator[CaseInputs]:
    """Each float input in turn is hard while the others are ordinary, and then all of them are."""
    kinds, varied = (
        [kind for kind in request.inputs.kinds if kind in PATTERNS],
        varied_inputs(request),
    )
    groups = [[i] for i in varied] + ([varied] if len(varied) > 1 else [])
    targets = [Target(kind, group) for kind in kinds for group in groups]
    targets += [
        Target(kind, [i], size)
        for kind in kinds
        for i in varied
        for size in _other_sizes(request.arguments[i])
        if kind in ALONG_ANY_AXIS
    ]
    targets += [
        Target(kind, [i], beside=size)
        for kind in kinds
        for i in varied
        for size in request.names
        if kind in BESIDE_ANY_AXIS and size not in words(request.arguments[i].axes)
    ]
    for target in (target for target in targets if request.wants(target.kind)):
        yield from _laid_along(request, target, PART_WORK / len(targets))
        if len(varied) == 1 and not (target.size or target.beside):
            yield from _examples(request, target)


def _other_sizes(argument: Argument) -> list[str]:
    """Those of the axes before the last. No formula reduces the leading axes that "..." is for."""
    return words(argument.axes[1:-1] if argument.any_rank else argument.axes[:-1])


def _examples(request: CaseRequest, target: Target) -> Iterator[CaseInputs]:
    """Single rows that can be checked by hand."""
    (position,) = target.positions
    *others, last = request.arguments[position].axes or [()]
    for row in PATTERNS[target.kind].examples:
        wanted = dict.fromkeys(words(others), 1) | dict.fromkeys(words([last]), len(row))
        for case in request.draw(target.kind, *cheap(request, wanted), key=row):
            if case.inputs[position].shape[-1:] == (len(row),):
                yield _filled(request, case, target, {position: np.array([row], np.float64)})


def _laid_along(request: CaseRequest, target: Target, budget: float) -> Iterator[CaseInputs]:
    """The pattern at each of its widths that the budget allows, and always at the first."""
    lengths = OTHER_LENGTHS if target.size or target.beside else PATTERNS[target.kind].widths
    most, spent = min(2 * budget, CASE_WORK), 0.0
    for sizes in distinct(_holding(request, target, n) for n in lengths):
        work = request.work(sizes, most) + OVERHEAD
        if spent == 0 or (spent <= budget and work <= most):
            for case in _in_parts(request, target, sizes):
                spent += work
                yield case


def _in_parts(request: CaseRequest, target: Target, sizes: Sizes) -> Iterator[CaseInputs]:
    """One case with the pattern's rows, or several if the inputs hold only some at a time."""
    rng, rows, at_a_time = request.rng(target, sizes), {}, 1
    for i in target.positions:
        argument = request.arguments[i]
        n, lanes = _lanes(argument, target, sizes)
        request.check_fits(target.kind, MOST_PARTS, n)
        rows[i] = PATTERNS[target.kind].rows(rng, n, (argument.dtype or request.dtype).name)
        at_a_time = max(at_a_time, lanes)
    for start in range(0, min(len(rows[target.positions[0]]), MOST_PARTS), at_a_time):
        for case in request.draw(target.kind, sizes, key=(target, start)):
            yield _filled(request, case, target, {i: np.roll(rows[i], -start, 0) for i in rows})


def _lanes(argument: Argument, target: Target, sizes: Sizes) -> tuple[int, int]:
    """The length of the input along the pattern's axis, and how many rows of that it holds."""
    shape = argument.shape(sizes) or (1,)
    n = shape[_axis_of(argument, target)]
    return n, math.prod(shape) // n


def _axis_of(argument: Argument, target: Target) -> int:
    return next((i for i, axis in enumerate(argument.axes) if target.size in words([axis])), -1)


def _holding(request: CaseRequest, target: Target, n: int) -> Sizes | None:
    """Sizes with about n along the pattern's axis, and with room for its rows if they can.

    "spike" at a width of 33 has 33 rows, for example, so another size grows to hold those.
    """
    if target.beside:
        return affordable(request, {target.beside: n}, CASE_WORK)
    first, *_ = arguments = [request.arguments[i] for i in target.positions]
    along = [target.size] if target.size else words(a.axes[-1] for a in arguments if a.axes)
    if n > min(SOME_WIDTHS) and any(n > request.largest(name) for name in along):
        return None
    wanted = {name: min(n, request.largest(name)) for name in along}
    sizes = request.fit(wanted)
    growing = next((name for name in words(first.axes) if name not in along), None)
    if sizes is None or growing is None:
        return sizes
    length, lanes = _lanes(first, target, sizes)
    needed = math.ceil(sizes[growing] * PATTERNS[target.kind].count(length) / lanes)
    # Beside other inputs it does not shrink, since it may be the length of a sum.
    least = sizes[growing] if len(request.arguments) > 1 else 1
    return request.fit(wanted | {growing: max(needed, least)})


def _filled(
    request: CaseRequest, case: CaseInputs, target: Target, rows: dict[int, np.ndarray]
) -> CaseInputs:
    """The case, with these rows repeated to fill the inputs at their positions."""
    inputs = list(case.inputs)
    for i in rows:
        argument, x = request.arguments[i], np.atleast_1d(inputs[i]).astype(np.float64)
        lanes = np.moveaxis(x, _axis_of(argument, target), -1)
        lanes[...] = np.resize(rows[i], lanes.shape)
        inputs[i] = in_domain(argument, x.reshape(inputs[i].shape))
    return case._replace(inputs=tuple(inputs))


def _long_rise(request: CaseRequest) -> Iterator[CaseInputs]:
    """A maximum that still rises at the end of the longest row, however large a kernel's blocks."""
    varied = varied_inputs(request)
    budget = min(CASE_WORK, PART_WORK / 3 / max(len(varied), 1))
    for i in varied:
        for name in words(request.arguments[i].axes[-1:]):
            sizes = longest(request, name, budget, LARGEST)
            if sizes and sizes[name] > max(OTHER_LENGTHS):
                yield from _in_parts(request, Target("rising", [i], name), sizes)


def _gates(request: CaseRequest) -> Iterator[CaseInputs]:
    """Long runs of gates near 1, along each size in turn, so that carried state matters.

    With ordinary gates a scan forgets within a few steps, and hides what it does with older state.
    Each lane along the size stays at one level, and neighbouring lanes have different ones.
    """
    varied = varied_inputs(request)
    for name in words(axis for i in varied for axis in request.arguments[i].axes):
        if not (sizes := longest(request, name, 0.75 * PART_WORK)):
            continue
        lanes = min(math.prod(request.arguments[i].shape(sizes)) for i in varied) // sizes[name]
        is_cheap = request.work(sizes) < CASE_WORK
        for turn in range(0, GATE_LEVELS, max(lanes, 1 if is_cheap else 2)):
            for case in request.draw("gates", sizes, key=turn):
                yield _with_gates(request, case, Target("gates", varied, name), turn)


def _with_gates(request: CaseRequest, case: CaseInputs, target: Target, turn: int) -> CaseInputs:
    inputs = list(case.inputs)
    for i in target.positions:
        argument, x = request.arguments[i], inputs[i]
        pairs = zip(argument.axes, x.shape, strict=True)
        lanes = [1 if target.size in words([axis]) else n for axis, n in pairs]
        level = np.arange(math.prod(lanes)).reshape(lanes) + turn + i
        inputs[i] = gate_values(argument, case.rng, x, level)
    return case._replace(inputs=tuple(inputs))


def _mixed_scales(request: CaseRequest) -> Iterator[CaseInputs]:
    """A kernel that multiplies in another order than the formula may overflow on the way."""
    if request.dtype == np.float64:  # Then it is the reference that would run out of range.
        return
    wanted = [
        {},
        *cheap(request, dict.fromkeys(request.widths, 257), dict.fromkeys(request.names, 33)),
    ]
    for pair in list(permutations(varied_inputs(request), 2))[:12]:
        for case in request.draw("mixed-scales", *wanted, key=pair):
            inputs = list(case.inputs)
            for i, factor in zip(pair, (SCALE, 1 / SCALE), strict=True):
                inputs[i] = in_domain(request.arguments[i], factor * inputs[i])
            yield case._replace(inputs=tuple(inputs))


def _skewed(request: CaseRequest) -> Iterator[CaseInputs]:
    """Each mask and each array of indices in turn, while each of its sizes is long."""
    own = generated_inputs(request)
    for i, argument in enumerate(request.arguments):
        if argument.is_float or i in own or not argument.axes:
            continue
        long = (longest(request, name, 2 * CASE_WORK, LARGEST) for name in words(argument.axes))
        for case in request.draw("skewed", {}, *distinct(long), key=i):
            for x in skewed_values(argument, case.rng, case.inputs[i]):
                yield case._replace(inputs=(*case.inputs[:i], x, *case.inputs[i + 1 :]))
