"""Points on which implementations differ in good faith.

Each convention amends the expected values to what someone who follows it would give, and only at
the elements that it concerns. Anything else that is wrong there is still a fault.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from refnet.layers.base import Layer
from refnet.layers.registry import LAYERS
from refnet.testing.comparison import Comparison
from refnet.testing.passes import OUTPUT, Results, input_gradient
from refnet.testing.precision import Precision
from refnet.testing.reference import Reference, reference

DX = input_gradient(0)
WITH_TAILS = {"sigmoid", "tanh", "elu", "gelu", "silu", "lstm"}


@dataclass(frozen=True)
class Trial:
    layer: Any
    inputs: tuple[Any, ...]
    dy: Any
    precision: Precision
    got: Results

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self.inputs[0], np.float64)

    def rerun(self, x: Any, **options: Any) -> Reference:
        return reference(self.layer, (x, *self.inputs[1:]), self.dy, self.precision, **options)

    def found(self, name: str) -> np.ndarray:
        return np.asarray(self.got[name], np.float64)


def _accepting(
    trial: Trial, expected: Reference, name: str, where: Any, *values: float
) -> Reference:
    """With these values, or any if there are none, accepted at some elements of one tensor."""
    if name not in trial.got:
        return expected
    got = trial.found(name)
    if values:
        where = where & np.any([(got == v) | (np.isnan(got) & np.isnan(v)) for v in values], axis=0)
    return _changed(expected, name, np.where(where, got, expected[name].value))


def _changed(expected: Reference, name: str, value: Any, allowed: Any = 0) -> Reference:
    allowed = np.maximum(expected[name].allowed, allowed)
    return expected | {name: expected[name]._replace(value=value, allowed=allowed)}


def _absolute_tails(trial: Trial, expected: Reference) -> Reference:
    lenient = trial.rerun(trial.inputs[0], absolute_tails=True)
    return {name: lenient[name] for name in expected}


def _masked_row(trial: Trial, expected: Reference) -> Reference:
    masked = np.all(trial.x == -np.inf, axis=trial.layer.axis, keepdims=True)
    if expected[OUTPUT].value.ndim:
        expected = _accepting(trial, expected, OUTPUT, masked, 0, -np.inf)
    else:  # a loss may leave the row out, or make it infinite
        expected = _accepting(trial, expected, OUTPUT, masked.any())
    return _accepting(trial, expected, DX, masked)


def _mean_of_nothing(trial: Trial, expected: Reference) -> Reference:
    nothing = np.all(np.asarray(trial.inputs[1]) == trial.layer.ignore_label)
    expected = _accepting(trial, expected, OUTPUT, nothing, np.nan)
    return _accepting(trial, expected, DX, nothing, np.nan)


def _zero_target(trial: Trial, expected: Reference) -> Reference:
    target = np.asarray(trial.inputs[1])
    met = target.shape == trial.x.shape and np.any((target == 0) & (trial.x == -np.inf))
    return _accepting(trial, expected, OUTPUT, met, np.nan)


def _nan_is_skipped(trial: Trial, expected: Reference) -> Reference:
    op = getattr(trial.layer, "op", None)
    if op is None:  # an activation
        return _accepting(trial, expected, OUTPUT, np.isnan(trial.x))
    if op not in ("min", "max") or np.isnan(trial.found(OUTPUT)).any():
        return expected
    without = trial.rerun(np.where(np.isnan(trial.x), np.inf if op == "min" else -np.inf, trial.x))
    return expected | {OUTPUT: without[OUTPUT]}


def _ties(trial: Trial, expected: Reference) -> Reference:
    """Any shares of the right sign will do, if they go to the ties alone and add up."""
    if DX not in trial.got or trial.layer.op not in ("min", "max"):
        return expected
    folded, _ = trial.layer._fold(trial.x.shape)
    equal, allowed, got = (x.reshape(folded) for x in (*expected[DX][:2], trial.found(DX)))
    weights = np.abs(got) * (equal != 0)
    shares = weights / weights.sum(axis=1, keepdims=True) * equal.sum(axis=1, keepdims=True)
    shares = np.where(np.isfinite(shares), shares, equal)
    allowed = np.where(equal != 0, allowed.sum(axis=1, keepdims=True), allowed)
    return _changed(expected, DX, shares.reshape(trial.x.shape), allowed.reshape(trial.x.shape))


def _kink(trial: Trial, expected: Reference) -> Reference:
    """Anything between the slopes on the two sides will do."""
    if DX not in trial.got or getattr(trial.layer, "op", "asum") != "asum":
        return expected
    corner = np.asarray(trial.inputs[1], np.float64) if trial.inputs[1:] else 0
    at_kink = trial.x == np.reshape(corner, (*trial.x.shape[:-1], 1) if np.ndim(corner) else ())
    step = np.maximum(np.abs(trial.x) * 1e-9, 1e-300)
    left, right = (trial.rerun(trial.x + side * step * at_kink)[DX] for side in (-1, 1))
    between = np.clip(trial.found(DX), *np.sort([left.value, right.value], axis=0))
    value = np.where(at_kink & np.isfinite(between), between, expected[DX].value)
    eps = np.abs(value) * at_kink * float(np.spacing(trial.precision.storage.type(1)))
    return _changed(expected, DX, value, 2 * eps)


class Convention(NamedTuple):
    difference: str
    layers: set[str]
    amend: Callable[[Trial, Reference], Reference]


CONVENTIONS = {  # the first replaces the tolerances, and so must come before the others
    "tails": Convention(
        "a value or slope near 0 has absolute accuracy only, as when sigmoid(-18) gives 0",
        WITH_TAILS,
        _absolute_tails,
    ),
    "masked row": Convention(
        "a row that is all -inf does not give NaN",
        {"softmax", "log_softmax", "softmax_cross_entropy"},
        _masked_row,
    ),
    "mean of nothing": Convention(
        "the loss is NaN, and not 0, when every label is ignored",
        {"softmax_cross_entropy"},
        _mean_of_nothing,
    ),
    "zero target": Convention(
        "a zero target on a masked logit gives NaN, and not 0",
        {"softmax_cross_entropy"},
        _zero_target,
    ),
    "NaN skipped": Convention(
        "NaN is not passed on", {"reduction", "relu", *WITH_TAILS} - {"lstm"}, _nan_is_skipped
    ),
    "ties": Convention("tied extremes do not share the gradient equally", {"reduction"}, _ties),
    "kink": Convention(
        "the gradient at a kink is another value between the two slopes",
        {"relu", "elu", "reduction", "quantile_loss"},
        _kink,
    ),
}


def conventions_followed(
    trial: Trial, expected: Reference, judge: Callable[[Reference], tuple[Comparison, ...]]
) -> tuple[tuple[str, ...], tuple[Comparison, ...]]:
    """The fewest conventions under which the results pass, and the comparisons under them.

    If there are none, the comparisons are those under all of them: what is left is the fault.
    """
    own, within = _names_of(trial.layer), set(_names_within(trial.layer))
    possible = [
        name
        for name, convention in CONVENTIONS.items()
        if convention.layers & (within if name == "tails" else own)
    ]
    comparisons = judge(expected)
    for count in range(1, len(possible) + 1):
        for names in combinations(possible, count):
            amended = expected
            with np.errstate(all="ignore"):
                for name in names:
                    amended = CONVENTIONS[name].amend(trial, amended)
            comparisons = judge(amended)
            if all(comparison.ok for comparison in comparisons):
                return names, comparisons
    return (), comparisons


def _names_of(layer: Layer) -> set[str]:
    return {name for name, cls in LAYERS.items() if isinstance(layer, cls)}


def _names_within(layer: Layer) -> Iterator[str]:
    yield from _names_of(layer)
    for _, child in layer._children():
        yield from _names_within(child)
