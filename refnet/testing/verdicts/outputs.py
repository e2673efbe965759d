"""What a forward pass returns, when that is not just the layer's output.

A kernel often returns the statistics that its backward pass will need, such as layer norm's mean
and rstd. A loss may return one value for each token. A layer's spec lists what there is.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from refnet.core.checks import Shape
from refnet.testing.numerics.passes import OUTPUT, Results, named_outputs
from refnet.testing.numerics.precision import Precision, is_float, is_float8, rounded
from refnet.testing.numerics.reference import Expected, Reference
from refnet.testing.operators import spec_of
from refnet.testing.spec import Outputs, Spec
from refnet.testing.verdicts.comparison import Comparison, failure


def checked_outputs(
    spec: Spec, outputs: str | Iterable[str] | None, default: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """The names as a tuple. For most layers it is empty, which stands for the output alone."""
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs or default)
    main, statistics = [OUTPUT, *spec.outputs.variants], spec.outputs.statistics
    if names and (
        sum(name in main for name in names) != 1
        or len(set(names)) < len(names)
        or not set(names) <= {*main, *statistics}
    ):
        others = f", and any of {', '.join(statistics)}" if statistics else " alone"
        raise ValueError(f"outputs is {names!r}; {spec.name} has {' or '.join(main)}{others}")
    return () if names == (OUTPUT,) and not default else names


def as_variant(layer: Any, outputs: Sequence[str]) -> Any:
    """The layer, or a copy whose class returns what `outputs` names in place of its output."""
    for name, variant in spec_of(layer).outputs.variants.items():
        if name in outputs:
            layer = copy.copy(layer)
            layer.__class__ = variant
    return layer


def split_outputs(spec: Spec, outputs: Sequence[str], y: Any) -> tuple[Any, dict[str, Any]]:
    """From what a candidate returned: the part that has a gradient, and each part by its name."""
    if len(outputs) < 2 or not isinstance(y, tuple | list):
        return y, named_outputs(y)
    names = [name if name in spec.outputs.statistics else OUTPUT for name in outputs]
    parts = dict(zip(names, y, strict=False))  # one that is missing is reported later
    output = parts.get(OUTPUT)
    if isinstance(output, tuple):
        parts = named_outputs(parts.pop(OUTPUT)) | parts
    return output, parts


def with_updated_arguments(updated: Mapping[str, Any], outputs: Sequence[str], y: Any) -> Any:
    """What an optimiser's step gave, as if it had returned all of its outputs.

    One that works in place returns nothing, or the one output that no argument holds.
    """
    names = outputs or [OUTPUT]
    returns_the_rest = not updated.keys() >= set(names) and not isinstance(y, tuple | list)
    if y is None or returns_the_rest:
        parts = [updated.get(name, y) for name in names]
    else:
        parts = list(y) if len(names) > 1 and isinstance(y, tuple | list) else [y]
    at, several = names.index(OUTPUT), updated[OUTPUT]
    if isinstance(several, tuple) and parts[at:] and not isinstance(parts[at], tuple | list):
        parts[at : at + len(several)] = [parts[at : at + len(several)]]  # from (*grads, norm)
    parts = [tuple(part) if isinstance(part, list) else part for part in parts]
    return tuple(parts) if len(names) > 1 else parts[0]


def in_expected_form(
    got: Results, expected: Reference, precision: Precision, described: Outputs, repeats: int = 1
) -> tuple[Results, list[Comparison]]:
    """The results that can be compared element by element, and what is wrong with the others."""
    results, faults = {}, []
    for name in [name for name in expected if name in got]:
        result, value = got[name], expected[name].value
        shape = value.shape if repeats == 1 else (repeats * len(value), *value.shape[1:])
        if name in described.statistics and _is_reshaped(result.shape, shape):
            result = result.reshape(shape)
        if result.shape != shape:
            faults.append(failure(name, f"has shape {result.shape}; expected {shape}"))
            continue
        if dtype := _other_dtype(result.dtype, expected[name], precision, described.any_wider):
            faults.append(failure(name, f"has dtype {result.dtype}; expected {dtype}"))
        is_as_given = repeats > 1 or expected[name].dtype is not None
        results[name] = result if is_as_given else _narrowed(result, precision.storage)
    return results, faults


def _narrowed(result: np.ndarray, storage: np.dtype) -> np.ndarray:
    """A result that was rounded to the storage type and then widened is judged as stored."""
    if result.dtype.kind != "f" or result.itemsize <= storage.itemsize:
        return result
    narrow = rounded(result, storage)
    return narrow if np.array_equal(narrow, result, equal_nan=True) else result


def _is_reshaped(got: Shape, expected: Shape) -> bool:
    """A statistic may keep the reduced axis with size 1, or have its rows flattened."""
    sizes = [n for n in got if n != 1]
    return sizes in ([n for n in expected if n != 1], [math.prod(expected)])


def result_types(precision: Precision, any_wider: bool) -> list[np.dtype]:
    """The storage type, and then the wider ones in which a result may be stored too."""
    # float64 from a built-in layer in float32 is nearly always a promotion that nobody meant.
    widest = 8 if any_wider else precision.accumulator.itemsize
    wider = [np.dtype(f"f{size}") for size in (4, 8) if precision.storage.itemsize < size <= widest]
    return [precision.storage, *wider]


def _other_dtype(got: np.dtype, expected: Expected, precision: Precision, any_wider: bool) -> str:
    """What a result's dtype should have been, or "" if it is right."""
    value = expected.value
    if expected.dtype is not None:
        return "" if got.name == expected.dtype.name else expected.dtype.name
    if not is_float(value):
        return "" if got.kind in "biu" else "integers"
    # The formula may itself have rounded its result to float8.
    if is_float8(got) and np.array_equal(rounded(value, got).astype(float), value, equal_nan=True):
        return ""
    names = [dtype.name for dtype in result_types(precision, any_wider)]
    return "" if got.name in names else " or ".join(names)
