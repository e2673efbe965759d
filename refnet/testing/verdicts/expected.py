"""The reference for a layer or a case, with what the layer's spec says about it."""

import math
from collections.abc import Sequence
from typing import Any

from refnet.core.layer import Layer
from refnet.testing.cases.case import Case
from refnet.testing.numerics.passes import param_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import (
    Reference,
    Wanted,
    reference,
    reference_within,
    without_the_undefined,
)
from refnet.testing.numerics.tracking.rules import MARGIN
from refnet.testing.operators import spec_of
from refnet.testing.verdicts import masks


class NoFormula(ValueError):
    """The reference cannot be computed again, since all that is left of the layer is an export."""


def expected_of_layer(
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    precision: Precision,
    *,
    outputs: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Reference:
    """The tolerances are computed, unless `rtol` or `atol` is given.

    `outputs` names the statistics and the buffers to add. `options` are for `reference`.
    """
    described = spec_of(layer).outputs
    statistics = {name: f for name, f in described.statistics.items() if name in outputs}
    wanted = Wanted(statistics, outputs, described.dtypes)
    if rtol is None and atol is None:
        is_exact = described.exact_on_integers(layer)
        found = reference(
            layer, inputs, dy, precision, wanted, exact_on_integers=is_exact, **options
        )
    else:
        found = reference_within(rtol, atol, layer, inputs, dy, wanted, **options)
    return without_the_undefined(found, inputs) if described.nan_is_undefined else found


def options_of(case: Case) -> dict[str, Any]:
    """What the reference needs to know of a case, beside its arrays.

    Gates that hardly vary round the same way at each of n steps. Their errors then come to n times
    one of them and not √n times, of which the margin covers a part.
    """
    if case.kind != "gates":
        return case.mode
    return case.mode | {"correlation": math.sqrt(max(case.sizes.values(), default=1)) / MARGIN}


def expected_of_case(
    case: Case, precision: Precision, backward: bool = True, **options: Any
) -> Reference:
    """`options` are those of `expected_of_layer`."""
    dy = case.dy if backward else None
    if case.seed is not None:
        return masks.expected_if_kept(case, dy, precision)
    layer = case.build()
    expected = expected_of_layer(
        layer, case.inputs, dy, precision, outputs=case.outputs, **options_of(case), **options
    )
    not_given = {param_gradient(name) for name in layer.params if name not in case.params}
    return {name: result for name, result in expected.items() if name not in not_given}
