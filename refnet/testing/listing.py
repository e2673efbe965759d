"""Named, deterministic inputs that are hard for each layer. The layer's spec chooses them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.testing.cases.case import STRIDED_LAYOUTS, Case, build_layer
from refnet.testing.cases.families import generic_cases
from refnet.testing.cases.kinds import KINDS, ON_REQUEST
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.numerics.passes import (
    earlier_tied_names,
    map_outputs,
    random_gradient,
    rows_are_independent,
)
from refnet.testing.numerics.precision import float_type, is_float, rounded
from refnet.testing.operators import all_specs, class_named, is_op, optimizer_specs, spec_named
from refnet.testing.options import check_options, check_options_fit
from refnet.testing.sizes import Rule, Sizes
from refnet.testing.verdicts.outputs import checked_outputs

HUGE = 2**31  # elements


def list_cases(
    layer: Any,
    dtype: Any = "float32",
    options: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, Rule] | None = None,
    outputs: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    max_width: int | None = None,
    huge: bool = False,
    seed: int = 0,
    include: str | Iterable[str] = (),
) -> list[Case]:
    """The cases of a layer, an optimiser's step or an `Op`, the same for the same `seed`.

    `options` are for the constructor; the cases pick the sizes that it leaves out. `sizes` gives
    some of them a value, a list or range of values, or a test. `outputs` names what the forward
    pass returns, such as ("output", "rstd"). `skip` names kinds to leave out, such as "strided".
    `include` names kinds that are left out otherwise, such as attention's "grouped", and `huge`
    adds an input of over 2³¹ elements. Options or sizes that need over 2²⁶ elements, in the
    parameters or in one array of a case, raise ValueError.
    """
    names = [*sorted(LAYERS), *optimizer_specs()]
    if not is_op(layer) and not (isinstance(layer, str) and layer in names):
        raise ValueError(f"layer is {layer!r}; expected one of {', '.join(names)}, or an Op")
    if is_op(layer) and options:
        raise TypeError("an Op has no options; bind them in its reference")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - set(KINDS)):
        raise ValueError(f"skip has {unknown[0]!r}; expected some of {', '.join(KINDS)}")
    included = {include} if isinstance(include, str) else set(include)
    if unknown := sorted(included - set(ON_REQUEST)):
        raise ValueError(f"include has {unknown[0]!r}; expected some of {', '.join(ON_REQUEST)}")
    skipped |= set(ON_REQUEST) - included
    if not huge:
        skipped.add("huge")

    spec, widest = spec_named(layer), math.inf if max_width is None else max_width
    returned = checked_outputs(spec, outputs, spec.default_outputs(options or {}))
    request = CaseRequest(
        layer=layer,
        layer_class=type(layer) if is_op(layer) else class_named(layer),
        options=dict(options or {}),
        dtype=float_type(dtype),
        seed=seed,
        skipped=skipped,
        max_width=widest,
        size_spec=spec.sizes,
        sizes=sizes or {},
    )
    if layer in all_specs() or spec.formula:
        check_options(layer, request.options)
    chosen = list(_chosen_inputs(request))  # all of them first, in case a late one is too large
    cases = [case for named in chosen for case in _completed(*named, returned, request)]
    if not cases:
        raise ValueError(
            f"no case of {layer} is left with these options, sizes, skip and max_width"
        )
    if absent := sorted(included - {case.kind for case in cases}):
        raise ValueError(
            f"include has {absent[0]!r}, but {layer} has no such case with these options, sizes, "
            "skip and max_width"
        )
    return sorted(cases, key=lambda case: (list(KINDS).index(case.kind), case.size))


def _chosen_inputs(request: CaseRequest) -> Iterator[tuple[str, CaseInputs, Sizes]]:
    """The name, the inputs and the sizes of each case that the request asks for."""
    rules, times_seen = request.rules, Counter[str]()
    for inputs in (spec_named(request.layer).cases or generic_cases)(request):
        sizes = request.size_spec.measure(inputs) if request.size_spec else {}
        shape = next(x.shape for x in inputs.inputs if x is not None)
        numbers = sizes.values() if inputs.kind == "sizes" else shape
        name = f"{inputs.kind}-{'x'.join(map(str, numbers))}"
        times_seen[name] += 1  # before filtering, so that a name always means the same case
        wanted = all(request.wants(kind, inputs.width) for kind in (inputs.kind, *inputs.tags))
        if wanted and rules.allow(sizes):
            check_options_fit(request.layer, {**inputs.options, **request.options})
            yield name if times_seen[name] == 1 else f"{name}-{times_seen[name]}", inputs, sizes


def _completed(
    name: str, given: CaseInputs, sizes: Sizes, outputs: tuple[str, ...], request: CaseRequest
) -> list[Case]:
    """The inputs in their dtype, with parameters and dy: once for each layout, or not at all."""

    def stored(x: Any) -> Any:
        return x if x is None else rounded(x, request.dtype if is_float(x) else x.dtype)

    options = {} if is_op(request.layer) else {**given.options, **request.options}
    spec, rng = spec_named(request.layer), request.rng(name)
    layer = build_layer(request.layer, options, spec.class_for(outputs))
    y = _like_the_output(layer, given, request)
    if y is None:
        return []

    tied = earlier_tied_names(layer)  # a candidate gets each weight once
    shapes = {key: param.shape for key, param in layer.params.items() if key not in tied}
    params = {key: _random_param(rng, key, shape) for key, shape in shapes.items()}
    params = {key: stored(given.params.get(key, param)) for key, param in params.items()}
    dy = random_gradient(y, rng) if given.dy is None else np.full(y.shape, given.dy)
    forward_only = given.kind in ("nan", "huge") or spec.formula
    case = Case(
        layer=request.layer,
        name=name,
        kind=given.kind,
        width=given.width,
        dtype=request.dtype,
        options=options,
        inputs=tuple(map(stored, given.inputs)),
        params=params,
        dy=None if forward_only else map_outputs(stored, dy),
        seed=int(rng.integers(2**31 - 1)) if spec.draws_mask else None,
        tags=given.tags,
        asked=dict(request.options),
        draw=request.seed,
        sizes=sizes,
        outputs=outputs,
        layer_class=spec.class_for(outputs),
        counters=spec.counters,
        in_training=spec.in_training,
        listed_with={
            "sizes": dict(request.sizes),
            "max_width": request.max_width,
            "skip": sorted(request.skipped - {"huge", *ON_REQUEST}),
            "include": [kind for kind in ON_REQUEST if request.wants(kind)],
        },
    )
    if given.kind == "strided":
        return [replace(case, name=f"{name}-{layout}", layout=layout) for layout in STRIDED_LAYOUTS]
    if given.kind == "huge":  # it repeats a few rows, so its expected output repeats theirs
        repeats = HUGE // given.inputs[0].size + 2
        return [replace(case, repeats=repeats)] if rows_are_independent(layer, given.inputs) else []
    return [case]


def _like_the_output(layer: Layer, given: CaseInputs, request: CaseRequest) -> Any:
    """An array like the output, or a tuple of them; None if the inputs do not fit."""
    if is_op(layer):
        return layer(*given.inputs)
    if request.layer not in all_specs():
        try:  # a user's layer need not define `output_shape`, so it has to be run
            return layer.astype(np.float64)(*given.inputs)
        except ValueError:
            return None

    def like(shape: Any) -> Any:
        if shape and isinstance(shape[0], tuple):  # the shapes of several outputs
            return tuple(map(like, shape))
        request.check_fits(given.kind, *shape)
        return np.broadcast_to(0.0, shape)

    return like(layer.output_shape(*(None if x is None else x.shape for x in given.inputs)))


def _random_param(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Biases start at 0 and scales at 1, and either would hide code that leaves them out."""
    if len(shape) > 1:
        return rng.normal(0, shape[-1] ** -0.5, shape)
    return rng.normal(name.endswith("weight"), 0.3, shape)
