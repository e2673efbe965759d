"""The values of one input, which always lie in the domain that `shapes` gives it."""

import math

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.patterns import ordinary
from refnet.testing.cases.shapes import Argument, length
from refnet.testing.numerics.precision import is_float8, largest
from refnet.testing.sizes import Sizes

SMALLEST_POSITIVE = 1e-4  # a normal number in every dtype of 16 bits or more
LARGEST_INTEGER = 2**15  # unless a range is given. The products of larger ones would overflow.
GATE_LEVELS = 4


def ordinary_values(argument: Argument, rng: Generator, sizes: Sizes) -> np.ndarray:
    shape = argument.shape(sizes)
    if not argument.is_float:
        return _in_order(argument, _integers(argument, rng, sizes))
    if math.isfinite(argument.low):
        span = argument.high - argument.low
        return in_domain(argument, argument.low + span * rng.uniform(0.02, 0.98, shape))
    return in_domain(argument, ordinary(rng, shape))


def _integers(argument: Argument, rng: Generator, sizes: Sizes) -> np.ndarray:
    """Both ends of the range occur, since those are where an index or a cast goes wrong."""
    shape, dtype = argument.shape(sizes), np.dtype(argument.dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.7)
    if argument.domain == "permutation":
        return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)
    low, high = integer_range(argument, sizes)
    x = np.array(rng.integers(low, high, shape, endpoint=True))
    if argument.domain == "offsets to":
        x[..., -1], x[..., 0] = high, 0
        return np.sort(x)
    if x.size > 1 or argument.bound:
        x.flat[0], x.flat[-1] = low, high
    return x


def integer_range(argument: Argument, sizes: Sizes) -> tuple[int, int]:
    """The least and the greatest value of an input of integers."""
    if argument.domain == "permutation":
        return 0, argument.shape(sizes)[-1] - 1
    if argument.bound:
        return 0, length(argument.bound, sizes) - (argument.domain == "index below")
    if math.isfinite(argument.low):
        return math.ceil(argument.low), math.floor(argument.high)
    limits = np.iinfo(str(argument.dtype))
    low = 1 if argument.domain == "positive" else max(limits.min, -LARGEST_INTEGER)
    return low, min(limits.max, LARGEST_INTEGER)


def fits_its_dtype(argument: Argument, sizes: Sizes) -> bool:
    """An index of 8 bits, for one, limits the size that it indexes."""
    if argument.dtype is None or argument.dtype.kind not in "iu":
        return True
    (low, high), limits = integer_range(argument, sizes), np.iinfo(argument.dtype)
    return limits.min <= low and high <= limits.max


def in_domain(argument: Argument, x: np.ndarray) -> np.ndarray:
    """The floats nearest to x that the input may hold."""
    if argument.domain == "positive":
        x = np.where(np.isinf(x) | (x == 0), 1, np.maximum(np.abs(x), SMALLEST_POSITIVE))
    if argument.dtype is not None and is_float8(argument.dtype):
        x = np.clip(x, -largest(argument.dtype), largest(argument.dtype))
    return _in_order(argument, np.asarray(np.clip(x, argument.low, argument.high)))


def _in_order(argument: Argument, x: np.ndarray) -> np.ndarray:
    return np.sort(x) if argument.is_sorted else x


def gate_values(argument: Argument, rng: Generator, x: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Values that hold a gate near 0 or 1, whatever function of them the gate is.

    `level` chooses among GATE_LEVELS ways of doing that, of which one keeps the ordinary values x.
    """
    near_zero = rng.uniform(2e-4, 1e-3, x.shape)
    if math.isfinite(argument.low):
        margin = (argument.high - argument.low) * near_zero
        levels = [argument.high - margin, argument.low + margin, argument.high - margin]
    elif argument.domain == "positive":  # such as a time step, or a decay
        levels = [near_zero, 1 - near_zero, near_zero]
    else:  # such as the input of a sigmoid, or the logarithm of a gate
        levels = [8 + x / 4, -8 + x / 4, -near_zero]
    return in_domain(argument, np.choose(level % GATE_LEVELS, [*levels, x]))
