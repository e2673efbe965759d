"""Finding the first layer at which another implementation of a model goes wrong.

The model runs in float64. Whenever a child's output is among theirs, the two are compared, and the
pass goes on with theirs. So each is judged on its own step, and errors do not pile up. The same
pass is then repeated in Monte Carlo arithmetic, to learn how far rounding alone moves each output.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refnet.core.backends import CPU
from refnet.core.layer import Layer
from refnet.core.names import a_few
from refnet.testing.activations.files import read_activations
from refnet.testing.activations.in_place import follow_overwrites
from refnet.testing.activations.mixed_precision import judge_each_in_its_type, types_of_run
from refnet.testing.activations.pairing import (
    CALLER,
    INPUT_NAMES,
    Activation,
    as_array,
    check_names,
    pair_up,
)
from refnet.testing.activations.replay import INPUT, ROOT, Place, layers_by_name, replay
from refnet.testing.activations.report import ActivationReport
from refnet.testing.activations.rounding import FLOAT64, as_type
from refnet.testing.activations.verdict import LayerResult
from refnet.testing.numerics.passes import check_is_layer
from refnet.testing.numerics.precision import float_type
from refnet.testing.numerics.tensors import is_array
from refnet.testing.verdicts.comparison import Comparison, Verdict


def check_activations(
    model: Layer,
    inputs: tuple[Any, ...],
    theirs: Mapping[str, Any] | str | os.PathLike[str],
    *,
    dtype: Any = None,
) -> ActivationReport:
    """Judge another implementation's outputs of any of `model`'s children, by their names.

    `theirs` is a dict, or a safetensors or .npz file. `dtype` is the type in which that
    implementation ran. By default each layer's is read from its arrays. The names are those of
    PyTorch's `named_modules()`, and the model's own output is "" or "logits".
    """
    check_is_layer(CALLER, model)
    their_type = None if dtype is None else float_type(dtype)
    inputs, theirs, layers = _taken_in(inputs), _as_dict(theirs), layers_by_name(model)
    check_names(theirs, layers, getattr(model, "without_counterpart", ()))

    ours: dict[Place, np.ndarray] = {}
    replay(model._converted(CPU, FLOAT64), as_type(inputs, FLOAT64), ours.setdefault)
    paired = pair_up(theirs, layers, ours)
    activations = follow_overwrites(paired, ours)
    if not activations:
        expected = f"expected some of {a_few(dict.fromkeys(place.layer for place in ours))}"
        raise ValueError(
            f"{CALLER}: theirs has no output of a layer that the model calls; {expected}"
        )

    types = types_of_run(model, activations, ours, their_type)
    notes = list(types.notes)
    if unjudged := [n for n in theirs if n not in {*INPUT_NAMES, *(a.name for a in activations)}]:
        notes.append(f"Not judged, since the model makes no such output: {a_few(unjudged)}.")
    if [a.place for a in activations] != [a.place for a in paired]:
        notes.append(
            "An overwritten array was changed in place after it was kept, and is judged as the "
            "next ReLU's input or output. Clone it in the hook to have it judged as its own."
        )

    unseen = _unseen_before(activations, ours)
    ours.clear()  # for its memory
    results = judge_each_in_its_type(model, inputs, activations, types)
    rows = tuple(
        replace(r, unseen=unseen[a.place]) for r, a in zip(results, activations, strict=True)
    )
    if dtype is None and _may_be_narrower(rows, types.run):
        notes.append("If their weights or products have 16 bits, or are TF32, say so with dtype=.")
    rows += tuple(_unchecked(name) for name in unjudged if not _is_enclosed(name, activations))
    names = " and ".join(map(str, dict.fromkeys([types.run, *types.of])))
    return ActivationReport(f"{type(model).__name__}'s activations in {names}", rows, (*notes,))


def _may_be_narrower(rows: tuple[LayerResult, ...], precision: np.dtype) -> bool:
    """Rounding that was not declared gives small errors in many layers."""
    errors = [row.error for row in rows if row.verdict is Verdict.FAILED]
    return precision.itemsize > 2 and len(errors) > len(rows) / 4 and max(errors) < 0.05


def _is_enclosed(name: str, activations: list[Activation]) -> bool:
    """A fault in a module that cannot be judged shows in the output of any module around it."""
    return any(a.place.layer == ROOT or name.startswith(f"{a.name}.") for a in activations)


def _unchecked(name: str) -> LayerResult:
    doubt = "cannot be judged. Give the output of a module that contains it too, or leave it out"
    return LayerResult(name, name, np.nan, np.nan, Comparison(name, np.nan), doubt)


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


def _as_dict(theirs: Any) -> Mapping[str, Any]:
    if isinstance(theirs, str | os.PathLike):
        return read_activations(Path(theirs))
    if not isinstance(theirs, Mapping):
        got = f"theirs is a {type(theirs).__name__}"
        raise TypeError(f"{CALLER}: {got}; expected a dict, or a safetensors or .npz file")
    return theirs
