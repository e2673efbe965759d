"""Finding the first layer at which another implementation of a model goes wrong.

The model runs in float64. Whenever a child's output is among theirs, the two are compared, and the
pass goes on with theirs. So each is judged on its own step, and errors do not pile up. The same
pass is then repeated in Monte Carlo arithmetic, to learn how far rounding alone moves each output.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refnet._util.dtypes import as_dtype
from refnet.core.backends import CPU
from refnet.core.layer import Layer
from refnet.core.names import a_few
from refnet.testing.activations.files import read_activations
from refnet.testing.activations.in_place import follow_overwrites
from refnet.testing.activations.pairing import (
    CALLER,
    INPUT_NAMES,
    Activation,
    as_array,
    check_names,
    pair_up,
    type_of_run,
)
from refnet.testing.activations.replay import INPUT, Place, layers_by_name, replay
from refnet.testing.activations.report import ActivationReport
from refnet.testing.activations.verdict import RUNS, LayerResult, judge_layer
from refnet.testing.numerics.passes import check_is_layer
from refnet.testing.numerics.precision import (
    float_type,
    is_float,
    rounded,
    underflow,
    unit_roundoff,
)
from refnet.testing.numerics.tensors import is_array
from refnet.testing.numerics.tracking.monte_carlo import MonteCarloBackend

FLOAT64 = np.dtype(np.float64)


def check_activations(
    model: Layer,
    inputs: tuple[Any, ...],
    theirs: Mapping[str, Any] | str | os.PathLike[str],
    *,
    dtype: Any = None,
) -> ActivationReport:
    """Judge another implementation's outputs of any of `model`'s children, by their names.

    `theirs` is a dict, or a safetensors or .npz file. `dtype` is the type in which that
    implementation ran, which by default is read from its arrays. The names are those of PyTorch's
    `named_modules()`, and the model's own output is "" or "logits".
    """
    check_is_layer(CALLER, model)
    their_type = None if dtype is None else float_type(dtype)
    inputs, theirs, layers = _taken_in(inputs), _as_dict(theirs), layers_by_name(model)
    check_names(theirs, layers, getattr(model, "without_counterpart", ()))

    twin = model._converted(CPU, FLOAT64)
    ours: dict[Place, np.ndarray] = {}
    replay(twin, _as_type(inputs, FLOAT64), ours.setdefault)
    paired = pair_up(theirs, layers, ours)
    activations = follow_overwrites(paired, ours)
    if not activations:
        expected = f"expected some of {a_few(dict.fromkeys(place.layer for place in ours))}"
        raise ValueError(
            f"{CALLER}: theirs has no output of a layer that the model calls; {expected}"
        )

    notes = []
    if their_type is None:
        their_type, note = type_of_run(activations, ours)
        notes += [note] * bool(note)
    precision = max(their_type, model.dtype or their_type, key=unit_roundoff)
    if precision != their_type:
        notes.append(
            f"Theirs are {their_type}, but the model's weights are {precision}. For a finer check, "
            f"pass a model in {their_type}."
        )
    if unjudged := [n for n in theirs if n not in {*INPUT_NAMES, *(a.name for a in activations)}]:
        notes.append(f"Not judged, since the model makes no such output: {a_few(unjudged)}.")
    if [a.place for a in activations] != [a.place for a in paired]:
        notes.append(
            "An overwritten array was changed in place after it was kept, and is judged as the "
            "next ReLU's input or output. Clone it in the hook to have it judged as its own."
        )

    unseen = _unseen_before(activations, ours)
    ours.clear()  # for its memory
    results = _judged(twin, inputs, activations, precision, precision != their_type)
    rows = tuple(
        replace(r, unseen=unseen[a.place]) for r, a in zip(results, activations, strict=True)
    )
    if dtype is None and _may_be_narrower(rows, precision):
        notes.append("If their weights or products have 16 bits, or are TF32, say so with dtype=.")
    return ActivationReport(f"{type(model).__name__}'s activations in {precision}", rows, (*notes,))


def _judged(
    twin: Layer,
    inputs: tuple[Any, ...],
    activations: list[Activation],
    precision: np.dtype,
    weights_are_rounded: bool,
) -> list[LayerResult]:
    given = {a.place: a.array for a in activations}

    def run(
        inputs: tuple[Any, ...], see: Callable[[Place, Any], None], take: Callable[[Any], Any]
    ) -> None:
        def visit(place: Place, y: np.ndarray) -> np.ndarray:
            if place not in given:
                return y
            see(place, y)
            return take(given[place].astype(y.dtype))

        replay(twin, inputs, visit)

    expected: dict[Place, np.ndarray] = {}
    run(_as_type(inputs, FLOAT64), lambda place, y: expected.update({place: y.copy()}), np.asarray)

    backend = MonteCarloBackend(precision)
    _move_to(backend, twin, weights_are_rounded)
    deviations: dict[Place, list[np.ndarray]] = {place: [] for place in given}

    def stored(y: np.ndarray) -> np.ndarray:
        """A fused kernel goes on with more digits than it writes out."""
        return backend.perturbed(y, backend.unit) if is_float(y) else y

    def note_deviation(place: Place, y: np.ndarray) -> None:
        deviation = np.subtract(stored(y), expected[place], dtype=FLOAT64)
        deviation = np.where(np.isfinite(deviation), deviation, 0)
        deviations[place].append(rounded(deviation, as_dtype("bfloat16")))  # two digits are enough

    inputs = tuple(map(backend.noisy, _as_type(_as_type(inputs, precision), FLOAT64)))
    for _ in range(RUNS):
        run(inputs, note_deviation, lambda x: backend.noisy(stored(x)))
    return [
        judge_layer(name, label, array, expected[place], deviations[place], underflow(precision))
        for name, label, place, array in activations
    ]


def _may_be_narrower(rows: tuple[LayerResult, ...], precision: np.dtype) -> bool:
    """Rounding that was not declared gives small errors in many layers."""
    errors = [row.error for row in rows if row.verdict == "FAILED"]
    return precision.itemsize > 2 and len(errors) > len(rows) / 4 and max(errors) < 0.05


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


def _unseen_before(
    activations: list[Activation], places: Iterable[Place]
) -> dict[Place, tuple[str, ...]]:
    """For each judged place, the outermost layers that finished since the last one."""
    unseen: dict[Place, tuple[str, ...]] = {a.place: () for a in activations}
    since: list[str] = []
    for place in places:
        since = [name for name in since if not f"{name}.".startswith(f"{place.layer}.")]
        if place in unseen:
            unseen[place], since = tuple(since) if place.layer else (), []
        elif place.part != INPUT:
            since.append(place.layer)
    return unseen


def _taken_in(inputs: Any) -> tuple[Any, ...]:
    if not isinstance(inputs, tuple):
        got = f"inputs is a {type(inputs).__name__}"
        raise TypeError(f"{CALLER}: {got}; expected a tuple, such as (ids,)")
    return tuple(
        as_array(f"input {position}", x) if is_array(x) or isinstance(x, list) else x
        for position, x in enumerate(inputs)
    )


def _as_type(inputs: tuple[Any, ...], dtype: np.dtype) -> tuple[Any, ...]:
    return tuple(
        rounded(x, dtype) if isinstance(x, np.ndarray) and is_float(x) else x for x in inputs
    )


def _as_dict(theirs: Any) -> Mapping[str, Any]:
    if isinstance(theirs, str | os.PathLike):
        return read_activations(Path(theirs))
    if not isinstance(theirs, Mapping):
        got = f"theirs is a {type(theirs).__name__}"
        raise TypeError(f"{CALLER}: {got}; expected a dict, or a safetensors or .npz file")
    return theirs
