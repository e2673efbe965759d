"""The cases that several layers share."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from refnet.core.checks import Shape
from refnet.testing.cases.limits import MAX_ELEMENTS
from refnet.testing.cases.request import CaseInputs, CaseRequest, along
from refnet.testing.cases.rows import MOST_ROWS, SOME_WIDTHS

LOGIT_KINDS = (
    "one-hot",
    "spike",
    "constant",
    "padding",
    "overflow",
    "negative",
    "offset",
    "wide-range",
    "rising",
    "masked",
    "masked-row",
    "long-sum",
)


def activation_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind, _, x in request.rows("tails", "kink", "overflow", "nan"):
        yield CaseInputs(kind, x.shape[-1], (x,))
        if kind == "overflow":
            yield CaseInputs(kind, x.shape[-1], (-x,))


def softmax_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    for kind, _, x in request.rows(*LOGIT_KINDS):
        yield CaseInputs(kind, x.shape[-1], (along(x, request.option("axis")),))


def norm_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    given = request.option("normalized_shape")
    shape = None if given is None else np.atleast_1d(given).tolist()
    kinds = ("one-hot", "constant", "padding", "large-mean", "tiny", "large-sum")
    for kind, _, x in request.rows(*kinds, width=shape and math.prod(shape)):
        n = x.shape[-1]
        # Without eps, a constant row would be 0 / 0.
        if request.option("eps") or np.ptp(x.astype(request.dtype), axis=-1).all():
            x = x.reshape(*x.shape[:-1], *shape or [n])
            yield CaseInputs(kind, n, (x,), {"normalized_shape": n})

    # The parameters' gradients are sums too, down the columns.
    n, rows = request.fit(width=math.prod(shape or [8]), rows=4096).values()
    if n <= 256:
        request.check_fits("long-sum", rows, n)
        x = request.rng("long-sum").normal(size=(rows, *(shape or [n])))
        yield CaseInputs("long-sum", n, (x,), {"normalized_shape": n}, dy=1.0)


def composite_rows(
    request: CaseRequest, width: int | None
) -> Iterator[tuple[str, Generator, np.ndarray]]:
    """Rows for a composite. Its parts meet the hardest rows, so these test how they are wired."""
    kinds = ("one-hot", "constant", "padding", "tiny", "overflow")
    return request.rows(*kinds, width=width, widths=[3, 4, 8, 31, 33, 64, 65, 128, 129])


def composite_shapes(
    request: CaseRequest, width: int | None, **other_kinds: Shape
) -> Iterator[tuple[str, Generator, Shape, int]]:
    """Each case's kind, generator, leading axes and width, for the largest composites."""
    for batch, n in enumerate([width] * 3 if width else [4, 8, 17, 32], start=1):
        yield "random", request.rng("random", batch), (batch,), n
    for kind, lead in {"strided": (2,), **other_kinds}.items():
        yield kind, request.rng(kind), lead, width or 8


def generic_cases(request: CaseRequest) -> Iterator[CaseInputs]:
    """For a user's own layer of one input. Any integer option may be the width that it takes."""
    kinds = ("one-hot", "constant", "padding", "tiny", "overflow", "negative", "tails")
    integers = sorted({value for value in request.options.values() if type(value) is int})
    widths = [n for n in integers if 0 < n * MOST_ROWS <= MAX_ELEMENTS and n not in SOME_WIDTHS]
    for width in (None, *(n for n in widths if request.rules.allow({"width": n}))):
        for kind, _, x in request.rows(*kinds, width=width):
            yield CaseInputs(kind, x.shape[-1], (x,))
