"""What each kind of operation does to the error. Everything here is on plain float64 arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from refnet.testing.numerics.precision import TF32_UNIT, Precision, largest, rounding, unit_roundoff

MARGIN = 4  # a result may be this many errors from the reference
# A sum is inconclusive if its tolerance passes this fraction of the sum of its terms' magnitudes.
USELESS_ALLOWANCE = 0.01
BLOCK = 128  # the longest run that a blocked sum adds in order, until n passes BLOCK²
NOTABLE_DRIFT = 64  # truncations. Fewer stay within what the test for bias allows any sum.
STRETCHES = 16  # in which a product's partial sums are followed, of at least BLOCK terms each
INDEPENDENT = 32  # It takes this many independent errors for their mean to say anything.
PRODUCT_ROWS = 512
CHUNK = 2**14  # elements at a time, so that the temporaries stay in the cache

_STEPS = {"sign", "floor", "ceil", "rint", "trunc"}
EXACT = _STEPS | {"absolute", "fabs", "negative", "positive", "copysign"}
EXACT |= {"maximum", "minimum", "fmax", "fmin"}
_ROUNDED_ONCE = {"add", "subtract", "multiply", "divide", "reciprocal", "sqrt", "square"}
_WITH_TAILS = {"exp", "expm1", "tanh", "erfc", "expit", "ndtr"}


class Pair(NamedTuple):
    value: np.ndarray
    error: np.ndarray


@dataclass
class Tracker:
    """The rules of one run, and what it met on the way."""

    precision: Precision
    exact_integer_sums: bool = False
    absolute_tails: bool = False  # exp, tanh and the like have absolute and not relative accuracy
    accurate_logs: bool = False  # a log-probability near 0 keeps its relative accuracy
    ties_in_doubt: bool = False  # x > 0 may go either way at 0, as the slope at a kink may
    only_drift: bool = False  # see `of_drift`

    from_stored_output: bool = False  # whether the running function may start from its stored y
    longest_useless_sum: int = 0
    # Whether some values were turned into a plain array, which dropped their errors.
    lost_track: bool = False
    met_drift: bool = False  # whether some product's errors may lean one way
    shares_errors: bool = False  # whether a few computed values were broadcast over many rows

    @property
    def products_per_block(self) -> int:
        """The fewest that a tensor core of any card adds at once, or 0 if none can be in use."""
        if self.precision.tf32:
            return 4
        return 8 if self.only_drift or self.precision.storage.itemsize == 2 else 0

    def of_drift(self) -> "Tracker":
        """The rules of a run that shows how far the drift of tensor cores moves each result.

        It leaves out the errors that go either way: the roundings to 16 bits, and the random part
        of each product's error.
        """
        wide = self.precision.accumulator
        precision = replace(self.precision, storage=wide, compute=wide)
        return replace(self, precision=precision, only_drift=True)


def root_sum_square(terms: Sequence[Any]) -> np.ndarray:
    # The result lies between the largest term and their sum, even if the squares leave the range.
    root = np.sqrt(reduce(np.add, map(np.square, terms)))
    return np.minimum(np.maximum(root, reduce(np.maximum, terms)), reduce(np.add, terms))


def exact_if_not_finite(value: Any, error: Any) -> Pair:
    """NaN and the infinities are exact: they must be matched as they are."""
    return Pair(np.asarray(value), np.where(np.isfinite(value), np.fmin(error, np.inf), 0))


def sensitivity(function: Callable[[Any], Any], operand: Pair, result: Any) -> np.ndarray:
    """The operand's error times the slope, which is measured over all that the error allows.

    A derivative would give nothing for |x| at 0, and infinity for a square root at 0.
    """
    reach = MARGIN * operand.error
    up, down = (np.abs(function(operand.value + step) - result) for step in (reach, -reach))
    return np.fmax(np.fmax(up, down), 0) / MARGIN


def elementwise(tracker: Tracker, function: Any, *operands: Pair) -> Pair:
    """The operands' errors, each times its slope, and one rounding, by root-sum-square."""
    arrays = [array for operand in operands for array in operand]
    shape = np.broadcast(*arrays).shape
    tracker.shares_errors |= any(_is_shared(tracker, operand, shape) for operand in operands)
    if math.prod(shape) <= CHUNK:
        return _elementwise_chunk(tracker, function, list(operands))
    access: Any = [["readonly"]] * len(arrays) + [["writeonly", "allocate"]] * 2
    chunks = np.nditer(
        [*arrays, None, None],
        ["external_loop", "buffered", "zerosize_ok"],
        access,
        op_dtypes=[np.float64] * (len(arrays) + 2),
        order="C",
        buffersize=CHUNK,
    )
    with chunks:
        for *parts, value, error in chunks:
            pairs = list(map(Pair, parts[::2], parts[1::2]))
            value[...], error[...] = _elementwise_chunk(tracker, function, pairs)
        return Pair(*chunks.operands[-2:])


def _is_shared(tracker: Tracker, operand: Pair, shape: tuple[int, ...]) -> bool:
    """Whether many rows get their error from a few values, such as each channel's 1 / √variance.

    The errors of those rows then lean one way. A constant, which is rounded once, does not count.
    """
    if not operand.value.size < INDEPENDENT <= math.prod(shape[:-1] or shape):
        return False
    return bool(np.any(operand.error > rounding(operand.value, tracker.precision.compute)))


def _elementwise_chunk(tracker: Tracker, function: Any, operands: list[Pair]) -> Pair:
    name, values = function.__name__, [operand.value for operand in operands]
    result = function(*values)

    terms: list[Any] = []
    for i, operand in enumerate(operands):
        if name in ("add", "subtract"):
            terms.append(operand.error)
        elif not operand.error.any():
            continue
        elif name == "multiply":  # the slope is known, and need not be measured
            terms.append(np.fmax(operand.error * np.abs(values[1 - i]), 0))
        else:

            def moved(x: np.ndarray, i: int = i) -> np.ndarray:
                return function(*values[:i], x, *values[i + 1 :])

            terms.append(sensitivity(moved, operand, result))
    # The product of the two errors matters where both factors are near 0, as both slopes are then.
    if name == "multiply" and len(terms) == 2:
        terms.append(np.fmax(MARGIN * operands[0].error * operands[1].error, 0))

    # A result on the other side of a step is off by the whole jump, so the tolerance needs some
    # more for the roundings that follow.
    if name in _STEPS:
        terms = [1.25 * term for term in terms]
    if name not in EXACT:
        units: Any = 1 if name in _ROUNDED_ONCE else 4 if name in ("erfc", "ndtr") else 2
        if name == "exp":  # GPUs take 2 ** (x * log2(e)), and that product rounds
            units = np.clip(np.abs(values[0]), 2, 1000)
        terms.append(rounding(result, tracker.precision.compute, units))
    if name in ("divide", "reciprocal"):  # 1 / (1 + exp(89)) is 0, since the divisor overflows
        terms.append(np.abs(result) * (np.abs(values[-1]) > largest(tracker.precision.compute) / 4))
    if tracker.absolute_tails and name in _WITH_TAILS:
        terms.append(unit_roundoff(tracker.precision.compute))
        if tracker.from_stored_output:
            terms.append(unit_roundoff(tracker.precision.storage))
    return exact_if_not_finite(result, root_sum_square(terms) if terms else 0)


def summed(tracker: Tracker, terms: Pair, add_up: Callable[[Any], Any], n: Any) -> Pair:
    """A sum of n terms. Their errors add in full, since a row's often have a common cause."""
    total, magnitude = add_up(terms.value), add_up(np.abs(terms.value))
    if tracker.precision.blocked:
        n = np.minimum(n, np.maximum(BLOCK, np.sqrt(n)))
    error = np.sqrt(n) * magnitude + n / 8 * np.abs(total)  # n / 8: equal terms round alike
    allowance = _summation_allowance(tracker, error, n, total, magnitude, [terms.value])
    return exact_if_not_finite(total, add_up(terms.error) + allowance)


def product(tracker: Tracker, a: Pair, b: Pair) -> Pair:
    """A matrix product, some rows at a time, since the errors take several more products."""
    if min(a.value.ndim, b.value.ndim) < 2 or a.value.shape[-2] <= PRODUCT_ROWS:
        return _product_of_rows(tracker, a, b)
    batch = np.broadcast_shapes(a.value.shape[:-2], b.value.shape[:-2])
    result = Pair(*np.empty((2, *batch, a.value.shape[-2], b.value.shape[-1])))
    for start in range(0, a.value.shape[-2], PRODUCT_ROWS):
        rows = np.s_[..., start : start + PRODUCT_ROWS, :]
        part = Pair(a.value[rows], a.error[rows])
        result.value[rows], result.error[rows] = _product_of_rows(tracker, part, b)
    return result


def _product_of_rows(tracker: Tracker, a: Pair, b: Pair) -> Pair:
    """The operands' errors add by root-sum-square, unless they are correlated."""
    total, magnitude = a.value @ b.value, np.abs(a.value) @ np.abs(b.value)
    n = _nonzero_terms(a.value, b.value)
    error = _drift(tracker, a.value, b.value, total) / MARGIN
    if not tracker.only_drift:
        error = np.sqrt(n) * magnitude + np.maximum(n / 8 * np.abs(total), error)
    terms = [_summation_allowance(tracker, error, n, total, magnitude, [a.value, b.value])]

    # Equal values round equally, so their errors are correlated. Adding the errors with the signs
    # of their values covers that case.
    if a.error.any():
        correlated = np.abs(np.copysign(a.error, a.value) @ b.value)
        terms.append(np.fmax(_root_product(a.error, b.value), correlated))
    if b.error.any():
        correlated = np.abs(a.value @ np.copysign(b.error, b.value))
        terms.append(np.fmax(_root_product(a.value, b.error), correlated))
    # TF32 may truncate its operands. Then every term shrinks, as it does when it is added, so the
    # two errors add in full. A constant operand may lose 2 units, and a varied one loses up to 1 on
    # average, so the mean error may be 3, which is half of the tolerance for an error of 1.5.
    if tracker.precision.tf32 and tracker.only_drift:
        terms[0] = terms[0] + TF32_UNIT * 1.5 * np.abs(total)
    elif tracker.precision.tf32:
        terms[0] = terms[0] + TF32_UNIT * (2 * _root_product(a.value, b.value) + np.abs(total))
    return exact_if_not_finite(total, root_sum_square(terms))


def _drift(tracker: Tracker, a: np.ndarray, b: np.ndarray, total: np.ndarray) -> Any:
    """The most that a tensor core's truncations take from a @ b, in unit roundoffs.

    It aligns a block of products with the sum so far, and truncates each toward 0, by up to a unit
    roundoff of that sum. Those of opposite signs cancel. Then it truncates the new sum, by as much
    again. `refnet.emulator.codegen.dot_products` has the exact rule.
    """
    if not tracker.products_per_block:
        return 0
    length = max(BLOCK, math.ceil(a.shape[-1] / STRETCHES))
    before = count = forward = backward = np.zeros(())  # a kernel may start from either end
    for start in range(0, a.shape[-1], length):
        stretch = slice(start, start + length)
        x, y = a[..., stretch], b[..., stretch, :] if b.ndim > 1 else b[stretch]
        blocks = math.ceil(x.shape[-1] / tracker.products_per_block)
        truncations = np.abs(np.sign(x) @ np.sign(y)) + np.minimum(blocks, _nonzero_terms(x, y))
        after = before + x @ y
        forward = forward + truncations * np.maximum(abs(before), abs(after))
        backward = backward + truncations * np.maximum(abs(total - before), abs(total - after))
        before, count = after, count + truncations
    tracker.met_drift |= tracker.precision.tf32 or bool(np.any(count > NOTABLE_DRIFT))
    return np.maximum(forward, backward)


def _nonzero_terms(a: np.ndarray, b: np.ndarray) -> Any:
    """At most how many terms of each element of a @ b are not 0. Adding 0 rounds nothing."""
    if min(a.ndim, b.ndim) < 2 or (a.all() and b.all()):
        return a.shape[-1]
    in_rows = np.count_nonzero(a, axis=-1, keepdims=True)
    return np.minimum(in_rows, np.count_nonzero(b, axis=-2, keepdims=True))


def _root_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """sqrt(a² @ b²), scaled so that the squares stay in range."""
    a_scale, b_scale = (np.abs(x).max(initial=1e-300, where=np.isfinite(x)) for x in (a, b))
    return np.sqrt(np.square(a / a_scale) @ np.square(b / b_scale)) * a_scale * b_scale


def _summation_allowance(
    tracker: Tracker,
    error: np.ndarray,
    n: Any,
    total: np.ndarray,
    magnitude: np.ndarray,
    factors: list[np.ndarray],
) -> np.ndarray:
    """What adding n terms may lose, given that `error` in unit roundoffs of the accumulator."""
    precision = tracker.precision
    unit = unit_roundoff(precision.accumulator)
    allowance = unit * error
    if tracker.exact_integer_sums and all(np.array_equal(x, np.rint(x)) for x in factors):
        allowance = np.where(magnitude * unit < 1, 0, allowance)
    if np.any(MARGIN * allowance > USELESS_ALLOWANCE * magnitude):
        tracker.longest_useless_sum = max(tracker.longest_useless_sum, math.ceil(np.max(n)))
    return allowance + rounding(total, precision.compute, precision.compute.itemsize < 4)
