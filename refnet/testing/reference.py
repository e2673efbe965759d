"""What a layer should give, element by element, and how far from that a correct result may be."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from refnet.layers.backends import CPU, CpuBackend
from refnet.layers.base import Layer
from refnet.layers.linear import Linear
from refnet.layers.reduction import Reduction
from refnet.testing.passes import gradients_of, map_outputs, named_outputs
from refnet.testing.precision import Precision, is_float, underflow, unit_roundoff
from refnet.testing.tracking.array import Tracked, stored
from refnet.testing.tracking.backend import NudgingBackend, TrackingBackend
from refnet.testing.tracking.rules import MARGIN, Tracker

DEEP = 24  # stored results of a forward pass, twice a GRN's; a backward pass adds about twice that
PAIRS = 3  # of nudged runs

LOST_TRACK = (
    "may be allowed too little: the layer makes a plain array, as np.asarray does, and rounding "
    "errors cannot be carried through that. State a tolerance with rtol= and atol="
)


class Expected(NamedTuple):
    value: np.ndarray  # float64
    allowed: np.ndarray
    inconclusive: str = ""  # why being within `allowed` would prove nothing
    caution: str = ""  # why being outside it may be no fault


Reference = dict[str, Expected]


def reference(
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    precision: Precision,
    *,
    absolute_tails: bool = False,
    accurate_logs: bool = False,
    **options: Any,
) -> Reference:
    """The outputs and, unless `dy` is None, the gradients, with tolerances from running error."""
    tracker = Tracker(precision, _sums_its_inputs(layer), absolute_tails, accurate_logs)

    def run(backend: TrackingBackend) -> Reference:
        return _run(
            layer, backend, inputs, dy, lambda x: _expected(backend.asarray(x, float)), options
        )

    backend = TrackingBackend(tracker)
    expected = run(backend)
    if backend.steps <= DEEP * (1 if dy is None else 3):
        return expected
    # In opposite pairs, so that a kink on either side of a value is found.
    nudged = (NudgingBackend(tracker, seed, sign) for seed in range(PAIRS) for sign in (1, -1))
    return _tightened(expected, map(run, nudged))


def _tightened(expected: Reference, nudged: Iterable[Reference]) -> Reference:
    """Running error sees no cancellation, and overstates by a factor at every layer.

    Through a deep network it would come to allow anything. The spread of nudged runs does not.
    """
    spreads: dict[str, Any] = dict.fromkeys(expected, 0.0)
    with np.errstate(all="ignore"):
        for run in nudged:
            for name, (value, *_) in expected.items():
                spreads[name] = np.fmax(spreads[name], np.abs(run[name].value - value))

        def tighter(name: str) -> np.ndarray:
            spread = spreads[name]
            typical = np.sqrt(np.square(spread).sum() / max(spread.size, 1))  # for an unlucky few
            # What a nudged run still tracks at its end is a floor, and any arithmetic in NumPy.
            return np.fmin(expected[name].allowed, MARGIN * (spread + typical) + run[name].allowed)

        return {name: expected[name]._replace(allowed=tighter(name)) for name in expected}


def scaled(x: np.ndarray, factor: float, precision: Precision) -> Expected:
    """factor * x, with its tolerance."""
    product = Tracked(Tracker(precision), x.astype(np.float64)) * factor
    return _expected(stored(product, precision.storage))


def _expected(result: Tracked) -> Expected:
    tracker, precision = result.tracker, result.tracker.precision
    allowed = result.error + max(underflow(precision.storage), underflow(precision.compute))
    if tracker.lost_track:  # what a few operations lose if nothing cancels
        allowed += 2 * unit_roundoff(precision.storage) * np.abs(result.value)
    allowed *= MARGIN
    caution = LOST_TRACK if tracker.lost_track else ""
    return Expected(result.value, np.asarray(allowed), _why_inconclusive(tracker), caution)


def reference_within(
    rtol: float | None,
    atol: float | None,
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    **options: Any,
) -> Reference:
    """The same with a stated tolerance, for a layer whose errors cannot be tracked."""
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not 0 <= tolerance < np.inf:
            raise ValueError(f"{name} is {tolerance}; expected a finite number, 0 or more")

    def expect(result: Any) -> Expected:
        value = np.array(result, np.float64)
        return Expected(value, (atol or 0) + (rtol or 0) * np.abs(value))

    return _run(layer, CPU, inputs, dy, expect, options)


def _run(
    layer: Layer,
    backend: CpuBackend,
    inputs: tuple[Any, ...],
    dy: Any,
    expect: Callable[[Any], Expected],
    options: dict[str, Any],
) -> Reference:
    def widened(x: Any) -> Any:
        return backend.asarray(np.asarray(x), np.float64) if is_float(x) else x

    with np.errstate(all="ignore"):
        twin = layer._converted(backend, np.dtype(np.float64))
        y, cache = twin.forward(*map(widened, inputs), **options)
        results = {name: expect(part) for name, part in named_outputs(y).items()}
        if dy is not None:
            gradients = gradients_of(twin, inputs, map_outputs(widened, dy), cache)
            results |= {name: expect(gradient) for name, gradient in gradients.items()}
    return results


def _sums_its_inputs(layer: Layer) -> bool:
    """Then small integers add up exactly in any order. A mean may be taken in ways that round."""
    return isinstance(layer, Linear) or (isinstance(layer, Reduction) and layer.op != "mean")


def _why_inconclusive(tracker: Tracker) -> str:
    if not tracker.longest_useless_sum:
        return ""
    terms = f"{tracker.longest_useless_sum:,} terms"
    reason = f"rests on a sum of {terms}, which may lose over 1% if they are added in order"
    advice = (
        '. If it is no matrix product, and is taken in blocks or pairs, say summation="blocked"'
    )
    return reason if tracker.precision.blocked else reason + advice
