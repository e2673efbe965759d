"""The cases that every operation gets, whether it is one of refnet's layers or a user's formula."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from refnet.testing.cases.hard import hard_inputs, varied_inputs
from refnet.testing.cases.patterns import MANY_ROWS
from refnet.testing.cases.request import CaseInputs, CaseRequest, distinct
from refnet.testing.cases.shapes import ROWS
from refnet.testing.cases.sweep import (
    CASE_WORK,
    LONG_WORK,
    cheap,
    sweep,
    with_room,
)
from refnet.testing.cases.values import in_domain
from refnet.testing.sizes import Sizes

# Each width with a number of rows. The narrowest can be checked by hand, and 33 columns by 63 rows
# are enough to show that errors are biased.
RANDOM = [(1, 2), (2, 2), (3, 2), (8, 67), (33, 63), (128, 35), (1025, 2)]
WIDEST_OF_MANY_ROWS = 16


def all_inputs(request: CaseRequest) -> Iterator[CaseInputs]:
    swept = request.draw("sizes", *sweep(request)) if request.wants("sizes") else ()
    own = request.inputs.extra(request)
    for case in chain(_ordinary(request), hard_inputs(request), own, swept):
        # Whatever its kind, a case with this many rows is skipped along with "many-rows".
        is_tall = any(n > 2**16 for x in case.inputs for n in np.shape(x)[:-1])
        yield from request.inputs.finish(
            request, case._replace(tags=case.tags + ("many-rows",) * is_tall)
        )


def _ordinary(request: CaseRequest) -> Iterator[CaseInputs]:
    """Ordinary values, in every way in which a kernel may be handed them."""
    width = request.widths[:1]
    rows = [name for name in request.names if name not in request.widths][:1]

    def matrix(m: int, n: int) -> Sizes:
        return dict.fromkeys(rows, m) | dict.fromkeys(width, n)

    yield from request.draw("random", {})
    if request.wants("random"):
        others = cheap(request, *(matrix(m, n) for n, m in RANDOM))
        yield from request.draw("random", *(s for s in others if s != request.fit({})))
    for kind in filter(request.wants, ("strided", "second-call")):
        sizes = [{}, *cheap(request, matrix(4, 33), matrix(32, 128))]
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
    if 0 in varied_inputs(request) and len(x := case.inputs[0]) > 2**16:
        x = in_domain(request.arguments[0], np.concatenate([x[:65_535], 8 * x[65_535:]]))
        return case._replace(inputs=(x, *case.inputs[1:]))
    return case
