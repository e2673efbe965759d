"""What a layer should give, element by element, and how far from that a correct result may be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import refnet.testing.tracking.functions  # noqa: F401 (it fills the table of known functions)
from refnet.layers.backends import CPU, CpuBackend, Function, Tensor
from refnet.layers.base import Layer
from refnet.layers.linear import Linear
from refnet.layers.reduction import Reduction
from refnet.testing.passes import gradients_of, map_outputs, named_outputs
from refnet.testing.precision import Precision, is_float, underflow, unit_roundoff
from refnet.testing.tracking.array import Tracked, stored
from refnet.testing.tracking.rules import MARGIN, Tracker
from refnet.testing.tracking.stand_ins import with_stand_ins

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


class TrackingBackend(CpuBackend):
    """The third back end: `refnet.cpu` on tracked arrays, rounded wherever a layer stores one."""

    array_types: Any = (Tracked, *CpuBackend.array_types)

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def adopt(self, value: Any) -> Tensor | None:
        return value if isinstance(value, Tracked) else None

    def asarray(self, array: Tensor, dtype: DTypeLike) -> Tensor:
        if np.dtype(dtype).kind != "f":
            return CPU.asarray(array, dtype)
        if isinstance(array, Tracked):
            return array
        exact = Tracked(self._tracker, CPU.asarray(array, np.float64))
        precision = self._tracker.precision
        return stored(exact, max(precision.storage, precision.compute, key=unit_roundoff))

    def to_labels(self, *args: Any) -> None:
        """None sends labels to the host's check, which is where they already are."""

    def _wrap(self, function: Function) -> Function:
        return super()._wrap(with_stand_ins(function))

    def _narrow(self, value: Any, storage: np.dtype) -> Any:
        precision = self._tracker.precision
        if isinstance(value, Tracked) and precision.storage != precision.compute:
            return stored(value, precision.storage)
        return value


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
    backend = TrackingBackend(tracker)

    def expect(result: Any) -> Expected:
        return _expected(backend.asarray(result, np.float64))

    return _run(layer, backend, inputs, dy, expect, options)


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
            gradients = gradients_of(twin, len(inputs), map_outputs(widened, dy), cache)
            results |= {name: expect(gradient) for name, gradient in gradients.items()}
    return results


def _sums_its_inputs(layer: Layer) -> bool:
    """Then small integers add up exactly in any order. A mean may be taken in ways that round."""
    return isinstance(layer, Linear) or (isinstance(layer, Reduction) and layer.op != "mean")


def _why_inconclusive(tracker: Tracker) -> str:
    if not tracker.longest_useless_sum:
        return ""
    return (
        f"rests on a sum of {tracker.longest_useless_sum:,} terms, which may lose over 1% if they "
        'are added in order. If row sums are taken in blocks or pairs, say summation="blocked"'
    )
