"""Which type each layer ran in, and what follows if they differ.

A 16-bit rounding hides faults of up to about 1%. So it is allowed only to the layers whose own
arrays show it. If it would explain an error that they do not account for, the layer is
inconclusive.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from refnet._util.dtypes import as_dtype
from refnet.core.layer import Layer
from refnet.layers.conv2d import Conv2d
from refnet.layers.linear import Linear
from refnet.testing.activations.pairing import Activation
from refnet.testing.activations.replay import INPUT, Place
from refnet.testing.activations.rounding import FLOAT64, judge_in, made_from
from refnet.testing.activations.verdict import LayerResult
from refnet.testing.numerics.precision import is_float, rounded, unit_roundoff
from refnet.testing.verdicts.comparison import Verdict

STRAY = (
    "is {0} in a {1} run, and that rounding can hide a fault. Remove the cast, or if the run is "
    'meant to have it, give dtype="{0}"'
)
ALONE = (
    'is the only sign that the layers before it ran in {0}. If they did, give dtype="{0}". If not, '
    "give the array as it was before the cast"
)
COARSE_INPUT = (
    "is too far out for {1}, but has a {0} input, whose rounding may explain that. Remove the "
    "cast, or give dtype="
)
COARSE_WEIGHTS = (
    "is too far out for {1}, but the model's {0} weights may explain that. Pass a model in {1}"
)
COARSE_INSIDE = (
    "is too far out for {1}, but the layers before it that were not given may have run in {0}. "
    "Give their outputs too, or give dtype="
)


class Types(NamedTuple):
    run: np.dtype  # of most of the matrix products, which mixed precision always narrows
    of: list[np.dtype]  # each activation
    hiding: set[Place]  # the outputs before which layers of an unknown type may have run
    notes: tuple[str, ...] = ()


def types_of_run(
    model: Layer,
    activations: list[Activation],
    ours: Mapping[Place, np.ndarray],
    stated: np.dtype | None,
) -> Types:
    found = [(a, _shown_type(a.array, ours[a.place])) for a in activations]
    shown = [(a, dtype) for a, dtype in found if dtype is not None]
    stored = [a.array.dtype for a in activations if is_float(a.array)]
    # float64 is held only to float32 if anything is in that type, since float32 hides little.
    theirs = [*(dtype for _, dtype in shown), *stored] if stated is None else [stated]
    is_all_float64 = _coarsest([model.dtype or FLOAT64, *theirs]) == FLOAT64
    finest = FLOAT64 if is_all_float64 else np.dtype(np.float32)
    if stated is not None:
        run = _coarsest([stated, finest])
        return Types(run, [run] * len(activations), set())

    layers = model._tree().layers
    products = [t for a, t in shown if isinstance(layers.get(a.place.layer), Linear | Conv2d)]
    votes = sorted(products or [t for _, t in shown] or stored or [finest], key=unit_roundoff)
    run = _coarsest([votes[(len(votes) - 1) // 2], finest])  # the median, or the finer of two

    def type_of(array: np.ndarray, dtype: np.dtype | None) -> np.dtype:
        if dtype is None:
            dtype = array.dtype if is_float(array) and not _holds(run, array) else run
        return _coarsest([dtype, finest])

    notes = [
        f"{a.label} holds only {dtype} values, so it is taken as widened."
        for a, dtype in shown
        if dtype != a.array.dtype
    ]
    is_known_wide = bool(products) and run.itemsize > 2
    given = {a.place for a in activations}
    hiding = set() if is_known_wide else _after_unseen_layers(model, given, ours)
    return Types(run, [type_of(a.array, dtype) for a, dtype in found], hiding, tuple(notes[:1]))


def judge_each_in_its_type(
    model: Layer, inputs: tuple[Any, ...], activations: list[Activation], types: Types
) -> list[LayerResult]:
    """Each further pass is made only if some layer needs it, so a run in one type takes one."""
    weights = model.dtype or FLOAT64
    coarsest = _coarsest([weights, *types.of])

    @cache
    def judged(dtype: np.dtype) -> list[LayerResult]:
        weights_are_rounded = dtype == weights and _is_coarser(weights, types.run)
        return judge_in(dtype, model, inputs, activations, weights_are_rounded)

    @cache
    def judged_with_the_run_s_weights(dtype: np.dtype) -> list[LayerResult]:
        return judge_in(dtype, model.on("cpu").astype(types.run), inputs, activations)

    @cache
    def with_input_coarser_than(dtype: np.dtype) -> set[Place]:
        pairs = zip(activations, types.of, strict=True)
        coarse = [a.place for a, own in pairs if is_float(a.array) and _is_coarser(own, dtype)]
        return made_from(model, inputs, activations, coarse)

    @cache
    def with_weights() -> set[Place]:
        return made_from(model, inputs, activations, weights=True)

    def result(i: int) -> LayerResult:
        place, own = activations[i].place, types.of[i]
        strict = judged(own)[i]
        if _is_coarser(own, types.run):
            return _doubted(strict, STRAY.format(own, types.run))
        is_alone = all(a.place == place for a in activations) and place in types.hiding
        if is_alone and own.itemsize == 2 and own != weights:
            return _doubted(strict, ALONE.format(own))
        if strict.verdict is not Verdict.FAILED or own == coarsest:
            return strict

        lenient = judged(coarsest)[i]
        if lenient.verdict is Verdict.FAILED:
            return strict
        if _is_coarser(types.run, own):  # a wide layer in a narrow run, as under autocast
            if place in with_input_coarser_than(own) and judged(types.run)[i].verdict is Verdict.OK:
                return judged(types.run)[i]
            if judged_with_the_run_s_weights(own)[i].verdict is Verdict.OK:
                return judged_with_the_run_s_weights(own)[i]
        if place in with_input_coarser_than(own):
            return _doubted(lenient, COARSE_INPUT.format(coarsest, own))
        if _is_coarser(weights, own) and place in with_weights():
            return _doubted(lenient, COARSE_WEIGHTS.format(weights, own))
        if place in types.hiding:
            return _doubted(lenient, COARSE_INSIDE.format(coarsest, own))
        return strict

    return [result(i) for i in range(len(activations))]


def _doubted(result: LayerResult, doubt: str) -> LayerResult:
    return replace(result, doubt=result.doubt or doubt)


def _after_unseen_layers(model: Layer, given: set[Place], places: Iterable[Place]) -> set[Place]:
    """The given places before which a layer without children ran, whose output was not given."""
    layers, found, is_hiding = model._tree().layers, set(), False
    for place in places:
        if place in given:
            found |= {place} if is_hiding else set()
            is_hiding = False
        elif place.layer in layers and place.part != INPUT:
            is_hiding |= not layers[place.layer]._tree().layers
    return found


def _shown_type(array: np.ndarray, ours: np.ndarray) -> np.dtype | None:
    """The type in which an array was made, or None if its values would fit a narrower one anyway.

    Widening leaves the values as they were. So an array was once bfloat16 if all its values fit
    that type, while ours do not.
    """
    if not is_float(array):
        return None
    for dtype in map(as_dtype, ("bfloat16", "float16", "float32")):
        if dtype.itemsize < array.itemsize and _holds(dtype, array):
            return dtype if _is_varied(array) and not _holds(dtype, ours) else None
    return array.dtype


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    return np.array_equal(rounded(array, dtype).astype(array.dtype), array, equal_nan=True)


def _is_varied(array: np.ndarray) -> bool:
    """Zeros, or the 0 and 1 of a saturated sigmoid, fit every type."""
    return len(np.unique(array[np.isfinite(array) & (array != np.rint(array))])) >= 4


def _coarsest(types: Iterable[np.dtype]) -> np.dtype:
    return max(types, key=unit_roundoff)


def _is_coarser(dtype: np.dtype, other: np.dtype) -> bool:
    return unit_roundoff(dtype) > unit_roundoff(other)
