"""Someone's forward result, on their own data, against the reference."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.core.layer import Layer
from refnet.testing.conventions import CandidateRun, Convention
from refnet.testing.numerics.passes import (
    Results,
    check_is_layer,
    map_outputs,
    named_outputs,
    rows_are_independent,
    rows_of,
)
from refnet.testing.numerics.precision import Precision, float_type, stated_precision
from refnet.testing.numerics.reference import Reference
from refnet.testing.numerics.tensors import arrays_on_host, is_array, to_host
from refnet.testing.operators import is_op, spec_of
from refnet.testing.verdicts.comparison import (
    failure,
    with_useless_tolerances_marked,
    worst_of_blocks,
)
from refnet.testing.verdicts.expected import expected_of_layer
from refnet.testing.verdicts.judgement import Judgement, judge_with_conventions
from refnet.testing.verdicts.outcomes import judge_results
from refnet.testing.verdicts.outputs import (
    as_variant,
    checked_outputs,
    in_expected_form,
    split_outputs,
)
from refnet.testing.verdicts.report import Report

BLOCK = 2**21  # elements of input at a time, where the rows do not depend on each other


def assert_matches(
    layer: Layer,
    inputs: tuple[Any, ...],
    got: Any,
    *,
    outputs: str | Iterable[str] | None = None,
    compute: Any = None,
    summation: str = "sequential",
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise AssertionError unless `got` is `layer(*inputs)`, to within what rounding explains.

    The storage type is that of the inputs, whatever the layer's own. `layer` may be an `Op`, and
    `outputs` names the parts of `got`, as for `list_cases`. A difference of convention gives a
    warning, or with `strict` a failure.
    """
    __tracebackhide__ = True  # for pytest
    check_is_layer("assert_matches", layer)
    if not isinstance(inputs, tuple):
        kind = type(inputs).__name__
        raise TypeError(f"assert_matches: inputs is a {kind}; expected a tuple, as in (x,)")
    inputs = arrays_on_host(inputs)
    got = map_outputs(lambda y: to_host(y) if is_array(y) else y, got)
    spec = spec_of(layer)
    own = {i for i, argument in enumerate(spec.inputs.arguments) if argument.dtype is not None}
    usual = [x for i, x in enumerate(inputs) if i not in own]
    usual += [y for name, y in named_outputs(got).items() if name not in spec.outputs.dtypes]
    storage = _storage_type(layer, usual, np.float32 if own else np.float64)
    precision = stated_precision(storage, compute, summation)
    inputs = tuple(x if x is None else np.asarray(x) for x in inputs)
    names = checked_outputs(spec, outputs)
    _, results = split_outputs(spec, names, map_outputs(lambda y: _as_stored(y, precision), got))
    title = f"{layer if is_op(layer) else type(layer).__name__} in {precision.storage}"
    layer = as_variant(layer.on("cpu") if layer.device != "cpu" else layer, names)

    blocks, conventions = [], set[Convention]()
    for start, part, found in _blocks(layer, inputs, results):
        run = CandidateRun(lambda: layer, part, None, precision, found, names, expected_of_layer)
        expected = expected_of_layer(
            layer, part, None, precision, outputs=names, rtol=rtol, atol=atol
        )
        judgement = _judge(run, expected)
        comparisons = judgement.strict if strict else judgement.lenient
        blocks.append([(start, comparison) for comparison in comparisons])
        conventions.update(judgement.conventions)
    worst = tuple(map(worst_of_blocks, zip(*blocks, strict=True)))
    (comparisons,) = with_useless_tolerances_marked([worst])

    title += f", computing in {precision.compute_name}"
    followed = [f'the convention "{c.name}": {c.difference}' for c in conventions]
    followed.sort()
    Report("; ".join([title, *followed]), comparisons).assert_ok()
    for text in followed:
        warnings.warn(f"assert_matches: the result differs in {text}", stacklevel=2)


def _storage_type(layer: Layer, given: list[Any], default: type) -> np.dtype:
    """The type of the first array of floats. Lists and integers have no float type of their own."""
    for x in (*given, *layer.params.values()):
        if is_array(x) and is_float_type(x.dtype):
            return float_type(x.dtype)
    return np.dtype(default)


def _as_stored(y: Any, precision: Precision) -> np.ndarray:
    return np.asarray(y, None if is_array(y) else precision.storage)


def _blocks(
    layer: Layer, inputs: tuple[Any, ...], results: Results
) -> list[tuple[int, tuple[Any, ...], Results]]:
    """Each block's first row, inputs and results.

    Tracking errors takes 16 bytes for each element of each intermediate array, so a large input is
    judged some rows at a time.
    """
    first = next(x for x in inputs if x is not None)
    aligned = all(y.shape[:1] == first.shape[:1] for y in results.values())
    if first.size <= BLOCK or not aligned or not rows_are_independent(layer, inputs):
        return [(0, inputs, results)]
    step = max(1, BLOCK * len(first) // first.size)
    slices = [slice(start, start + step) for start in range(0, len(first), step)]
    return [(s.start, rows_of(inputs, s), {n: y[s] for n, y in results.items()}) for s in slices]


def _judge(run: CandidateRun, expected: Reference) -> Judgement:
    got, faults = in_expected_form(run.got, expected, run.precision, spec_of(run.layer).outputs)
    if run.got.keys() != expected.keys():
        faults = [failure("got", f"holds {list(run.got)}; expected {list(expected)}")]
    if faults:
        return Judgement((), (faults[0],), (faults[0],), expected)
    against = partial(judge_results, got, precision=run.precision, unbiased=True)
    return judge_with_conventions(replace(run, got=got), expected, against)
