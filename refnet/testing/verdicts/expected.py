"""The reference for a layer or a case, with what the layer's spec says about it."""

from collections.abc import Sequence
from typing import Any

from refnet.core.layer import Layer
from refnet.testing.cases.case import Case
from refnet.testing.numerics.passes import earlier_tied_names, param_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import Reference, reference, reference_within
from refnet.testing.operators import is_op, spec_named, spec_of
from refnet.testing.verdicts import masks


def expected_of_layer(
    layer: Layer,
    inputs: tuple[Any, ...],
    dy: Any,
    precision: Precision,
    *,
    outputs: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    absolute_tails: bool = False,
    accurate_logs: bool = False,
    **options: Any,
) -> Reference:
    """The tolerances are computed, unless `rtol` or `atol` is given. `options` are for forward."""
    spec = spec_of(layer)
    options |= {"outputs": outputs, "statistics": spec.statistics, "is_op": is_op(layer)}
    if rtol is not None or atol is not None:
        return reference_within(rtol, atol, layer, inputs, dy, **options)
    return reference(
        layer,
        inputs,
        dy,
        precision,
        exact_on_integers=spec.exact_on_integers(layer),
        absolute_tails=absolute_tails,
        accurate_logs=accurate_logs,
        **options,
    )


def expected_of_case(
    case: Case, precision: Precision, backward: bool = True, **options: Any
) -> Reference:
    """`options` are those of `expected_of_layer`."""
    dy = case.dy if backward else None
    if spec_named(case.layer).draws_mask:
        return masks.expected_if_kept(case, dy, precision)
    layer = case.build()
    expected = expected_of_layer(
        layer, case.inputs, dy, precision, outputs=case.outputs, **case.mode, **options
    )
    not_given = set(map(param_gradient, earlier_tied_names(layer)))
    return {name: result for name, result in expected.items() if name not in not_given}
