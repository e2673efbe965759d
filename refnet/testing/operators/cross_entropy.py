from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy
from numpy.random import Generator

from refnet.core.checks import Shape
from refnet.core.layer import Backward
from refnet.layers.cross_entropy import SoftmaxCrossEntropy
from refnet.testing.cases.patterns import FEW_WIDTHS
from refnet.testing.cases.request import CaseInputs, CaseRequest
from refnet.testing.conventions import (
    DX,
    MASKED_ROW,
    Amendment,
    CandidateRun,
    Convention,
    accepting,
    both,
)
from refnet.testing.known_bugs import gives, other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.numerics.precision import is_float
from refnet.testing.operators.shared.logits import LOGITS, logit_bugs
from refnet.testing.operators.shared.rows import along
from refnet.testing.operators.shared.statistics import lse_of_the_logits
from refnet.testing.sizes import Rule
from refnet.testing.spec import Benchmark, Docs, Example, Labels, OnnxNode, Outputs, Peers, Spec

EVERYWHERE = True  # as a mask, which broadcasts to every element
DENSE = ("dense", "unnormalized", "zero-target")
# By the kind of case, the labels that are ignored, if the options name a label for that.
IGNORED = {"sizes": np.s_[1:-1:3], "ignored": np.s_[1::2], "all-ignored": np.s_[:]}


def examples(rows: int, cols: int) -> Iterator[Example]:
    yield Example("labels", [(rows, cols), Labels((rows,), cols)])
    yield Example("dense target", [(rows, cols), (rows, cols)], {"normalization": "batch_size"})
    options = {
        "axis": 1,
        "ignore_label": 1,
        "loss_weight": 0.5,
        "class_weight": np.linspace(0.5, 2, rows),
        "label_smoothing": 0.1,
    }
    yield Example("all options", [(2, rows, 5), Labels((2, 5), 3)], options)


def special_targets(request: CaseRequest) -> Iterator[CaseInputs]:
    dense = request.option("ignore_label") is None
    for kind in DENSE if dense else ("ignored", "all-ignored"):
        yield from request.draw(kind, *({"rows": 4, "width": n} for n in FEW_WIDTHS))


def with_a_target(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    (logits,), axis, ignored = case.inputs, request.option("axis"), request.option("ignore_label")
    if case.kind in DENSE:
        rows, n = logits.shape
        masked = int(case.kind == "zero-target" and n > 1)
        logits[:, :masked] = -np.inf
        # Multiples of 1/64 add up to exactly 1 in every dtype.
        target = case.rng.multinomial(64, [0] * masked + [1 / n] * (n - masked), rows) / 64
        if case.kind == "unnormalized":
            target *= np.resize([0, 0.5, 2, 1], (rows, 1))
        yield case._replace(inputs=(along(logits, axis), along(target, axis)), tags=("dense",))
        return
    labels = _labels(case.rng, logits)
    if ignored is not None and case.kind in IGNORED:
        labels[IGNORED[case.kind]] = ignored
    yield case._replace(inputs=(along(logits, axis), along(labels[..., None], axis).squeeze(axis)))


def one_weight_for_each_class(request: CaseRequest) -> Mapping[str, Rule]:
    weights = request.option("class_weight")
    return {} if weights is None else {"width": len(weights)}


INPUTS = LOGITS._replace(
    rules=one_weight_for_each_class, extra=special_targets, finish=with_a_target
)


def _labels(rng: Generator, logits: np.ndarray) -> np.ndarray:
    """Classes that are not masked: the least likely in the first row, and the last in the last."""
    rows = logits.reshape(-1, logits.shape[-1])
    unmasked = np.isfinite(rows)
    labels = np.argmax(unmasked * rng.uniform(1, 2, rows.shape), axis=1)
    labels[-1] = np.argmax(unmasked[-1].cumsum())
    labels[0] = np.argmin(np.where(unmasked[0], rows[0], np.inf))
    return labels.reshape(logits.shape[:-1])


def nan_if_all_are_ignored(run: CandidateRun) -> Amendment | None:
    if not np.all(np.asarray(run.inputs[1]) == run.layer.ignore_label):
        return None
    return both(accepting(run, OUTPUT, EVERYWHERE, np.nan), accepting(run, DX, EVERYWHERE, np.nan))


def nan_for_zero_times_infinity(run: CandidateRun) -> Amendment | None:
    target = np.asarray(run.inputs[1])
    occurs = target.shape == run.x.shape and np.any((target == 0) & (run.x == -np.inf))
    return accepting(run, OUTPUT, EVERYWHERE, np.nan) if occurs else None


def mean_loss(layer: SoftmaxCrossEntropy, p: np.ndarray, target: np.ndarray) -> Any:
    p = np.moveaxis(p, layer.axis, -1)
    if is_float(target):
        target = np.moveaxis(target, layer.axis, -1)
        return -np.where(target != 0, target * np.log(p), 0).sum(-1).mean()
    counted = target != layer.ignore_label
    return -np.log(np.take_along_axis(p[counted], target[counted][:, None], -1)).mean()


def p_minus_t(layer: SoftmaxCrossEntropy, dy: Any, logits: Any, target: Any) -> Any:
    p = scipy.special.softmax(logits, layer.axis)
    return (p - target) * dy * logits.shape[layer.axis] / logits.size


class LossForEachToken(SoftmaxCrossEntropy):
    """PyTorch's reduction="none": each position's loss, with no normalization or loss_weight."""

    def _summing(self) -> SoftmaxCrossEntropy:
        options = (self.ignore_label, 1.0, self.class_weight, self.label_smoothing)
        layer = SoftmaxCrossEntropy(self.axis, "none", *options)
        layer.backend = self.backend
        return layer

    def forward(self, logits: Any, target: Any, **options: Any) -> tuple[Any, Any]:
        _, cache = self._summing().forward(logits, target)
        return cache.losses, cache

    def backward(self, dy: Any, cache: Any) -> Backward:
        (dlogits, _), _ = self._summing().backward(1.0, cache)
        return (np.expand_dims(dy, self.axis) * dlogits, None), {}

    def output_shape(self, logits: Shape, target: Shape | None = None) -> Shape:
        return self._fold(logits, logits if target is None else target)[1]


def in_torch(
    torch: Any, layer: SoftmaxCrossEntropy, params: dict[str, Any], logits: Any, target: Any
) -> Any:
    if layer.axis % logits.ndim != 1:  # PyTorch's classes are always on axis 1
        logits = logits.movedim(layer.axis, 1)
        target = target.movedim(layer.axis, 1) if target.is_floating_point() else target
    loss = torch.nn.functional.cross_entropy(
        logits,
        target,
        None if layer.class_weight is None else logits.new_tensor(layer.class_weight),
        ignore_index=-100 if layer.ignore_label is None else layer.ignore_label,
        reduction="sum" if layer.normalization == "none" else "mean",
        label_smoothing=layer.label_smoothing,
    )
    return loss if layer.loss_weight == 1 else layer.loss_weight * loss


def from_onnx(
    device: str,
    logits: Any,
    labels: Any,
    weight: Any = None,
    reduction: bytes = b"mean",
    ignore_index: int | None = None,
) -> Any:
    normalization = "valid" if reduction == b"mean" else "none"
    layer = SoftmaxCrossEntropy(1, normalization, ignore_index, class_weight=weight)
    loss, cache = layer.on(device).forward(logits, labels)
    return np.asarray(cache.losses, logits.dtype) if reduction == b"none" else loss


def benchmark_labels(layer: SoftmaxCrossEntropy, logits: Shape) -> list[Labels]:
    layer.output_shape(logits)  # raises if the shape has no such axis
    return [Labels(tuple(np.delete(logits, layer.axis)), logits[layer.axis])]


SPEC = Spec(
    name="softmax_cross_entropy",
    docs=Docs(
        pytorch="`F.cross_entropy`, for `axis=1`", caffe="`SoftmaxWithLoss`", flops="6 a logit"
    ),
    subtle_options=["label_smoothing"],
    inputs=INPUTS,
    outputs=Outputs(
        statistics={"lse": lse_of_the_logits},
        variants={"losses": LossForEachToken},
    ),
    conventions=[
        MASKED_ROW,
        Convention(
            "mean of nothing",
            "the loss is NaN, and not 0, when every label is ignored",
            nan_if_all_are_ignored,
        ),
        Convention(
            "zero target",
            "a zero target on a masked logit gives NaN, and not 0",
            nan_for_zero_times_infinity,
        ),
    ],
    known_bugs=[
        *other_options("normalization", "full", "none"),
        *logit_bugs(mean_loss),
        gives(
            "p - t, which is the gradient only if the target sums to 1: it is p * sum(t) - t.",
            p_minus_t,
            tensor=DX,
        ),
    ],
    examples=examples,
    peers=Peers(
        torch=in_torch,
        to_onnx=lambda layer: OnnxNode("SoftmaxCrossEntropyLoss"),
        from_onnx={"SoftmaxCrossEntropyLoss": from_onnx},
    ),
    benchmark=Benchmark(fixed_inputs=benchmark_labels),
)
