"""Casts that really round: to integers and to 8-bit floats. Each is a step function."""

from typing import Any

import numpy as np

from refnet.testing.numerics.precision import rounded
from refnet.testing.numerics.tracking.array import Tracked
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.numerics.tracking.rules import MARGIN, exact_if_not_finite


def as_integers(x: Any, dtype: np.dtype) -> Any:
    """A float that is within its error of a step, as in quantisation, may land on either side."""
    integers = plain(x).astype(dtype)
    if not isinstance(x, Tracked) or "b" in (x.dtype.kind, dtype.kind):
        return integers
    error = step_of_cast(x)(x).error if x.dtype.kind == "f" else x.error
    return Tracked(x.tracker, integers, error) if error.any() else integers


def step_of_cast(x: Tracked) -> Any:
    """A cast truncates. But a sum of whole numbers, as when a zero point is added, is exact in a
    kernel too, so it cannot fall just short and be truncated to the integer below.
    """
    return np.rint if np.array_equal(x.value, np.rint(x.value)) else np.trunc


def as_float8(x: Any, dtype: np.dtype) -> Any:
    """The nearest numbers of this type, in float64. Near a midpoint, either neighbour passes."""

    def nearest(values: Any) -> np.ndarray:
        return rounded(values, dtype).astype(np.float64)

    y = nearest(plain(x))
    if not isinstance(x, Tracked):
        return y
    below, above = (nearest(x.value + side * MARGIN * x.error) for side in (-1, 1))
    mirrored = 2 * x.value - y  # on a midpoint, this is the other neighbour
    other = np.where(nearest(mirrored) == mirrored, mirrored, y)
    jump = np.max(np.abs([below - y, above - y, other - y]), axis=0)
    # As at any step, the tolerance has a quarter more for the roundings that follow.
    return Tracked(x.tracker, *exact_if_not_finite(y, 1.25 * jump / MARGIN))
