"""What a layer should give, element by element, and how far from that a correct result may be."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refnet.core.backends import CPU, CpuBackend
from refnet.core.layer import Layer
from refnet.testing.numerics.passes import gradients_of, is_gradient, map_outputs, named_outputs
from refnet.testing.numerics.precision import (
    Precision,
    is_float,
    is_float8,
    rounded,
    rounding,
    underflow,
    unit_roundoff,
)
from refnet.testing.numerics.tracking.array import Tracked, stored
from refnet.testing.numerics.tracking.backend import PerturbingBackend, TrackingBackend
from refnet.testing.numerics.tracking.duck_array import plain
from refnet.testing.numerics.tracking.rules import MARGIN, Tracker

# A forward pass is deep if it stores more results than this, which is twice as many as a GRN does.
# With its backward pass it stores about three times as many.
DEEP = 24
# Any composite's tolerance is narrowed too if it reaches this fraction of the output.
WIDE = 0.5
PERTURBED_PAIRS = 3

LOST_TRACK = (
    "may be allowed too little: the layer makes a plain array, as np.asarray does, and rounding "
    "errors cannot be carried through that. State a tolerance with rtol= and atol="
)


class Expected(NamedTuple):
    value: np.ndarray  # float64, or integers
    allowed: np.ndarray
    inconclusive: str = ""  # why being within `allowed` would prove nothing
    caution: str = ""  # why being outside it may be no fault
    is_stated: bool = False  # by the user, and not computed
    dtype: np.dtype | None = None  # the result's, if that is not the check's own
    drift: np.ndarray | None = None  # the mean error that tensor cores or a shared factor may cause

    def for_result(self, got: np.ndarray, precision: Precision) -> "Expected":
        """A result that is stored in a wider type than the inputs has been spared one rounding."""
        storage = precision.storage
        is_wider = got.dtype.kind == "f" and got.itemsize > storage.itemsize
        is_fixed = self.is_stated or self.dtype is not None
        if is_fixed or not is_wider or storage.itemsize >= precision.compute.itemsize:
            return self
        with np.errstate(all="ignore"):
            floor = _underflow_of(precision)
            error, last = self.allowed / MARGIN - floor, rounding(self.value, storage)
            earlier = np.sqrt(np.fmax((error - last) * (error + last), 0))
            error = np.fmax(earlier, rounding(self.value, precision.compute))
            return self._replace(allowed=np.fmin(self.allowed, MARGIN * (error + floor)))


Reference = dict[str, Expected]


class Wanted(NamedTuple):
    """What the reference gives beside the layer's outputs and gradients, and in which types."""

    statistics: Mapping[str, Callable[..., Any]] = {}  # by name: function(layer, cache, *inputs)
    buffers: Sequence[str] = ()  # as the call leaves them
    dtypes: Mapping[str, np.dtype] = {}  # by name, for the results that state one


def reference(
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    precision: Precision,
    wanted: Wanted,
    *,
    exact_on_integers: bool = False,
    absolute_tails: bool = False,
    accurate_logs: bool = False,
    correlation: float = 1,
    **options: Any,
) -> Reference:
    """The outputs and, unless `dy` is None, the gradients, each with its tolerance.

    The layer itself is not changed. The errors are multiplied by `correlation`, for inputs on which
    they add up in full, and not by root-sum-square.

    The tolerances come from running error analysis (Higham, Accuracy and Stability of Numerical
    Algorithms, chapter 3), which carries a bound on the rounding error beside every value.
    """
    tracker = Tracker(precision, exact_on_integers, absolute_tails, accurate_logs)

    def run(backend: TrackingBackend) -> Reference:
        def expect(result: Any, dtype: np.dtype | None) -> Expected:
            stored_as = None if backend.tracker.only_drift else dtype  # rounding does not drift
            tracked = backend.asarray(result, float)
            if correlation > 1:
                tracked = Tracked(tracked.tracker, tracked.value, correlation * tracked.error)
            return _expected(tracked, stored_as)

        return _run(layer, backend, inputs, dy, expect, wanted, options)

    backend = TrackingBackend(tracker)
    expected = run(backend)
    if tracker.met_drift:  # On average a truncation loses half of the most that it can.
        for name, drifted in run(TrackingBackend(tracker.of_drift())).items():
            shared: Any = 0 if expected[name].drift is None else expected[name].drift
            expected[name] = expected[name]._replace(drift=np.fmax(drifted.allowed / 2, shared))
    is_deep = backend.steps > DEEP * (1 if dy is None else 3)
    if not (is_deep or (layer._tree().layers and _is_wide(next(iter(expected.values()))))):
        return expected
    # Each perturbed run has an opposite one, so that a kink on either side of a value is found.
    perturbed = (
        PerturbingBackend(tracker, seed, sign)
        for seed in range(PERTURBED_PAIRS)
        for sign in (1, -1)
    )
    return _tightened(expected, map(run, perturbed))


def _is_wide(output: Expected) -> bool:
    return bool(np.sum(output.allowed) > WIDE * np.sum(np.abs(output.value)))


def _tightened(expected: Reference, perturbed: Iterable[Reference]) -> Reference:
    """Narrow the tolerances to the spread of runs whose stored results were randomly perturbed.

    Running error analysis never lets errors cancel, so it overstates them by a factor at every
    layer, and through a deep network it would allow anything. Real perturbations do cancel.
    """
    spreads: dict[str, Any] = dict.fromkeys(expected, 0.0)
    with np.errstate(all="ignore"):
        for run in perturbed:
            for name, (value, *_) in expected.items():
                spreads[name] = np.fmax(spreads[name], np.abs(run[name].value - value))

        def tighter(name: str) -> np.ndarray:
            spread = spreads[name]
            # Some elements barely move by chance, so each is also allowed the typical move.
            typical = np.sqrt(np.square(spread).sum() / max(spread.size, 1))
            # A perturbed run's own tolerance covers underflow, and any arithmetic that the layer
            # did in NumPy after its last stored result.
            return np.fmin(expected[name].allowed, MARGIN * (spread + typical) + run[name].allowed)

        return {name: expected[name]._replace(allowed=tighter(name)) for name in expected}


def scaled(x: np.ndarray, factor: float, precision: Precision) -> Expected:
    """factor * x, with its tolerance."""
    product = Tracked(Tracker(precision), x.astype(np.float64)) * factor
    return _expected(product, None)


def _expected(result: Tracked, dtype: np.dtype | None) -> Expected:
    tracker, precision = result.tracker, result.tracker.precision
    if dtype is not None and is_float8(dtype):
        return _in_8_bits(result, dtype)
    drift = np.asarray(MARGIN * result.error) if tracker.shares_errors else None
    precision = replace(precision, storage=dtype or precision.storage)
    if precision.storage != precision.compute:
        result = stored(result, precision.storage)
    allowed = result.error + _underflow_of(precision)
    if tracker.lost_track:  # allow for a few untracked operations in which nothing cancels
        allowed += 2 * unit_roundoff(precision.storage) * np.abs(result.value)
    allowed *= MARGIN
    caution = LOST_TRACK if tracker.lost_track else ""
    return Expected(
        result.value, np.asarray(allowed), _why_inconclusive(tracker), caution, drift=drift
    )


def _in_8_bits(result: Tracked, dtype: np.dtype) -> Expected:
    """A margin of several such roundings would allow nearly anything. So the result must be what
    some value within the tolerance rounds to. Overflow is left open, since some casts saturate.
    """
    reach = MARGIN * result.error
    value, low, high = (
        rounded(result.value + step, dtype).astype(np.float64) for step in (0, -reach, reach)
    )
    allowed = np.where(np.isfinite(value), np.fmax(np.fmax(value - low, high - value), 0), np.inf)
    return Expected(value, allowed, _why_inconclusive(result.tracker))


def _underflow_of(precision: Precision) -> float:
    return max(underflow(precision.storage), underflow(precision.compute))


def reference_within(
    rtol: float | None,
    atol: float | None,
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    wanted: Wanted,
    *,
    absolute_tails: bool = False,
    accurate_logs: bool = False,
    correlation: float = 1,
    **options: Any,
) -> Reference:
    """The same with a stated tolerance, for a layer whose errors cannot be tracked."""
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not 0 <= tolerance < np.inf:
            raise ValueError(f"{name} is {tolerance}; expected a finite number, 0 or more")

    def expect(result: Any, dtype: np.dtype | None) -> Expected:
        value = np.array(result, np.float64)
        return Expected(value, (atol or 0) + (rtol or 0) * np.abs(value), is_stated=True)

    return _run(layer, CPU, inputs, dy, expect, wanted, options)


def _run(
    layer: Layer,
    backend: CpuBackend,
    inputs: tuple[Any, ...],
    dy: Any,
    expect: Callable[[Any, np.dtype | None], Expected],
    wanted: Wanted,
    options: dict[str, Any],
) -> Reference:
    def widened(x: Any) -> Any:
        return backend.asarray(np.asarray(x, np.float64), np.float64) if is_float(x) else x

    def judged(name: str, result: Any) -> Expected:
        dtype, value = wanted.dtypes.get(name), np.asarray(plain(result))
        if is_float(value) if dtype is None else dtype.kind not in "biu":
            return expect(result, dtype)._replace(dtype=dtype)
        # Integers must be exact, unless they come from floats that may round either way.
        error = result.error if isinstance(result, Tracked) else np.zeros(value.shape)
        allowed = np.asarray(np.rint(float(MARGIN) * error))
        return Expected(value.astype(np.int64) if is_float(value) else value, allowed, dtype=dtype)

    with np.errstate(all="ignore"):
        twin, wide = layer._converted(backend, np.dtype(np.float64)), list(map(widened, inputs))
        y, cache = twin.forward(*wide, **options)
        results = named_outputs(y)
        results |= {
            name: function(twin, cache, *wide) for name, function in wanted.statistics.items()
        }
        results |= {name: b for name, b in twin.buffers.items() if name in wanted.buffers}
        expected = {name: judged(name, result) for name, result in results.items()}
        if dy is not None:
            gradients = gradients_of(twin, inputs, map_outputs(widened, dy), cache)
            expected |= {name: judged(name, gradient) for name, gradient in gradients.items()}
    return expected


def without_the_undefined(results: Reference, inputs: tuple[Any, ...]) -> Reference:
    """Accept anything where a user's formula makes NaN out of numbers, or an infinite gradient.

    A formula such as x / |x| says nothing about what a kernel should give at 0.
    """
    if any(np.isnan(x).any() for x in inputs if is_float(x)):
        return results
    for name, expected in results.items():
        undefined = np.isnan(expected.value) | (np.isinf(expected.value) & is_gradient(name))
        results[name] = expected._replace(allowed=np.where(undefined, np.inf, expected.allowed))
    return results


def _why_inconclusive(tracker: Tracker) -> str:
    if not tracker.longest_useless_sum:
        return ""
    terms = f"{tracker.longest_useless_sum:,} terms"
    reason = f"rests on a sum of {terms}, which may lose over 1% if they are added in order"
    advice = (
        '. If it is no matrix product, and is taken in blocks or pairs, say summation="blocked"'
    )
    return reason if tracker.precision.blocked else reason + advice
