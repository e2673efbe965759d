from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.layers.reduction import OPS, Reduction
from refnet.testing.cases.hard import MOST_PARTS
from refnet.testing.cases.request import LARGEST, CaseInputs, CaseRequest, Inputs
from refnet.testing.conventions import (
    DX,
    KINK,
    NAN_SKIPPED,
    Amendment,
    CandidateRun,
    Convention,
    any_subgradient,
    changed,
)
from refnet.testing.known_bugs import gives
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.reference import Reference
from refnet.testing.spec import (
    Benchmark,
    Docs,
    Example,
    OnnxNode,
    Outputs,
    Peers,
    Spec,
    UnsupportedNode,
)

EXTREMES = ("min", "max")
ONNX_OPERATORS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "asum": "ReduceL1",
    "sumsq": "ReduceSumSquare",
    "min": "ReduceMin",
    "max": "ReduceMax",
}


FOR_EXTREMES = ("spike", "negative", "positive", "offset", "ties")
FOR_SUMS = ("integers", "padding", "large-sum", "long-sum")


def along_the_axes(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    if case.kind not in (FOR_SUMS if request.option("op") in EXTREMES else FOR_EXTREMES):
        (x,), axes = case.inputs, (request.option("axis"), request.option("end_axis"))
        for part in _for_axes(x, *axes, case.kind):
            rows = part.size // x.shape[-1]
            yield case._replace(inputs=(part,), sizes=case.sizes | {"rows": rows})


INPUTS = Inputs(
    "... width", ("one-hot", "nan", "constant", *FOR_EXTREMES, *FOR_SUMS), finish=along_the_axes
)


def _for_axes(x: np.ndarray, first: int, last: int, kind: str) -> list[np.ndarray]:
    """The rows of x, reshaped so that the axes from `first` to `last` reduce each row.

    If those axes would reduce the whole array, each row becomes an input of its own.
    """
    for rank in range(x.ndim, x.ndim + abs(first) + abs(last) + 1):
        if all(-rank <= axis < rank for axis in (first, last)) and first % rank <= last % rank:
            break
    first, last = first % rank, last % rank
    x = x.reshape(x.shape[:-1] + (1,) * (rank - x.ndim) + x.shape[-1:])
    if last - first + 1 < rank:
        return [x if first > 0 and last == rank - 1 else np.moveaxis(x, (0, -1), (first - 1, last))]
    if kind == "sizes":
        # A longer sum, added term by term, may lose too much to rounding to be judged.
        return [x] if x.size <= LARGEST else []
    if kind in ("strided", "rank", "many-rows", "second-call"):
        return [x]
    return np.split(x, len(x))[: 1 if kind == "random" else MOST_PARTS]


def extreme_of_the_numbers(run: CandidateRun) -> Amendment | None:
    """Accept the minimum or maximum of the elements that are not NaN."""
    is_nan = np.isnan(run.x)
    if run.layer.op not in EXTREMES or not is_nan.any() or np.isnan(run.result(OUTPUT)).any():
        return None
    without = run.reference_at(
        np.where(is_nan, np.inf if run.layer.op == "min" else -np.inf, run.x)
    )
    return lambda expected: expected | {OUTPUT: without[OUTPUT]}


def any_split_among_ties(run: CandidateRun) -> Amendment | None:
    """Accept gradients that have the right sign and sum, and that reach only the tied extremes."""
    if DX not in run.got or run.layer.op not in EXTREMES:
        return None
    folded, _ = run.layer._fold(run.x.shape)

    def amend(expected: Reference) -> Reference:
        equal, allowed, got = (x.reshape(folded) for x in (*expected[DX][:2], run.result(DX)))
        weights = np.abs(got) * (equal != 0)
        split = weights / weights.sum(axis=1, keepdims=True) * equal.sum(axis=1, keepdims=True)
        split = np.where(np.isfinite(split), split, equal)
        allowed = np.where(equal != 0, allowed.sum(axis=1, keepdims=True), allowed)
        return changed(expected, DX, split.reshape(run.x.shape), allowed.reshape(run.x.shape))

    return amend


def kink_of_abs(run: CandidateRun) -> Amendment | None:
    return any_subgradient(run) if run.layer.op == "asum" else None


def _folded(layer: Reduction, x: np.ndarray) -> np.ndarray:
    return x.reshape(layer._fold(x.shape)[0])


def extreme_from_zero(layer: Reduction, x: np.ndarray) -> np.ndarray:
    extreme = np.min if layer.op == "min" else np.max
    y = layer.coeff * extreme(_folded(layer, x), axis=1, initial=0)
    return y.reshape(layer.output_shape(x.shape))


def sum_in_float16(layer: Reduction, x: np.ndarray) -> np.ndarray:
    rows = _folded(layer, x)
    total = rows.astype(np.float16).cumsum(axis=1)[:, -1].astype(x.dtype)
    y = layer.coeff * total / (rows.shape[1] if layer.op == "mean" else 1)
    return y.reshape(layer.output_shape(x.shape))


def whole_gradient_for_each_tie(layer: Reduction, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    rows = _folded(layer, x)
    ties = rows == (np.min if layer.op == "min" else np.max)(rows, axis=1, keepdims=True)
    return (layer.coeff * ties * np.reshape(dy, (len(rows), 1, -1))).reshape(x.shape)


def in_torch(torch: Any, layer: Reduction, params: dict[str, Any], x: Any) -> Any:
    axes = tuple(range(layer.axis % x.ndim, layer.end_axis % x.ndim + 1))
    if layer.op == "asum":
        y = torch.linalg.vector_norm(x, 1, axes)
    else:
        reduce = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}.get(layer.op, torch.sum)
        y = reduce(x.square() if layer.op == "sumsq" else x, axes)
    return y if layer.coeff == 1 else layer.coeff * y  # PyTorch is timed with no needless launch


def from_onnx(
    op: str, device: str, x: Any, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if x.dtype == bool:
        raise UnsupportedNode("boolean data")
    if noop_with_empty_axes:
        raise UnsupportedNode("a reduction over no axes")
    axes = sorted(int(axis) % x.ndim for axis in axes) or list(range(x.ndim))
    if op in EXTREMES and any(x.shape[axis] == 0 for axis in axes):
        raise UnsupportedNode("an extreme of nothing")
    y = np.asarray(Reduction(op, axes[0], end_axis=axes[-1]).on(device)(x))
    return np.expand_dims(y, axes) if keepdims else y


SPEC = Spec(
    name="reduction",
    docs=Docs(
        pytorch="`sum`, `mean`, `amin`, `amax`",
        caffe="`Reduction`",
        flops="1 an element; 2 for `asum`, `sumsq`",
    ),
    inputs=INPUTS,
    outputs=Outputs(
        exact_on_integers=lambda layer: layer.op != "mean",  # a mean may divide before it adds
    ),
    conventions=[
        NAN_SKIPPED._replace(amendment=extreme_of_the_numbers, all_or_none_of="nan"),
        Convention("ties", "tied extremes do not share the gradient equally", any_split_among_ties),
        KINK._replace(amendment=kink_of_abs),
    ],
    known_bugs=[
        gives(
            "a running extreme that would start at 0, and not at an infinity.",
            extreme_from_zero,
        ),
        gives("a sum that is accumulated in half precision.", sum_in_float16),
        gives("every tie taking the whole gradient.", whole_gradient_for_each_tie, tensor=DX),
    ],
    examples=lambda rows, cols: [
        *(Example(op, [(rows, cols)], {"op": op, "axis": 1, "coeff": -1.5}) for op in OPS),
        Example("middle axis", [(2, rows, 5)], {"op": "max", "axis": 1, "end_axis": 1}),
    ],
    peers=Peers(
        torch=in_torch,
        to_onnx=lambda layer: OnnxNode(
            ONNX_OPERATORS[layer.op], {"keepdims": 0}, extra_inputs=[np.array([layer.axis])]
        ),
        from_onnx={operator: partial(from_onnx, op) for op, operator in ONNX_OPERATORS.items()},
    ),
    benchmark=Benchmark(
        variants={op: {"op": op, "axis": 1} for op in OPS},
        backward_reads_input=lambda layer: layer.op not in ("sum", "mean"),
    ),
)
