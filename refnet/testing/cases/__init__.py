"""Named, deterministic inputs that are hard for each layer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refnet.layers.registry import LAYERS, create
from refnet.testing.cases import composites, losses, products, simple
from refnet.testing.cases.brief import Brief, Draft
from refnet.testing.cases.case import STRIDED_LAYOUTS, Case
from refnet.testing.cases.kinds import KINDS
from refnet.testing.passes import map_outputs, random_gradient, rows_are_independent
from refnet.testing.precision import float_type, is_float, rounded

__all__ = ["Case", "list_cases"]

HUGE = 2**31  # elements

FAMILIES: dict[str, Callable[[Brief], Iterator[Draft]]] = {
    **dict.fromkeys(("softmax", "log_softmax"), simple.softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), simple.norm),
    **dict.fromkeys(("relu", "elu", "sigmoid", "tanh", "gelu", "silu"), simple.activation),
    "dropout": simple.dropout,
    "reduction": simple.reduction,
    "softmax_cross_entropy": losses.cross_entropy,
    "quantile_loss": losses.quantile_loss,
    "linear": products.linear,
    "embedding": products.embedding,
    "attention": products.attention,
    "lstm": products.lstm,
    "glu": composites.glu,
    "grn": composites.grn,
    "gate_add_norm": composites.gate_add_norm,
    "variable_selection": composites.variable_selection,
    "interpretable_attention": composites.interpretable_attention,
    "tft": composites.tft,
}


def list_cases(
    layer: str,
    dtype: Any = "float32",
    options: Mapping[str, Any] | None = None,
    *,
    skip: str | Iterable[str] = (),
    max_width: int | None = None,
    huge: bool = False,
    seed: int = 0,
) -> list[Case]:
    """The cases of a layer in the registry, the same each time for the same `seed`.

    `options` are for the constructor; the cases pick the sizes that it leaves out. `skip` names
    kinds to leave out, such as "strided". `huge` adds an input of over 2³¹ elements.
    """
    if not isinstance(layer, str) or layer not in LAYERS:
        raise ValueError(f"layer is {layer!r}; expected one of {', '.join(sorted(LAYERS))}")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := sorted(skipped - set(KINDS)):
        raise ValueError(f"skip has {unknown[0]!r}; expected some of {', '.join(KINDS)}")
    if not huge:
        skipped.add("huge")

    brief = Brief(layer, dict(options or {}), float_type(dtype), seed)
    widest = np.inf if max_width is None else max_width
    cases: list[Case] = []
    names: Counter[str] = Counter()
    brief.check_options()
    for draft in FAMILIES.get(layer, simple.any_layer)(brief):
        shape = next(x.shape for x in draft.inputs if x is not None)
        name = f"{draft.kind}-{'x'.join(map(str, shape))}"
        names[name] += 1  # before filtering, so that a name always means the same case
        if skipped.isdisjoint({draft.kind, *draft.tags}) and draft.width <= widest:
            cases += _finished(draft, name + f"-{names[name]}" * (names[name] > 1), brief)
    if not cases:
        raise ValueError(f"no case of {layer} is left with these options, skip and max_width")
    return sorted(cases, key=lambda case: (list(KINDS).index(case.kind), case.size))


def _finished(draft: Draft, name: str, brief: Brief) -> list[Case]:
    """The draft in its dtype, with parameters and dy: once for each layout, or not at all."""

    def stored(x: Any) -> Any:
        return x if x is None else rounded(x, brief.dtype if is_float(x) else x.dtype)

    options = {**draft.sizes, **brief.options}
    layer, rng = create(brief.layer, **options).astype(np.float64), brief.rng(name)
    try:
        y = layer(*draft.inputs)
    except ValueError:
        if brief.layer in FAMILIES:
            raise
        return []  # a user's layer does not take this shape

    params = {key: _random_param(rng, key, param.shape) for key, param in layer.params.items()}
    params = {key: stored(draft.params.get(key, param)) for key, param in params.items()}
    dy = random_gradient(y, rng) if draft.dy is None else np.full(y.shape, draft.dy)
    case = Case(
        layer=brief.layer,
        name=name,
        kind=draft.kind,
        width=draft.width,
        dtype=brief.dtype,
        options=options,
        inputs=tuple(map(stored, draft.inputs)),
        params=params,
        dy=None if draft.kind in ("nan", "huge") else map_outputs(stored, dy),
        seed=int(rng.integers(2**31 - 1)) if brief.layer == "dropout" else None,
        tags=draft.tags,
        asked=dict(brief.options),
        draw=brief.seed,
    )
    if draft.kind == "strided":
        return [replace(case, name=f"{name}-{layout}", layout=layout) for layout in STRIDED_LAYOUTS]
    if draft.kind == "huge":  # whose expected output is that of a few rows, over and over
        repeats = HUGE // draft.inputs[0].size + 2
        return [replace(case, repeats=repeats)] if rows_are_independent(layer, draft.inputs) else []
    return [case]


def _random_param(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Biases start at 0 and scales at 1, and either would hide code that leaves them out."""
    if len(shape) > 1:
        return rng.normal(0, shape[-1] ** -0.5, shape)
    return rng.normal(name.endswith("weight"), 0.3, shape)
