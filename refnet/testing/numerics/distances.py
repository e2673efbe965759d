"""How far a result is from the right one, when either may hold NaN or an infinity."""

import numpy as np

from refnet.testing.numerics.precision import is_float, largest


def ratios(got: np.ndarray, expected: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Every element's error, as a fraction of what it is allowed."""
    return ratio_of(distance_between(got.astype(np.float64), expected, largest_of(got)), allowed)


def largest_of(got: np.ndarray) -> float:
    """The largest finite number of the array's type."""
    return largest(got.dtype.newbyteorder("=")) if is_float(got) else np.inf


def ratio_of(error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where((error == 0) | (allowed == np.inf), 0, np.fmin(error / allowed, np.inf))


def distance_between(got: np.ndarray, expected: np.ndarray, limit: float) -> np.ndarray:
    """|got - expected|. An infinity in `got` stands for any number beyond `limit`."""
    with np.errstate(all="ignore"):
        distance = np.abs(got - expected)
        if np.isfinite(distance).all():
            return distance
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        short_of_overflow = np.maximum(limit - np.sign(got) * expected, 0)
        distance = np.where(np.isinf(got), short_of_overflow, distance)
    return np.where(same, 0, distance)
