"""The inputs and the known bugs of softmax, which log-softmax and cross-entropy share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.cases.request import Inputs
from refnet.testing.known_bugs import KnownBug, WrongResult, gives
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.precision import largest, unit_roundoff
from refnet.testing.operators.shared.rows import along

LOGITS = Inputs(
    "... width",
    (
        *("one-hot", "spike", "constant", "padding", "overflow", "negative", "offset"),
        *("wide-range", "rising", "masked", "masked-row", "long-sum"),
    ),
    finish=lambda request, case: [
        case._replace(inputs=(along(case.inputs[0], request.option("axis")),))
    ],
)


def _wrong_rows(failed: WrongResult) -> np.ndarray:
    """The rows of logits whose results are wrong, which for a single loss is all of them."""
    logits, axis, wrong = failed.case.inputs[0].astype(np.float64), failed.layer.axis, failed.wrong
    rows = np.moveaxis(logits, axis, -1)
    return rows[
        wrong.any(axis) if wrong.shape == logits.shape else np.broadcast_to(wrong, rows.shape[:-1])
    ]


def _breaks_down_in(condition: Callable[[np.ndarray, float], np.ndarray]) -> Callable[..., bool]:
    """The output is NaN, infinite or 0, and only in rows that meet `condition(rows, limit)`.

    Near `limit`, exp leaves the range of the compute type.
    """

    def explains(failed: WrongResult) -> bool:
        got = failed.got[failed.wrong]
        if failed.name != OUTPUT or (np.isfinite(got) & (got != 0)).all():
            return False
        meets = condition(_wrong_rows(failed), 0.9 * np.log(largest(failed.precision.compute)))
        return bool(meets.all() if failed.result.ndim else meets.any())

    return explains


def _within_rounding_of_the_maximum(failed: WrongResult) -> bool:
    if failed.name != OUTPUT:
        return False
    value, allowed, *_ = failed.expected
    size = np.abs(_wrong_rows(failed).max(-1)).max() * 4 * unit_roundoff(failed.precision.compute)
    scale = np.expm1(size) * value if np.all((value >= 0) & (value <= 1)) and value.ndim else size
    return bool(np.all((np.abs(failed.got - value) <= allowed + scale)[failed.wrong]))


def _softmax(x: np.ndarray, axis: int, shift: Any = None, tile: int = 1) -> np.ndarray:
    """With a `tile`, the row is filled up with logits of 0."""
    padding = -x.shape[axis] % tile
    shift = (
        x.max(axis, keepdims=True, initial=0 if padding else -np.inf) if shift is None else shift
    )
    e = np.exp(x - shift)
    return e / (e.sum(axis, keepdims=True) + (padding and padding * np.exp(-shift)))


def logit_bugs(finish: Callable[..., Any]) -> list[KnownBug]:
    """`finish(layer, probabilities, *other_inputs)` gives the layer's output."""

    def formula(probabilities: Callable[..., Any], layer: Any, x: Any, *others: Any) -> Any:
        return finish(layer, probabilities(x, layer.axis), *others)

    def variant(hint: str, probabilities: Callable[..., Any]) -> KnownBug:
        return gives(hint, partial(formula, probabilities))

    def floored(floor: float, x: np.ndarray, axis: int) -> np.ndarray:
        return np.maximum(_softmax(x, axis), floor)

    return [
        KnownBug(
            "It breaks down only in rows that hold -inf: is -inf - (-inf) taken in a tile, or a "
            "thread's fragment, that is wholly masked?",
            _breaks_down_in(lambda rows, limit: np.isinf(rows).any(-1)),
        ),
        KnownBug(
            "It breaks down only in rows that are far below 0: does the maximum start at 0, and "
            "not at -inf?",
            _breaks_down_in(lambda rows, limit: rows.max(-1) < -limit),
        ),
        *(
            variant(
                "a probability that has underflowed, or been clamped, and is then put through log.",
                partial(floored, floor),
            )
            for floor in (0, float(np.finfo(np.float32).tiny), 1e-12, 1e-9, 1e-8, 1e-7)
        ),
        *(
            variant(
                f"rows padded with 0 to a multiple of {tile}: are the padding lanes counted?",
                partial(_softmax, tile=tile),
            )
            for tile in (4, 8, 16, 32, 64, 128, 256, 512, 1024)
        ),
        variant(
            "one maximum for all rows: is it taken along the axis?",
            lambda x, axis: _softmax(x, axis, shift=x.max()),
        ),
        KnownBug(
            "It breaks down only in rows that are far from 0: does exp overflow, for want of the "
            "shift by the maximum?",
            _breaks_down_in(lambda rows, limit: np.abs(rows.max(-1)) > limit),
        ),
        KnownBug(
            "Each error is within the rounding of its row's maximum: is log(sum) added to the "
            "maximum, which rounds it away, or the row scaled before the maximum is subtracted?",
            _within_rounding_of_the_maximum,
        ),
    ]
