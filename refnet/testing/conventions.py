"""Points on which correct implementations differ. A spec lists those that apply to its layer.

Each convention amends the expected values to what someone who follows it would give, and only at
the elements that it concerns. Anything else that is wrong there is still a fault.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refnet.core.layer import Layer
from refnet.testing.numerics.passes import OUTPUT, Results, input_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import Reference
from refnet.testing.numerics.tracking.duck_array import UnknownFunction

DX = input_gradient(0)


@dataclass(frozen=True)
class CandidateRun:
    """What a candidate was given and what it returned."""

    build_layer: Callable[[], Layer]  # it is called only if a result is wrong
    inputs: tuple[Any, ...]
    dy: Any
    precision: Precision
    got: Results
    outputs: tuple[str, ...]
    # function(layer, inputs, dy, precision, **options) gives the reference for any other input.
    expected_of: Callable[..., Reference]

    @cached_property
    def layer(self) -> Any:
        return self.build_layer()

    @cached_property
    def x(self) -> np.ndarray:
        return np.asarray(self.inputs[0], np.float64)

    def reference_at(self, x: Any, **options: Any) -> Reference:
        """The reference, with `x` in place of the first input."""
        return self.reference_for((x, *self.inputs[1:]), **options)

    def reference_for(self, inputs: tuple[Any, ...], **options: Any) -> Reference:
        return self.expected_of(
            self.layer, inputs, self.dy, self.precision, outputs=self.outputs, **options
        )

    def result(self, name: str) -> np.ndarray:
        return np.asarray(self.got[name], np.float64)


Amendment = Callable[[Reference], Reference]


class Convention(NamedTuple):
    name: str
    difference: str
    # The change to the expected values, or None if the convention does not concern this run.
    # Whatever is costly is computed once here, though the change may be tried in many combinations.
    amendment: Callable[[CandidateRun], Amendment | None]
    reaches_composites: bool = False  # whether it also applies to any layer that contains this one
    # A kind of case. A candidate that follows the convention in only some of those cases is wrong.
    all_or_none_of: str = ""


def accepting(run: CandidateRun, name: str, where: Any, *values: float) -> Amendment:
    """Accept these values, or any if none is given, at some elements of one tensor."""
    if name not in run.got:
        return lambda expected: expected
    got = run.result(name)
    if values:
        where = where & np.any([(got == v) | (np.isnan(got) & np.isnan(v)) for v in values], axis=0)
    return lambda expected: changed(expected, name, np.where(where, got, expected[name].value))


def changed(expected: Reference, name: str, value: Any, allowed: Any = 0) -> Reference:
    """The reference with new values for one tensor, and with at least the tolerance `allowed`."""
    allowed = np.maximum(expected[name].allowed, allowed)
    return expected | {name: expected[name]._replace(value=value, allowed=allowed)}


def both(first: Amendment, second: Amendment) -> Amendment:
    return lambda expected: second(first(expected))


def _absolute_tails(run: CandidateRun) -> Amendment | None:
    try:
        lenient = run.reference_at(run.inputs[0], absolute_tails=True)
    except UnknownFunction:
        # Errors cannot be tracked through this layer, so the user has stated the tolerance.
        return None
    return lambda expected: {name: lenient[name] for name in expected}


def _masked_row(run: CandidateRun) -> Amendment | None:
    masked = np.all(run.x == -np.inf, axis=run.layer.axis, keepdims=True)
    if not masked.any():
        return None
    rows, y = masked.squeeze(run.layer.axis), run.got[OUTPUT]
    if y.shape == run.x.shape:
        output = accepting(run, OUTPUT, masked, 0, -np.inf)
    else:  # a loss may leave the row out, or make it infinite
        output = accepting(run, OUTPUT, rows if y.ndim else True)
    return both(output, both(accepting(run, DX, masked), accepting(run, "lse", rows)))


def _anything_for_nan(run: CandidateRun) -> Amendment | None:
    is_nan = np.isnan(run.x)
    return accepting(run, OUTPUT, is_nan) if is_nan.any() else None


def any_subgradient(run: CandidateRun, kink: Any = 0) -> Amendment | None:
    """Where x equals `kink`, accept any gradient between the slopes on the two sides."""
    at_kink = run.x == kink
    if DX not in run.got or not at_kink.any():
        return None
    step = np.maximum(np.abs(run.x) * 1e-9, 1e-300)
    left, right = (run.reference_at(run.x + side * step * at_kink)[DX] for side in (-1, 1))
    between = np.clip(run.result(DX), *np.sort([left.value, right.value], axis=0))
    eps = float(np.spacing(run.precision.storage.type(1)))

    def amend(expected: Reference) -> Reference:
        value = np.where(at_kink & np.isfinite(between), between, expected[DX].value)
        return changed(expected, DX, value, 2 * eps * np.abs(value) * at_kink)

    return amend


TAILS = Convention(
    "tails",
    "a value or slope near 0 has absolute accuracy only, as when sigmoid(-18) gives 0",
    _absolute_tails,
    reaches_composites=True,
)
MASKED_ROW = Convention("masked row", "a row that is all -inf does not give NaN", _masked_row)
NAN_SKIPPED = Convention("NaN skipped", "NaN is not passed on", _anything_for_nan)
KINK = Convention(
    "kink", "the gradient at a kink is another value between the two slopes", any_subgradient
)
