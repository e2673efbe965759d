"""Judging all their arrays as if the whole model had run in one type."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from refnet._util.dtypes import as_dtype
from refnet.core.backends import CPU
from refnet.core.layer import Layer
from refnet.testing.activations.pairing import Activation
from refnet.testing.activations.replay import Place, replay
from refnet.testing.activations.verdict import RUNS, LayerResult, judge_layer
from refnet.testing.numerics.precision import is_float, rounded, underflow, unit_roundoff
from refnet.testing.numerics.tracking.monte_carlo import MonteCarloBackend

FLOAT64 = np.dtype(np.float64)
NUDGE = 2.0**-10  # a relative change that any output which depends on an array will show

Arrays = Mapping[Place, np.ndarray]


def judge_in(
    dtype: np.dtype,
    model: Layer,
    inputs: tuple[Any, ...],
    activations: list[Activation],
    weights_are_rounded: bool = False,
) -> list[LayerResult]:
    """With `weights_are_rounded`, the model's weights have lost digits that theirs still have."""
    twin, given = model._converted(CPU, FLOAT64), {a.place: a.array for a in activations}
    expected = _expected(twin, inputs, given)

    backend = MonteCarloBackend(dtype)
    _move_to(backend, twin, weights_are_rounded)
    deviations: dict[Place, list[np.ndarray]] = {place: [] for place in given}

    def stored(y: np.ndarray) -> np.ndarray:
        """A fused kernel goes on with more digits than it writes out."""
        return backend.perturbed(y, backend.unit) if is_float(y) else y

    def note_deviation(place: Place, y: np.ndarray) -> None:
        deviation = np.subtract(stored(y), expected[place], dtype=FLOAT64)
        deviation = np.where(np.isfinite(deviation), deviation, 0)
        deviations[place].append(rounded(deviation, as_dtype("bfloat16")))  # two digits are enough

    inputs = tuple(map(backend.noisy, as_type(as_type(inputs, dtype), FLOAT64)))
    for _ in range(RUNS):
        _follow(twin, inputs, given, note_deviation, lambda x: backend.noisy(stored(x)))
    return [
        judge_layer(name, label, array, expected[place], deviations[place], underflow(dtype))
        for name, label, place, array in activations
    ]


def made_from(
    model: Layer,
    inputs: tuple[Any, ...],
    activations: list[Activation],
    sources: Collection[Place] = (),
    weights: bool = False,
) -> set[Place]:
    """The outputs that are computed from the arrays at `sources`, or from the `weights`.

    Only those count that have no other of their arrays in between. They are found by nudging.
    """
    twin, given = model._converted(CPU, FLOAT64), {a.place: a.array for a in activations}
    before, nudge = _expected(twin, inputs, given), MonteCarloBackend(FLOAT64).perturbed
    given |= {place: nudge(given[place].astype(FLOAT64), NUDGE) for place in sources}
    for parameter in dict.fromkeys(twin._state().values()) if weights else ():
        parameter.value = nudge(parameter.value, NUDGE)
    after = _expected(twin, inputs, given)
    return {p for p in given if not np.array_equal(before[p], after[p], equal_nan=True)}


def as_type(inputs: tuple[Any, ...], dtype: np.dtype) -> tuple[Any, ...]:
    return tuple(
        rounded(x, dtype) if isinstance(x, np.ndarray) and is_float(x) else x for x in inputs
    )


def _expected(twin: Layer, inputs: tuple[Any, ...], given: Arrays) -> Arrays:
    expected: dict[Place, np.ndarray] = {}
    inputs = as_type(inputs, FLOAT64)
    _follow(twin, inputs, given, lambda place, y: expected.update({place: y.copy()}), np.asarray)
    return expected


def _follow(
    twin: Layer,
    inputs: tuple[Any, ...],
    given: Arrays,
    see: Callable[[Place, Any], None],
    take: Callable[[Any], Any],
) -> None:
    """A pass that shows `see` our output wherever theirs is given, and goes on from theirs."""

    def visit(place: Place, y: np.ndarray) -> np.ndarray:
        if place not in given:
            return y
        see(place, y)
        return take(given[place].astype(y.dtype))

    replay(twin, inputs, visit)


def _move_to(backend: MonteCarloBackend, twin: Layer, weights_are_rounded: bool) -> None:
    """Give the copy the weights that the other side may have: ours, as its type holds them.

    If it is ours that have lost digits, theirs may lie anywhere within a rounding.
    """
    for layer in (twin, *twin._tree().layers.values()):
        layer.backend = backend
    for parameter in dict.fromkeys(twin._state().values()):
        if weights_are_rounded:
            parameter.value = backend.perturbed(parameter.value, unit_roundoff(backend.dtype))
        else:
            parameter.value[...] = rounded(parameter.value, backend.dtype)
        parameter.value = backend.noisy(parameter.value)
