from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from refnet.layers.batch_norm2d import BatchNorm2d
from refnet.testing.cases.patterns import PATTERNS
from refnet.testing.cases.request import CaseInputs, CaseRequest, distinct
from refnet.testing.cases.sweep import CASE_WORK, affordable
from refnet.testing.conventions import DX
from refnet.testing.known_bugs import KnownBug, WrongResult, gives, other_options
from refnet.testing.numerics.passes import OUTPUT
from refnet.testing.operators.shared.images import IMAGES, as_images
from refnet.testing.operators.shared.norms import (
    NORM,
    ONE_PASS_HINT,
    rounding_the_mean_square_explains,
)
from refnet.testing.spec import Benchmark, Docs, Example, Outputs, Peers, Spec

CHANNEL = (0, 2, 3)  # the axes of a channel's statistics


def hard_channels(request: CaseRequest) -> Iterator[CaseInputs]:
    """Each channel's values, over the whole batch, are one row of a pattern."""
    shapes = [(1, 2, 2), (2, 5, 7), (2, 8, 8), (3, 17, 33), (5, 32, 64)]
    wanted = [dict(zip(("batch", "height", "width"), shape, strict=True)) for shape in shapes]
    within = [sizes for sizes in wanted[1:] if affordable(request, sizes, CASE_WORK)]
    for kind in NORM.kinds:
        for case in request.draw(kind, wanted[0], *within):
            channels = case.inputs[0].swapaxes(0, 1)
            rows = PATTERNS[kind].rows(case.rng, channels[0].size, request.dtype.name)
            channels[...] = np.resize(rows, channels.shape)
            yield case
    # The parameters' gradients are sums over a channel too.
    long = affordable(request, {"batch": 4, "height": 32, "width": 32}, 8 * CASE_WORK)
    yield from (case._replace(dy=1.0) for case in request.draw("long-sum", *distinct([long])))


def with_a_variance(request: CaseRequest, case: CaseInputs) -> Iterator[CaseInputs]:
    """A variance needs two values, and without eps a constant channel would be 0 / 0."""
    (x,) = case.inputs
    varies = np.ptp(x.astype(request.dtype), axis=CHANNEL).all()
    if x.size > x.shape[1] and (request.option("eps") or varies):
        yield case


INPUTS = IMAGES._replace(
    without=["many-rows"],
    options={"channels": "num_features"},
    extra=hard_channels,
    finish=with_a_variance,
)


def normalized(
    spread: Callable[..., Any],
    layer: BatchNorm2d,
    x: Any,
    weight: Any = 1,
    bias: Any = 0,
    axes: tuple[int, ...] = CHANNEL,
) -> Any:
    """`spread(variance, n, eps)` is what the centred values are divided by."""
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    x_hat = (x - mean) / spread(variance, x.size // mean.size, layer.eps)
    return x_hat * np.reshape(weight, (-1, 1, 1)) + np.reshape(bias, (-1, 1, 1))


def standard_deviation(variance: Any, n: int, eps: float) -> Any:
    return np.sqrt(variance + eps)


def dx_of_fixed_statistics(layer: BatchNorm2d, dy: Any, x: Any, weight: Any = 1, *bias: Any) -> Any:
    return dy * np.reshape(weight, (-1, 1, 1)) / np.sqrt(x.var(CHANNEL, keepdims=True) + layer.eps)


def cancels_in_one_pass(failed: WrongResult) -> bool:
    def as_rows(images: np.ndarray) -> np.ndarray:
        return images.swapaxes(0, 1).reshape(images.shape[1], -1)

    return failed.name == OUTPUT and rounding_the_mean_square_explains(failed, as_rows)


KNOWN_BUGS = [
    *other_options("eps", 1e-5, 1e-3, 1e-6, 1e-8, 0),
    gives(
        "eps outside the root: it belongs inside.",
        partial(normalized, lambda variance, n, eps: np.sqrt(variance) + eps),
    ),
    gives(
        "a variance that is divided by n − 1: only the running variance should be.",
        partial(normalized, lambda variance, n, eps: np.sqrt(variance * n / (n - 1) + eps)),
    ),
    gives(
        "statistics for each image, as in instance norm: they should be over the batch too.",
        partial(normalized, standard_deviation, axes=(2, 3)),
    ),
    gives(
        "inference, with a running mean of 0 and variance of 1: the oracle checks training.",
        lambda layer, x, *params: layer.astype(x.dtype)(x),
    ),
    gives(
        "a mean and variance that are taken as constants: x reaches y through them too.",
        dx_of_fixed_statistics,
        tensor=DX,
    ),
    gives(
        "the biased variance: the running variance takes the one that is divided by n − 1.",
        lambda layer, x, *params: 1 + layer.momentum * (x.var(CHANNEL) - 1),
        tensor="running_var",
    ),
    gives(
        "a momentum that weighs the old value, as ONNX's does: here it weighs the batch's.",
        lambda layer, x, *params: (1 - layer.momentum) * x.mean(CHANNEL),
        tensor="running_mean",
    ),
    KnownBug(ONE_PASS_HINT, cancels_in_one_pass),
]


def in_torch(torch: Any, layer: BatchNorm2d, params: dict[str, Any], x: Any) -> Any:
    weight, bias = params.get("weight"), params.get("bias")
    return torch.nn.functional.batch_norm(x, None, None, weight, bias, True, eps=layer.eps)


def from_onnx(
    device: str, x: Any, *arrays: Any, epsilon: float = 1e-5, training_mode: int = 0
) -> Any:
    layer = BatchNorm2d(x.shape[1], epsilon)
    layer.load_params(dict(zip([*layer.params, *layer.buffers], arrays, strict=True)))
    return layer.on(device)(x, train=bool(training_mode))


SPEC = Spec(
    name="batch_norm2d",
    docs=Docs(
        pytorch="`nn.BatchNorm2d`",
        caffe="`BatchNorm`, `Scale`",
        flops="2 an element, +1 if affine; in inference",
    ),
    in_training=True,
    parameter_count=lambda options: 2 * options.num_features,
    inputs=INPUTS,
    outputs=Outputs(
        statistics={
            "mean": lambda layer, cache, x: cache.mean.reshape(-1),
            "rstd": lambda layer, cache, x: cache.rstd.reshape(-1),
            "running_mean": lambda layer, cache, x: layer.buffers["running_mean"],
            "running_var": lambda layer, cache, x: layer.buffers["running_var"],
        }
    ),
    known_bugs=KNOWN_BUGS,
    examples=lambda rows, cols: [
        Example("affine", [(2, 3, rows, cols * 2 // 5)], {"num_features": 3}),
        Example("odd images", [(3, 2, rows, 3)], {"num_features": 2, "affine": False}),
    ],
    peers=Peers(
        torch=in_torch,
        from_onnx={"BatchNormalization": from_onnx},
    ),
    benchmark=Benchmark(
        options=lambda shape: {"num_features": as_images(shape)[:2][-1]},
        inputs=lambda layer, shape: [as_images(shape)],
    ),
)
