"""The cases that every operation gets, whether it is one of refnet's layers or a user's formula."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from refnet.testing.cases.patterns import MANY_ROWS, PATTERNS, SOME_WIDTHS
from refnet.testing.cases.request import CaseInputs, CaseRequest, distinct
from refnet.testing.cases.shapes import ROWS, Argument, words
from refnet.testing.cases.sweep import (
    CASE_WORK,
    LONG_WORK,
    OVERHEAD,
    PART_WORK,
    affordable,
    longest,
    sweep,
    with_room,
)
from refnet.testing.cases.values import GATE_LEVELS, gate_values, in_domain
from refnet.testing.sizes import Sizes

# Each width with a number of rows. The narrowest can be checked by hand, and 33 columns by 63 rows
# are enough to show that errors are biased.
RANDOM = [(1, 2), (2, 2), (3, 2), (8, 67), (33, 63), (128, 35), (1025, 2)]
MOST_PARTS = 9  # into which a pattern is divided, if the input cannot hold all of its rows
# These patterns are also laid along the axes before the last, since a formula may reduce any axis.
ALONG_ANY_AXIS = ("one-hot", "large-mean", "overflow", "negative", "rising", "masked", "ties")
WIDEST_OF_MANY_ROWS = 16
OTHER_LENGTHS = (35, 259)


def all_inputs(request: CaseRequest) -> Iterator[CaseInputs]:
    swept = request.draw("sizes", *sweep(request)) if request.wants("sizes") else ()
    own = request.inputs.extra(request)
    for case in chain(_ordinary(request), _hard(request), _gates(request), own, swept):
        # Whatever its kind, a case with this many rows is skipped along with "many-rows".
        is_tall = any(n > 2**16 for x in case.inputs for n in np.shape(x)[:-1])
        yield from request.inputs.finish(
            request, case._replace(tags=case.tags + ("many-rows",) * is_tall)
        )


def _cheap(request: CaseRequest, *wanted: Sizes, budget: float = CASE_WORK / 4) -> list[Sizes]:
    return distinct(affordable(request, sizes, budget) for sizes in wanted)


def _ordinary(request: CaseRequest) -> Iterator[CaseInputs]:
    """Ordinary values, in every way in which a kernel may be handed them."""
    width = request.widths[:1]
    rows = [name for name in request.names if name not in request.widths][:1]

    def matrix(m: int, n: int) -> Sizes:
        return dict.fromkeys(rows, m) | dict.fromkeys(width, n)

    yield from request.draw("random", {})
    if request.wants("random"):
        others = _cheap(request, *(matrix(m, n) for n, m in RANDOM))
        yield from request.draw("random", *(s for s in others if s != request.fit({})))
    for kind in filter(request.wants, ("strided", "second-call")):
        sizes = [{}, *_cheap(request, matrix(4, 33), matrix(32, 128))]
        yield from request.draw(kind, *sizes)
        if kind == "second-call":  # `list_cases` puts these in the buffers of those before.
            yield from request.draw(kind, *sizes, key="new contents")
    if any(argument.any_rank for argument in request.arguments):
        for leading, n in (((2, 3), 3), ((3, 3), 33), ((2, 3, 2), 8)):
            for case in request.draw("rank", {ROWS: math.prod(leading)} | dict.fromkeys(width, n)):
                yield _with_leading_axes(request, case, leading)
    if rows and width:
        yield from _tall(request, rows[0], width[0])


def _with_leading_axes(
    request: CaseRequest, case: CaseInputs, leading: tuple[int, ...]
) -> CaseInputs:
    if case.sizes[ROWS] != math.prod(leading):  # The user allows other numbers of rows only.
        first = math.gcd(case.sizes[ROWS], 6)
        leading = (first, case.sizes[ROWS] // first)
    pairs = zip(request.arguments, case.inputs, strict=True)
    return case._replace(
        inputs=tuple(x.reshape(*leading, *x.shape[1:]) if a.any_rank else x for a, x in pairs)
    )


def _tall(request: CaseRequest, rows: str, width: str) -> Iterator[CaseInputs]:
    """The kinds that need many rows."""
    # The gradient of a weight is a sum down the columns.
    if request.wants("long-sum") and request.largest(rows) >= 4096:
        for case in request.draw(
            "long-sum", *distinct([with_room(request, {rows: 4096}, 2 * CASE_WORK)])
        ):
            yield case._replace(dy=1.0)
    # Where the options make the rows wide, this kind is left out.
    narrowest = request.fit({width: 1})
    if request.wants("many-rows") and narrowest and request.width(narrowest) <= WIDEST_OF_MANY_ROWS:
        sizes = with_room(request, {rows: MANY_ROWS}, CASE_WORK / 2)
        sizes = sizes or request.fit({rows: MANY_ROWS}, request.small(most=1))
        if sizes and sizes[rows] > 2**16 and request.work(sizes, LONG_WORK) <= LONG_WORK:
            yield from (_with_large_last_rows(request, c) for c in request.draw("many-rows", sizes))
    # A huge case repeats these rows. 2³¹ is no multiple of 7, so an offset that wraps lands on a
    # different row.
    is_batched = all(argument.axes[:1] == (((rows,),),) for argument in request.arguments)
    if is_batched and request.arguments and rows not in request.rules.restricted:
        yield from request.draw("huge", {rows: 7, width: min(4096, request.largest(width))})


def _with_large_last_rows(request: CaseRequest, case: CaseInputs) -> CaseInputs:
    """Skipping the rows past a 16-bit index then changes even a mean over all of them."""
    if 0 in _varied(request) and len(x := case.inputs[0]) > 2**16:
        x = in_domain(request.arguments[0], np.concatenate([x[:65_535], 8 * x[65_535:]]))
        return case._replace(inputs=(x, *case.inputs[1:]))
    return case


# Hard values


class Target(NamedTuple):
    """Where a pattern is laid: in which inputs, and along which size. None is the last axis."""

    kind: str
    positions: Sequence[int]
    size: str | None = None


def _varied(request: CaseRequest) -> list[int]:
    """The positions of the inputs that may be given hard values."""
    sizes = request.fit({})
    own = request.inputs.generate(request.rng(), sizes) if sizes is not None else {}
    floats = (i for i, a in enumerate(request.arguments) if a.is_float and not a.is_constant)
    return [i for i in floats if i not in own]


def _hard(request: CaseRequest) -> Iterator[CaseInputs]:
    """Each float input in turn is hard while the others are ordinary, and then all of them are."""
    kinds, varied = [kind for kind in request.inputs.kinds if kind in PATTERNS], _varied(request)
    groups = [[i] for i in varied] + ([varied] if len(varied) > 1 else [])
    targets = [Target(kind, group) for kind in kinds for group in groups]
    targets += [
        Target(kind, [i], size)
        for kind in kinds
        for i in varied
        for size in _other_sizes(request.arguments[i])
        if kind in ALONG_ANY_AXIS
    ]
    for target in (target for target in targets if request.wants(target.kind)):
        yield from _laid_along(request, target, PART_WORK / len(targets))
        if len(varied) == 1 and target.size is None:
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
        for case in request.draw(target.kind, *_cheap(request, wanted), key=row):
            if case.inputs[position].shape[-1:] == (len(row),):
                yield _filled(request, case, target, {position: np.array([row], np.float64)})


def _laid_along(request: CaseRequest, target: Target, budget: float) -> Iterator[CaseInputs]:
    """The pattern at each of its widths that the budget allows, and always at the first."""
    lengths = OTHER_LENGTHS if target.size else PATTERNS[target.kind].widths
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


def _gates(request: CaseRequest) -> Iterator[CaseInputs]:
    """Long runs of gates near 1, along each size in turn, so that carried state matters.

    With ordinary gates a scan forgets within a few steps, and hides what it does with older state.
    Each lane along the size stays at one level, and neighbouring lanes have different ones.
    """
    if "gates" not in request.inputs.kinds or not request.wants("gates"):
        return
    varied = _varied(request)
    for name in words(axis for i in varied for axis in request.arguments[i].axes):
        if not (sizes := longest(request, name, 1.5 * PART_WORK / min(len(request.names), 2))):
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
