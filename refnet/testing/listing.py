"""Named, deterministic inputs that are hard for each layer. Its spec describes them."""

import inspect
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refnet._util.progress import with_progress_bar
from refnet.core.layer import Layer
from refnet.core.registry import LAYERS
from refnet.testing.cases.case import STRIDED_LAYOUTS, Case, build_layer
from refnet.testing.cases.generator import all_inputs
from refnet.testing.cases.kinds import KINDS, ON_REQUEST
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.numerics.passes import (
    OUTPUT,
    earlier_tied_names,
    named_outputs,
    random_gradient,
    rows_are_independent,
)
from refnet.testing.numerics.precision import float_type, is_float, is_float8, rounded
from refnet.testing.operators import all_specs, class_named, is_op, spec_of, unregistered_specs
from refnet.testing.options import check_options, check_options_fit
from refnet.testing.sizes import Rule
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
    request = request_for(layer, dtype, options, sizes, skip, max_width, huge, seed, include)
    return cases_for(request, outputs)


def request_for(
    layer: Any,
    dtype: Any,
    options: Mapping[str, Any] | None = None,
    sizes: Mapping[str, Rule] | None = None,
    skip: str | Iterable[str] = (),
    max_width: int | None = None,
    huge: bool = False,
    seed: int = 0,
    include: str | Iterable[str] = (),
) -> CaseRequest:
    """The arguments of `list_cases`, once they have been checked."""
    names = [*sorted(LAYERS), *unregistered_specs()]
    if not is_op(layer) and not (isinstance(layer, str) and layer in names):
        raise ValueError(f"layer is {layer!r}; expected one of {', '.join(names)}, or an Op")
    if is_op(layer) and options:
        raise TypeError("an Op has no options; bind them in its reference")
    left_out = set(ON_REQUEST) - _kinds("include", include, ON_REQUEST)
    if not huge:
        left_out.add("huge")
    request = CaseRequest(
        layer=layer,
        inputs=spec_of(layer).inputs,
        defaults={} if is_op(layer) else inspect.signature(class_named(layer)).parameters,
        options=dict(options or {}),
        dtype=float_type(dtype),
        seed=seed,
        skipped=_kinds("skip", skip, KINDS) | left_out,
        max_width=math.inf if max_width is None else max_width,
        sizes=sizes or {},
    )
    if layer in all_specs() | unregistered_specs():
        check_options(layer, request.options)
    return request


def _kinds(argument: str, given: str | Iterable[str], known: Collection[str]) -> set[str]:
    kinds = {given} if isinstance(given, str) else set(given)
    if unknown := sorted(kinds - set(known)):
        raise ValueError(f"{argument} has {unknown[0]!r}; expected some of {', '.join(known)}")
    return kinds


def cases_for(request: CaseRequest, outputs: str | Iterable[str] | None = None) -> list[Case]:
    spec, limits = spec_of(request.layer), "with these options, sizes, skip and max_width"
    returned = checked_outputs(spec, outputs, spec.outputs.default(request.options))
    chosen = with_progress_bar(_chosen_inputs(request), f"making cases of {request.layer}")
    cases = [case for name, given in chosen for case in _completed(name, given, returned, request)]
    if not cases:
        raise ValueError(f"no case of {request.layer} is left {limits}")
    for kind in filter(request.wants, ON_REQUEST):
        if all(case.kind != kind for case in cases):
            raise ValueError(f"include has {kind!r}, but {request.layer} has no such case {limits}")
    return sorted(_with_earlier_calls(cases), key=lambda c: (list(KINDS).index(c.kind), c.size))


def _chosen_inputs(request: CaseRequest) -> Iterator[tuple[str, CaseInputs]]:
    """The name and the inputs of each case that the request asks for."""
    times_seen = Counter[str]()
    for given in all_inputs(request):
        name = "-".join([given.kind, "x".join(map(str, given.sizes.values())) or "fixed"])
        times_seen[name] += 1  # before filtering, so that a name always means the same case
        if request.skipped.isdisjoint(given.tags) and request.rules.allow(given.sizes):
            yield name if times_seen[name] == 1 else f"{name}-{times_seen[name]}", given


def _completed(
    name: str, given: CaseInputs, outputs: tuple[str, ...], request: CaseRequest
) -> list[Case]:
    """The inputs in their dtypes, with parameters and dy: once for each layout, or not at all."""

    def stored(x: Any, dtype: np.dtype | None = None) -> Any:
        return x if x is None else rounded(x, dtype or (request.dtype if is_float(x) else x.dtype))

    spec, rng = spec_of(request.layer), request.rng(name)
    from_sizes = {option: given.sizes[size] for size, option in spec.inputs.options.items()}
    options = {**from_sizes, **given.options, **request.options}
    check_options_fit(request.layer, options)
    layer = build_layer(request.layer, options, spec.class_for(outputs))

    tied = earlier_tied_names(layer)  # A candidate gets each weight once.
    draw = _near_its_own if is_op(layer) else _random_param
    params = {key: draw(rng, key, p) for key, p in layer.params.items() if key not in tied}
    dtypes = dict(enumerate(argument.dtype for argument in request.arguments))
    dy = None
    if given.kind not in ("nan", "huge") and not spec.outputs.in_place:
        y = _like_the_output(layer, given, request)
        parts = named_outputs(random_gradient(y, rng))
        for key, part in parts.items():
            part = part if part is None or given.dy is None else np.full(part.shape, given.dy)
            dtype = spec.outputs.dtypes.get(key)
            parts[key] = stored(part, None if dtype is None or is_float8(dtype) else dtype)
        dy = tuple(parts.values()) if isinstance(y, tuple) else parts[OUTPUT]
    case = Case(
        layer=request.layer,
        name=name,
        kind=given.kind,
        width=request.width(given.sizes),
        dtype=request.dtype,
        options=options,
        inputs=tuple(stored(x, dtypes.get(i)) for i, x in enumerate(given.inputs)),
        params={key: stored(given.params.get(key, param)) for key, param in params.items()},
        dy=dy,
        seed=int(rng.integers(2**31 - 1)) if spec.draws_mask else None,
        tags=given.tags,
        asked=dict(request.options),
        draw=request.seed,
        sizes=given.sizes,
        outputs=outputs,
        layer_class=spec.class_for(outputs),
        counters=spec.inputs.counters,
        in_training=spec.in_training,
        listed_with={
            "sizes": dict(request.sizes),
            "max_width": request.max_width,
            "skip": sorted(request.skipped - {"huge", *ON_REQUEST}),
            "include": list(filter(request.wants, ON_REQUEST)),
        },
    )
    if given.kind == "strided":
        return [replace(case, name=f"{name}-{layout}", layout=layout) for layout in STRIDED_LAYOUTS]
    if given.kind == "huge":  # It repeats a few rows, so its expected output repeats theirs.
        repeats = HUGE // given.inputs[0].size + 2
        return [replace(case, repeats=repeats)] if rows_are_independent(layer, given.inputs) else []
    return [case]


def _with_earlier_calls(cases: list[Case]) -> Iterator[Case]:
    """The first "second-call" case of a size follows itself, and the next one follows that one."""
    first: dict[tuple[int, ...], Case] = {}
    for case in cases:
        if case.kind == "second-call":
            case = replace(case, earlier=first.setdefault(tuple(case.sizes.values()), case))
        yield case


def _like_the_output(layer: Layer, given: CaseInputs, request: CaseRequest) -> Any:
    """An array like the output, or a tuple of them."""
    if request.layer not in all_specs():  # A user's layer need not define `output_shape`.
        return layer.astype(np.float64)(*given.inputs)

    def like(shape: Any) -> Any:
        if shape and isinstance(shape[0], tuple):  # the shapes of several outputs
            return tuple(map(like, shape))
        request.check_fits(given.kind, *shape)
        return np.broadcast_to(0.0, shape)

    return like(layer.output_shape(*(None if x is None else x.shape for x in given.inputs)))


def _random_param(rng: np.random.Generator, name: str, param: np.ndarray) -> np.ndarray:
    """Biases start at 0 and scales at 1, and either would hide code that leaves them out."""
    if param.ndim > 1:
        return rng.normal(0, param.shape[-1] ** -0.5, param.shape)
    return rng.normal(name.endswith("weight"), 0.3, param.shape)


def _near_its_own(rng: np.random.Generator, name: str, param: np.ndarray) -> np.ndarray:
    """Only its author knows what a module's parameter may hold, so it keeps its signs and sizes."""
    factors = rng.uniform(0.5, 1, param.shape)
    return param * factors if param.any() else factors - 0.5
