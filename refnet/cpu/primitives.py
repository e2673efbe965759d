"""What NumPy lacks: sums, maxima and counts along a row, which is axis 1, and erfc."""

from functools import singledispatch

import numpy as np

Array = np.ndarray


@singledispatch  # Another array type can register its own, as refnet.testing's does.
def row_sum(x: Array) -> Array:
    """The sum over axis 1, which is kept with size 1.

    With pairwise summation the rounding error grows only as log n (Higham, 1993). NumPy uses it
    only along the last axis. Along another it adds one term after the other, and in float32 a
    million terms of 0.1 come out 1% too large.
    """
    n = x.shape[1]
    if n <= 128 or x.shape[2:] in ((), (1,)):
        return x.sum(axis=1, keepdims=True)
    return row_sum(x[:, : n // 2]) + row_sum(x[:, n // 2 :])


def row_max(x: Array) -> Array:
    """The maximum over axis 1, kept with size 1."""
    return x.max(axis=1, keepdims=True, initial=-np.inf)


def row_count(mask: Array, dtype: np.dtype) -> Array:
    """How many are true along axis 1, kept with size 1, as floats."""
    return np.count_nonzero(mask, axis=1, keepdims=True).astype(dtype)


def erfc(x: Array) -> Array:
    """1 - erf(x), with all its digits in the tail. NumPy has none, so this is SciPy's."""
    from scipy import special  # Importing SciPy is slow, so it is put off until it is needed.

    return special.erfc(x)
