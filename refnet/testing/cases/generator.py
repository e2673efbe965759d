"""The cases that every operation gets, whether it is one of refnet's layers or a user's formula."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from refnet.testing.cases.patterns import MANY_ROWS, PATTERNS
from refnet.testing.cases.request import CaseInputs, CaseRequest, distinct
from refnet.testing.cases.shapes import ROWS, Argument, words
from refnet.testing.cases.sweep import CASE_WORK, OVERHEAD, PART_WORK, affordable, longest, sweep
from refnet.testing.cases.values import GATE_LEVELS, gate_values, in_domain
from refnet.testing.sizes import Sizes

# Each width with a number of rows. The narrowest can be checked by hand, and 33 columns by 63 rows
# are enough to show that errors are biased.
RANDOM = [(1, 2), (2, 2), (3, 2), (8, 67), (33, 63), (128, 35), (1025, 2)]
MOST_PARTS = 9  # into which a pattern is divided, if the input cannot hold all of its rows
# These patterns are also laid along the axes before the last, since a formula may reduce any axis.
ALONG_ANY_AXIS = ("one-hot", "large-mean", "overflow", "negative", "rising", "masked", "ties")
OTHER_LENGTHS = (35, 259)


def generate(request: CaseRequest) -> Iterator[CaseInputs]:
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
    if request.wants("long-sum"):  # The gradient of a weight is a sum down the columns.
        for case in request.draw("long-sum", *_cheap(request, {rows: 4096}, budget=CASE_WORK)):
            yield case._replace(dy=1.0)
    if request.wants("many-rows"):
        narrow = (request.small(most=most) for most in (3, 2, 1))
        tried = (affordable(request, {rows: MANY_ROWS}, 2 * CASE_WORK, s, True) for s in narrow)
        sizes = next(filter(None, tried), None)
        for case in request.draw("many-rows", sizes) if sizes and sizes[rows] > 2**16 else ():
            yield _with_large_last_rows(request, case)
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
    groups = [[i] for i in varied] + [varied] * (len(varied) > 1)
    targets = [Target(kind, group) for kind in kinds for group in groups]
    targets += [
        Target(kind, [i], size)
        for kind in kinds
        for i in varied
        for size in words(request.arguments[i].axes[request.arguments[i].any_rank : -1])
        if kind in ALONG_ANY_AXIS
    ]
    for target in (target for target in targets if request.wants(target.kind)):
        yield from _laid_along(request, target, PART_WORK / len(targets))
        if len(varied) == 1 and target.size is None:
            yield from _examples(request, target)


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
    pattern, spent = PATTERNS[target.kind], 0.0
    lengths = OTHER_LENGTHS if target.size else pattern.widths
    for sizes in distinct(_holding(request, target, n) for n in lengths):
        work = request.work(sizes, min(2 * budget, CASE_WORK)) + OVERHEAD
        if spent and (spent > budget or work > min(2 * budget, CASE_WORK)):
            continue
        rng, rows, held = request.rng(target, sizes), {}, []
        for i in target.positions:
            argument = request.arguments[i]
            shape = argument.shape(sizes) or (1,)
            n = shape[_axis_of(argument, target)]
            request.check_fits(target.kind, MOST_PARTS, n)
            rows[i] = pattern.rows(rng, n, (argument.dtype or request.dtype).name)
            held.append(math.prod(shape) // n)
        for start in range(0, min(len(rows[target.positions[0]]), MOST_PARTS), max(held)):
            spent += work
            for case in request.draw(target.kind, sizes, key=(target, start)):
                part = {i: np.roll(rows[i], -start, axis=0) for i in rows}
                yield _filled(request, case, target, part)


def _axis_of(argument: Argument, target: Target) -> int:
    return next((i for i, axis in enumerate(argument.axes) if target.size in words([axis])), -1)


def _holding(request: CaseRequest, target: Target, n: int) -> Sizes | None:
    """Sizes with about n along the pattern's axis, and with room for its rows if they can."""
    arguments = [request.arguments[i] for i in target.positions]
    along = [target.size] if target.size else words(a.axes[-1] for a in arguments if a.axes)
    wanted, first = dict.fromkeys(along, n), arguments[0]
    if n > 3 and any(n > request.largest(name) for name in along):
        return None
    sizes = request.fit(wanted)
    others = [name for name in words(first.axes) if name not in along]
    if not sizes or not others:
        return sizes
    shape = first.shape(sizes)
    count = PATTERNS[target.kind].count(shape[_axis_of(first, target)])
    needed = math.ceil(count * sizes[others[0]] * shape[_axis_of(first, target)] / math.prod(shape))
    least = sizes[others[0]] if len(request.arguments) > 1 else 1
    return request.fit(wanted | {others[0]: max(needed, least)})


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
