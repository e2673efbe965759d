"""The oracle on wrong and right implementations of pooling and batch norm, written as loops."""

from functools import cache

import numpy as np
import pytest

import refnet
from refnet.testing import check_implementation, list_cases

WINDOWS = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
CHANNEL = (0, 2, 3)


@cache
def cases(layer, dtype="float32", outputs=None):
    options = WINDOWS if "pool" in layer else {}
    skip = ["sizes", "many-rows"]
    return list_cases(layer, dtype, options, outputs=outputs, skip=skip, max_width=8)


def windows(x):
    """Each window's place in y and in x."""
    *_, down, across = refnet.MaxPool2d(**WINDOWS).output_shape(x.shape)
    for i, j in np.ndindex(down, across):
        rows, cols = (slice(max(2 * n - 1, 0), 2 * n + 2) for n in (i, j))
        yield np.s_[..., i, j], np.s_[..., rows, cols]


def pooled(reduce):
    """`reduce(the window's pixels, its place in y, x)` for each window."""

    def forward(x):
        y = np.empty(refnet.MaxPool2d(**WINDOWS).output_shape(x.shape), x.dtype)
        for out, pixels in windows(x):
            y[out] = reduce(x[pixels].reshape(*x.shape[:2], -1), out, x)
        return y

    return forward


def max_pool(start=-np.inf, maximum=np.maximum, padding=-np.inf):
    def reduce(values, out, x):
        return maximum.reduce(
            values, -1, initial=max(start, padding) if values.shape[-1] < 9 else start
        )

    return pooled(reduce)


def first(is_max):
    return is_max & (is_max.cumsum(-1) == 1)


def max_pool_backward(share=first, add=True):
    def backward(dy, x):
        dx = np.zeros(x.shape, x.dtype)
        for out, pixels in windows(x):
            values = x[pixels].reshape(*x.shape[:2], -1)
            weights = share(values == values.max(-1, keepdims=True)).reshape(x[pixels].shape)
            part = weights * dy[out][..., None, None]
            dx[pixels] = dx[pixels] + part if add else np.where(weights, part, dx[pixels])
        return dx

    return backward


def padded_size(out, x):
    rows, cols = (min(3, n + 2 - 2 * i) for i, n in zip(out[1:], x.shape[2:], strict=True))
    return rows * cols


def avg_pool(divisor=lambda values, out, x: padded_size(out, x), accumulator=np.float32):
    return pooled(lambda v, out, x: v.cumsum(-1, accumulator)[..., -1] / divisor(v, out, x))


def batch_norm(variance=lambda x: x.var(CHANNEL), axes=CHANNEL, eps=1e-5, update=None):
    def forward(x, weight, bias):
        mean, var = x.mean(axes, keepdims=True), variance(x)
        y = (x - mean) / np.sqrt(var + eps)[..., None, None] * weight[:, None, None]
        y += bias[:, None, None]
        return (y, *update(x)) if update else y

    return forward


def batch_norm_backward(through_statistics=True):
    def backward(dy, x, weight, bias):
        rstd = 1 / np.sqrt(x.var(CHANNEL, keepdims=True) + 1e-5)
        x_hat = (x - x.mean(CHANNEL, keepdims=True)) * rstd
        via = dy.mean(CHANNEL, keepdims=True) + x_hat * (dy * x_hat).mean(CHANNEL, keepdims=True)
        dx = (dy - via * through_statistics) * rstd * weight[:, None, None]
        return dx, (dy * x_hat).sum(CHANNEL), dy.sum(CHANNEL)

    return backward


def running(momentum=0.1, ddof=1):
    return lambda x: (momentum * x.mean(CHANNEL), 0.9 + 0.1 * x.var(CHANNEL, ddof=ddof))


def one_pass(x):
    return (x * x).mean(CHANNEL) - x.mean(CHANNEL) ** 2


def nan_only_if_first(values, out, x):
    return np.where(np.isnan(values[..., 0]), np.nan, np.fmax.reduce(values, -1))


MAX, AVG, NORM = ("max_pool2d",), ("avg_pool2d",), ("batch_norm2d",)
UPDATING = ("batch_norm2d", "float32", ("output", "running_mean", "running_var"))

FAULTS = {
    "padding with zeros": (MAX, [max_pool(padding=0)]),
    "starts at 0": (MAX, [max_pool(start=0)]),
    "masked": (MAX, [max_pool(start=np.finfo(np.float32).min)]),
    "the input holds NaN": (MAX, [pooled(nan_only_if_first)]),
    "has shape": (MAX, [refnet.MaxPool2d(3, 2, 1)]),
    "every tie taking": (MAX, [max_pool(), max_pool_backward(share=lambda is_max: is_max)]),
    "they should add up": (MAX, [max_pool(), max_pool_backward(add=False)]),
    "count_include_pad=False": (AVG, [avg_pool(lambda values, out, x: values.shape[-1])]),
    "dividing by the whole window": (AVG, [avg_pool(lambda values, out, x: 9)]),
    "large-sum": ((*AVG, "float16"), [avg_pool(accumulator=np.float16)]),
    "E[x²] − E[x]²": (NORM, [batch_norm(one_pass)]),
    "only the running variance": (NORM, [batch_norm(lambda x: x.var(CHANNEL, ddof=1))]),
    "instance norm": (NORM, [batch_norm(lambda x: x.var((2, 3)), axes=(2, 3))]),
    "eps=0.001": (NORM, [batch_norm(eps=1e-3)]),
    "checks training": (
        NORM,
        [lambda x, w, b: x / (1 + 1e-5) ** 0.5 * w[:, None, None] + b[:, None, None]],
    ),
    "taken as constants": (NORM, [batch_norm(), batch_norm_backward(through_statistics=False)]),
    "the biased variance": (UPDATING, [batch_norm(update=running(ddof=0))]),
    "weighs the old value": (UPDATING, [batch_norm(update=running(momentum=0.9))]),
}


@pytest.mark.parametrize("explanation", FAULTS)
@pytest.mark.thorough(explanation=["padding with zeros", "the biased variance"])
def test_a_classic_fault_is_caught_and_explained(explanation):
    listing, functions = FAULTS[explanation]
    chosen = cases(*listing)
    report = check_implementation(listing[0], *functions, cases=chosen)
    assert report.verdict == "FAILED"
    assert not any("raised" in outcome.worst.problem for outcome in report.failures)
    found = [*report.hints, *(f"{o.case.kind} {o.worst.problem}" for o in report.failures)]
    assert explanation in " ".join(found)


@pytest.mark.parametrize(
    ("listing", "functions", "conventions"),
    [
        (MAX, [max_pool(), max_pool_backward()], set()),
        (MAX, [max_pool(maximum=np.fmax)], {"NaN skipped"}),
        (
            MAX,
            [max_pool(), max_pool_backward(lambda m: first(m[..., ::-1])[..., ::-1])],
            {"tied pixels"},
        ),
        (
            MAX,
            [max_pool(), max_pool_backward(lambda m: m / m.sum(-1, keepdims=True))],
            {"tied pixels"},
        ),
        (AVG, [avg_pool()], set()),
        ((*AVG, "float16"), [avg_pool()], set()),
        (UPDATING, [batch_norm(update=running()), batch_norm_backward()], set()),
    ],
)
@pytest.mark.thorough
def test_a_correct_implementation_passes(listing, functions, conventions):
    report = check_implementation(listing[0], *functions, cases=cases(*listing))
    report.assert_ok()
    assert set(report.conventions) == conventions


@pytest.mark.parametrize(("compute", "passes"), [("float16", True), ("float32", False)])
def test_a_division_in_16_bits_passes_only_if_it_is_declared(compute, passes):
    layer = refnet.AvgPool2d(3, 1)

    def backward(dy, x):
        shares = (dy / np.float16(9)).astype(np.float64)
        (dx,), _ = layer.backward(9 * shares, layer.forward(x.astype(np.float64))[1])
        return dx.astype(x.dtype)

    options, skip = {"kernel_size": 3, "stride": 1}, ["sizes", "many-rows"]
    keywords = {"backward": backward, "dtype": "float16", "compute": compute, "max_width": 8}
    report = check_implementation("avg_pool2d", layer, options=options, skip=skip, **keywords)
    assert report.ok == passes, report
