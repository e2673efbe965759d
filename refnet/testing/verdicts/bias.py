"""Errors that lean one way, though each is within its tolerance.

Rounding to nearest errs upward as often as downward, so its errors cancel in a sum. Biased errors
add up, layer after layer and step after step. Tensor cores do truncate as they add, so the drift
that this causes is allowed.
"""

import numpy as np

from refnet.testing.numerics.precision import Precision, rounded, underflow, unit_roundoff
from refnet.testing.numerics.reference import Expected
from refnet.testing.numerics.tracking.rules import INDEPENDENT
from refnet.testing.verdicts.comparison import Comparison, failure

MAX_ELEMENTS = 2**16  # more would add time and no certainty
STANDARD_ERRORS = 6
MOST_DRIFT = 3 / 4  # of the tolerance, which TF32 reaches if one operand is constant
TRUNCATION_BIAS = 0.72  # truncation's mean relative error, in unit roundoffs: 1 / (2 ln 2)


def find_bias(
    name: str, got: np.ndarray, expected: Expected, precision: Precision
) -> Comparison | None:
    """A failure if the errors of a result that has passed element by element are biased."""
    if got.size < 2 * INDEPENDENT or got.dtype.kind in "biu":
        return None
    value, allowed, found = map(_sample, (expected.value, expected.allowed, got))
    drift = np.zeros(value.shape) if expected.drift is None else _sample(expected.drift)
    with np.errstate(all="ignore"):
        usable = np.isfinite(found + value + allowed) & (allowed > 0)
        usable &= np.abs(value) > 2**11 * underflow(got.dtype)
        # Measured from the correctly rounded result, the errors of a good kernel are mostly 0.
        nearest = rounded(value, got.dtype).astype(np.float64)
        errors = np.where(usable, found - nearest, 0)
        # Through a deep network the drift is overstated, and the tolerance is the better guide.
        share = np.fmin(drift / allowed, MOST_DRIFT)
        # A rounded constant or a library's exp may err one way throughout, by the compute type's
        # unit roundoff. Only if the result's is far larger can its own rounding be made out.
        unit = unit_roundoff(got.dtype)
        if unit <= unit_roundoff(precision.compute):
            # TF32's tolerance is mostly for its operands, whose mean error the drift includes.
            is_all_drift = precision.tf32 and expected.drift is not None
            limit = share if is_all_drift else np.maximum(share, 1 / 3)
            return _mean_error(name, value, errors / allowed, usable, limit)
        limit = share + TRUNCATION_BIAS / 2 * unit * np.abs(value) / allowed
        # To drift by half of the last place and then round gives the same result as to truncate.
        is_steady = drift < TRUNCATION_BIAS * unit * np.abs(value)
        truncation = _truncation(name, got.dtype, value, errors, usable & is_steady)
        return truncation or _mean_error(name, value, errors / allowed, usable, limit)


def _sample(x: np.ndarray) -> np.ndarray:
    """Evenly spaced rows and columns, in float64. Each element of a vector counts as a row."""
    x = np.reshape(x, (-1, np.shape(x)[-1] if np.ndim(x) > 1 else 1))
    x = x[:: -(-len(x) // 1024)]
    return x[:, :: -(-x.size // MAX_ELEMENTS)].astype(np.float64)


def _truncation(
    name: str, dtype: np.dtype, value: np.ndarray, errors: np.ndarray, usable: np.ndarray
) -> Comparison | None:
    """A failure if the result was truncated, and not rounded to nearest.

    The two differ only where rounding leads away from 0, and there by one unit in the last place.
    """
    nearest = rounded(value, dtype)
    rounds_away = usable & (np.abs(nearest.astype(np.float64)) > np.abs(value))
    if len(np.unique(value[rounds_away])) < INDEPENDENT:
        return None
    # In sign-and-magnitude form, the next number toward 0 has a bit pattern that is 1 less.
    truncated = (nearest.view(f"u{dtype.itemsize}") - rounds_away).view(dtype)
    agrees = errors == truncated.astype(np.float64) - nearest.astype(np.float64)
    if min(np.mean(agrees[rounds_away]), np.mean(agrees[usable])) < 0.9:
        return None
    at = np.argmax(rounds_away & agrees)
    return failure(
        name,
        f"is truncated to {dtype}, and not rounded to nearest: {value.flat[at]:.7g} is stored as "
        f"{float(truncated.flat[at]):.7g}, and not as {float(nearest.flat[at]):.7g}",
    )


def _mean_error(
    name: str, value: np.ndarray, errors: np.ndarray, usable: np.ndarray, limits: np.ndarray
) -> Comparison | None:
    """Whether the mean error, as a fraction of the tolerance, is beyond chance and beyond a limit.

    The elements of a row often share an error, such as that of their sum. So each row counts as one
    observation, and equal rows count once.
    """
    counts = usable.sum(axis=1)

    def row_means(x: np.ndarray) -> np.ndarray:
        return (np.where(usable, x, 0).sum(axis=1) / counts)[counts > 0]

    _, distinct = np.unique(row_means(np.square(value)), return_index=True)
    if len(distinct) < INDEPENDENT:
        return None
    limit = row_means(limits).mean()
    for signs, ways in ((np.sign(value), ("toward 0", "away from 0")), (1, ("down", "up"))):
        means = row_means(signs * errors)[distinct]
        mean = means.mean()
        if abs(mean) > limit + STANDARD_ERRORS * means.std() / np.sqrt(len(means)):
            how = f"lean {ways[int(mean > 0)]}, by {abs(mean):.0%} of their tolerance on average"
            return failure(name, f"is biased: its errors {how}")
    return None
