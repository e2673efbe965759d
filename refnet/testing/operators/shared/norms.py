"""The inputs and the known bugs of layer norm and RMS norm."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.testing.cases.request import CaseInputs, CaseRequest, Inputs
from refnet.testing.known_bugs import KnownBug, WrongResult, gives, other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.precision import unit_roundoff

ONE_PASS_HINT = (
    "It fails only where the mean is large, and by what rounding its square would lose: is the "
    "variance taken as E[x²] − E[x]²?"
)

# From the centred rows, their means and eps, to what the rows are divided by.
Spread = Callable[[np.ndarray, Any, float], np.ndarray]


def _in_the_normalized_shape(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    (x,), shape = case.inputs, request.option("normalized_shape")
    # Without eps, a constant row would be 0 / 0.
    if request.option("eps") or np.ptp(x.astype(request.dtype), axis=-1).all():
        shape = np.atleast_1d(x.shape[-1] if shape is None else shape)
        yield case._replace(inputs=(x.reshape(*x.shape[:-1], *shape),))


NORM = Inputs(
    "... width",
    ("one-hot", "constant", "padding", "large-mean", "tiny", "large-sum"),
    options={"width": "normalized_shape"},
    finish=_in_the_normalized_shape,
)


def _mean_square(centered: np.ndarray) -> np.ndarray:
    return np.square(centered).mean(-1, keepdims=True)


def _with_padding(tile: int, centered: np.ndarray, mean: Any, eps: float) -> np.ndarray:
    n = centered.shape[-1]
    return np.sqrt(_mean_square(centered) + -n % tile / n * mean**2 + eps)


def _unbiased(centered: np.ndarray, mean: Any, eps: float) -> np.ndarray:
    n = centered.shape[-1]
    return np.sqrt(_mean_square(centered) * n / max(n - 1, 1) + eps)


def _cancels_in_one_pass(failed: WrongResult) -> bool:
    def as_rows(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, failed.case.width)

    return failed.name == OUTPUT and rounding_the_mean_square_explains(failed, as_rows)


def rounding_the_mean_square_explains(
    failed: WrongResult, as_rows: Callable[[np.ndarray], np.ndarray]
) -> bool:
    """Whether rounding E[x²] accounts for the error, in every row that is wrong."""
    rows, value = as_rows(failed.case.inputs[0].astype(np.float64)), failed.expected.value
    n, wrong = rows.shape[1], as_rows(failed.wrong).any(-1)
    noise = (4 + n) * unit_roundoff(failed.precision.compute) * _mean_square(rows)[:, 0]
    relative = noise / (rows.var(-1) + failed.layer.eps)
    error = as_rows(np.abs(failed.got - value)).max(-1)
    size = as_rows(np.abs(value)).max(-1) + 1
    is_off_centre = np.abs(rows.mean(-1)) > rows.std(-1)
    return bool(np.all((is_off_centre & ((relative > 0.5) | (error <= relative * size)))[wrong]))


def norm_bugs(subtracts_mean: bool) -> list[KnownBug]:
    def formula(spread: Spread, layer: Any, x: Any, weight: Any = 1, bias: Any = 0) -> np.ndarray:
        rows = x.reshape(-1, np.prod(layer.normalized_shape))
        mean = rows.mean(-1, keepdims=True) * subtracts_mean
        return ((rows - mean) / spread(rows - mean, mean, layer.eps)).reshape(
            x.shape
        ) * weight + bias

    def variant(hint: str, spread: Spread) -> KnownBug:
        return gives(hint, partial(formula, spread))

    bugs = [
        *other_options("eps", 1e-5, 1e-6, 1e-8, 1e-12, 0, float(np.finfo(np.float32).eps), 1e-3),
        variant(
            "eps outside the root: it belongs inside.",
            lambda centered, mean, eps: np.sqrt(_mean_square(centered)) + eps,
        ),
        variant("a variance that is divided by n − 1, and not by n.", _unbiased),
    ]
    if not subtracts_mean:
        return bugs
    padding = "a variance over rows filled up to a multiple of {}: are the padding lanes counted?"
    return [
        *bugs,
        *(
            variant(padding.format(2**bits), partial(_with_padding, 2**bits))
            for bits in range(2, 11)
        ),
        KnownBug(ONE_PASS_HINT, _cancels_in_one_pass),
    ]
