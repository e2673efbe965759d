"""The values of one input, which always lie in the domain that `shapes` gives it."""

import math

import numpy as np
from numpy.random import Generator

from refnet.core.checks import Shape
from refnet.testing.cases.patterns import ordinary
from refnet.testing.cases.shapes import Argument, length
from refnet.testing.numerics.precision import is_float8, largest
from refnet.testing.sizes import Sizes

SMALLEST_POSITIVE = 1e-4  # a normal number in every dtype of 16 bits or more
LARGEST_INTEGER = 2**15  # unless a range is given. The products of larger ones would overflow.
GATE_LEVELS = 4
WIDE_RANGE = 20


def ordinary_values(argument: Argument, rng: Generator, sizes: Sizes) -> np.ndarray:
    shape = argument.shape(sizes)
    if not argument.is_float:
        return _in_order(argument, _integers(argument, rng, sizes))
    if math.isfinite(argument.low):
        return in_domain(argument, _in_a_range(argument.low, argument.high, rng, shape))
    return in_domain(argument, ordinary(rng, shape))


def _in_a_range(low: float, high: float, rng: Generator, shape: Shape) -> np.ndarray:
    """Evenly spread values. In a wide range, every other row is of ordinary size instead.

    Logits that are spread over ±1,000 have one winner, and would hide a fault in all the others.
    """
    spread = low + (high - low) * rng.uniform(0.02, 0.98, shape)
    if high - low <= WIDE_RANGE:
        return spread
    middle, near = np.clip(0, low, high), ordinary(rng, shape)
    near = np.where((low < middle + near) & (middle + near < high), middle + near, middle - near)
    rows = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1) if shape else 0
    return np.where((rows + rng.integers(2)) % 2, near, spread)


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


def skewed_values(argument: Argument, rng: Generator, x: np.ndarray) -> list[np.ndarray]:
    """Uneven masks and indices, of the kinds that real routing, padding and sparsity give."""
    if x.dtype == bool:
        # Blocks of an eighth of each axis leave whole tiles empty, and others full.
        blocks = np.ix_(*(np.arange(n) >> max(n.bit_length() - 4, 0) for n in x.shape))
        coarse = rng.random([min(n, 16) for n in x.shape]) < 0.3
        rare = rng.random(x.shape) < 0.005
        return [rare, ~rare, coarse[blocks]]
    if argument.domain == "index below":
        return [_in_order(argument, np.where(rng.random(x.shape) < 0.9, x.max(), x))]
    return []
