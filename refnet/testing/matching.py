"""Someone's forward result, on their own data, against the reference."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.layers.base import Layer
from refnet.testing.comparison import TOO_WIDE, Comparison, failure, judge, worst_of_blocks
from refnet.testing.conventions import CONVENTIONS, Trial, conventions_followed
from refnet.testing.passes import (
    Results,
    check_is_layer,
    map_outputs,
    named_outputs,
    rows_are_independent,
    rows_of,
)
from refnet.testing.precision import FLOAT_TYPES, Precision, float_type, is_float, stated_precision
from refnet.testing.reference import Reference, reference, reference_within
from refnet.testing.report import Report
from refnet.testing.tensors import to_host

BLOCK = 2**21  # elements of input at a time, where the rows do not depend on each other


def assert_matches(
    layer: Layer,
    inputs: tuple[Any, ...],
    got: Any,
    *,
    compute: Any = None,
    summation: str = "sequential",
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise AssertionError unless `got` is `layer(*inputs)`, to within what rounding explains.

    The storage type is that of the inputs, whatever the layer's own. A difference of convention
    gives a warning, or with `strict` a failure.
    """
    __tracebackhide__ = True  # for pytest
    check_is_layer("assert_matches", layer)
    if not isinstance(inputs, tuple):
        kind = type(inputs).__name__
        raise TypeError(f"assert_matches: inputs is a {kind}; expected a tuple, as in (x,)")
    precision = stated_precision(_storage_type(layer, inputs, got), compute, summation)
    inputs = tuple(x if x is None else to_host(x) for x in inputs)
    results = named_outputs(map_outputs(lambda y: _as_stored(y, precision), got))
    layer = layer.on("cpu") if layer.device != "cpu" else layer

    def expect(part: tuple[Any, ...]) -> Reference:
        if rtol is None and atol is None:
            return reference(layer, part, None, precision)
        return reference_within(rtol, atol, layer, part, None)

    blocks, conventions = [], set[str]()
    for start, part, found in _blocks(layer, inputs, results):
        names, comparisons = _judge(Trial(layer, part, None, precision, found), expect, strict)
        blocks.append([(start, comparison) for comparison in comparisons])
        conventions.update(names)
    comparisons = tuple(map(worst_of_blocks, zip(*blocks, strict=True)))

    title = f"{type(layer).__name__} in {precision.storage}, computing in {precision.compute_name}"
    differences = [
        f'the convention "{n}": {CONVENTIONS[n].difference}' for n in sorted(conventions)
    ]
    Report("; ".join([title, *differences]), comparisons).assert_ok()
    cautions = [f"{c.name} {c.problem}" for c in comparisons if c.problem == TOO_WIDE]
    for caution in [f"the result differs in {text}" for text in differences] or cautions:
        warnings.warn(f"assert_matches: {caution}", stacklevel=2)


def _storage_type(layer: Layer, inputs: tuple[Any, ...], got: Any) -> np.dtype:
    """Lists and integers have no float type of their own."""
    for x in (*inputs, *named_outputs(got).values(), *layer.params.values()):
        if str(getattr(x, "dtype", "")).removeprefix("torch.") in FLOAT_TYPES or (
            isinstance(x, np.ndarray) and is_float(x)
        ):
            return float_type(x.dtype)
    return FLOAT_TYPES["float64"]


def _as_stored(y: Any, precision: Precision) -> np.ndarray:
    return to_host(y) if hasattr(y, "dtype") else np.asarray(y, precision.storage)


def _blocks(
    layer: Layer, inputs: tuple[Any, ...], results: Results
) -> list[tuple[int, tuple[Any, ...], Results]]:
    """Each block's first row, inputs and results. The errors take 16 bytes an element a step."""
    first = next(x for x in inputs if x is not None)
    aligned = all(y.shape[:1] == first.shape[:1] for y in results.values())
    if first.size <= BLOCK or not aligned or not rows_are_independent(layer, inputs):
        return [(0, inputs, results)]
    step = max(1, BLOCK * len(first) // first.size)
    slices = [slice(start, start + step) for start in range(0, len(first), step)]
    return [(s.start, rows_of(inputs, s), {n: y[s] for n, y in results.items()}) for s in slices]


def _judge(
    trial: Trial, expect: Callable[[tuple[Any, ...]], Reference], strict: bool
) -> tuple[tuple[str, ...], tuple[Comparison, ...]]:
    def against(wanted: Reference) -> tuple[Comparison, ...]:
        return tuple(judge(name, trial.got[name], wanted[name]) for name in wanted)

    expected, storage = expect(trial.inputs), trial.precision.storage
    if list(trial.got) != list(expected):
        return (), (failure("got", f"holds {list(trial.got)}; expected {list(expected)}"),)
    for name, y in trial.got.items():
        if y.dtype.name != storage.name:
            return (), (failure(name, f"has dtype {y.dtype}; expected the inputs', {storage}"),)
    comparisons = against(expected)
    if all(c.verdict != "FAILED" for c in comparisons) or None in (c.index for c in comparisons):
        return (), comparisons
    names, amended = conventions_followed(trial, expected, against)
    return names, comparisons if names and strict else amended
