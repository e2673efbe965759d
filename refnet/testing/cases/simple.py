"""Cases for the layers that take one array and work on its rows, or on each element."""

import math
from collections.abc import Iterator

import numpy as np

from refnet.testing.cases.brief import Brief, Draft, along
from refnet.testing.cases.rows import SOME_WIDTHS

LOGITS = (
    "one-hot",
    "constant",
    "padding",
    "overflow",
    "negative",
    "offset",
    "wide-range",
    "masked",
    "masked-row",
    "long-sum",
)


def softmax(brief: Brief) -> Iterator[Draft]:
    for kind, _, x in brief.rows(*LOGITS):
        yield Draft(kind, x.shape[-1], (along(x, brief.option("axis")),))


def norm(brief: Brief) -> Iterator[Draft]:
    given = brief.option("normalized_shape")
    shape = None if given is None else np.atleast_1d(given).tolist()
    kinds = ("one-hot", "constant", "padding", "large-mean", "tiny", "large-sum")
    for kind, _, x in brief.rows(*kinds, width=shape and math.prod(shape)):
        n = x.shape[-1]
        if brief.option("eps") or np.ptp(x.astype(brief.dtype), axis=-1).all():  # or it is 0 / 0
            yield Draft(
                kind, n, (x.reshape(*x.shape[:-1], *shape or [n]),), {"normalized_shape": n}
            )

    # The parameters' gradients are sums too, down the columns.
    x = brief.rng("long-sum").normal(size=(4096, *(shape or [8])))
    if x[0].size <= 256:
        yield Draft("long-sum", x[0].size, (x,), {"normalized_shape": 8}, dy=np.ones(x.shape))


def activation(brief: Brief) -> Iterator[Draft]:
    for kind, _, x in brief.rows("tails", "kink", "overflow", "nan"):
        yield Draft(kind, x.shape[-1], (np.concatenate([x, -x]) if kind == "overflow" else x,))


def dropout(brief: Brief) -> Iterator[Draft]:
    for kind, _, x in brief.rows():
        if kind != "huge":  # no zeros, so that the mask can be read from the output
            yield Draft(kind, x.shape[-1], (x + np.copysign(0.5, x),))
    for n in (64, 4099):
        yield Draft("seed", n, (np.ones((4, n)),))


def reduction(brief: Brief) -> Iterator[Draft]:
    kinds: tuple[str, ...] = ("one-hot", "nan", "constant")
    if brief.option("op") in ("min", "max"):
        kinds += ("negative", "positive", "ties")
    else:
        kinds += ("integers", "padding", "large-sum", "long-sum")
    for kind, _, x in brief.rows(*kinds):
        for rows in _for_axes(x, brief.option("axis"), brief.option("end_axis"), kind):
            yield Draft(kind, x.shape[-1], (rows,))


def _for_axes(x: np.ndarray, first: int, last: int, kind: str) -> list[np.ndarray]:
    """x in a shape that the axes fit, or a row at a time if they would add all its rows up."""
    for rank in range(x.ndim, x.ndim + abs(first) + abs(last) + 1):
        if all(-rank <= axis < rank for axis in (first, last)) and first % rank <= last % rank:
            break
    first, last = first % rank, last % rank
    x = x.reshape(x.shape[:-1] + (1,) * (rank - x.ndim) + x.shape[-1:])
    if last - first + 1 < rank:
        return [x if first > 0 and last == rank - 1 else np.moveaxis(x, (0, -1), (first - 1, last))]
    if kind in ("strided", "rank", "many-rows"):
        return [x]
    return np.split(x, len(x))[: 1 if kind == "random" else None]


def any_layer(brief: Brief) -> Iterator[Draft]:
    """For a user's own layer of one input. Its options hint at the widths that it takes."""
    kinds = ("one-hot", "constant", "padding", "tiny", "overflow", "negative", "tails")
    sizes = sorted({size for size in brief.options.values() if type(size) is int and size > 0})
    for width in (None, *(size for size in sizes if size not in SOME_WIDTHS)):
        for kind, _, x in brief.rows(*kinds, width=width):
            yield Draft(kind, x.shape[-1], (x,))
