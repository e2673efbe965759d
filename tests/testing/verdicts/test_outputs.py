"""Statistics beside the output, losses for each token, and results in a wider type."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import refnet
from benchmarks.implementations import correct
from benchmarks.implementations.correct import F
from refnet.testing import assert_matches, check_implementation
from tests.helpers import f32
from tests.testing.attention import flash

CE = "softmax_cross_entropy"


def check(layer, *functions, skip=(), **keywords):
    skip = ["many-rows", "sizes", *skip]
    return check_implementation(layer, *functions, max_width=130, skip=skip, **keywords)


def layer_norm(spoil=lambda mean, rstd: (mean, rstd)):
    def forward(x, weight, bias):
        mean, variance = correct.two_pass(correct.pairwise)(F(x))
        rstd = 1 / np.sqrt(variance + F(1e-5))
        return (((F(x) - mean) * rstd * F(weight) + F(bias)).astype(x.dtype), *spoil(mean, rstd))

    return forward


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [np.asarray, np.ravel, lambda x: x[..., 0]])
def test_layer_norms_statistics_in_any_usual_shape(dtype, shape):
    forward = layer_norm(lambda *statistics: map(shape, statistics))
    check("layer_norm", forward, dtype=dtype, outputs=("output", "mean", "rstd")).assert_ok()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda mean, rstd: (mean, rstd * F(1.0005)), "rstd["),  # far less than bfloat16 rounds
        (lambda mean, rstd: (rstd, mean), "mean["),
        (lambda mean, rstd: (mean,), "rstd is missing"),
        (lambda mean, rstd: (mean.repeat(2, -1), rstd), "mean has shape"),
    ],
)
def test_a_wrong_statistic(spoil, problem):
    outputs = ("output", "mean", "rstd")
    report = check("layer_norm", layer_norm(spoil), dtype="bfloat16", outputs=outputs)
    assert problem in str(report.failures[0].worst)


def test_statistics_by_hand():
    x, y = f32([[1, 7]]), f32([[0.2, 1.4]])
    assert_matches(refnet.RMSNorm(2, eps=0), (x,), (f32([0.2]), y), outputs=("rstd", "output"))
    lse, loss = f32([7 + np.log1p(np.exp(-6))]), f32([6 + np.log1p(np.exp(-6))])
    layer, outputs = refnet.SoftmaxCrossEntropy(), ("losses", "lse")
    assert_matches(layer, (x, np.array([0])), (loss, lse), outputs=outputs)
    with pytest.raises(AssertionError, match=r"lse +FAILED"):
        assert_matches(layer, (x, np.array([0])), (loss, loss), outputs=outputs)


@pytest.mark.parametrize("to_the_end", [False, True])
@pytest.mark.thorough
def test_attentions_log_sum_exp(to_the_end):
    forward, backward = flash(causal=True, to_the_end=to_the_end)
    options = {"causal": True, "query_offset": "end" if to_the_end else 0}
    keywords = {"dtype": "bfloat16", "options": options, "outputs": ("output", "lse")}
    check("attention", lambda *x: forward(*x, with_lse=True), backward, **keywords).assert_ok()

    def in_base_2(*x):
        y, lse = forward(*x, with_lse=True)
        return y, lse * F(np.log2(np.e))

    assert "1.4427 times" in check("attention", in_base_2, **keywords).hints[0]


def token_losses(logits, labels):
    picked = np.take_along_axis(special.log_softmax(F(logits), -1), labels[..., None], -1)
    return np.where(labels == -1, F(0), -picked[..., 0])


def token_gradients(dy, logits, labels):
    one_hot = np.arange(logits.shape[-1]) == labels[..., None]
    dlogits = (special.softmax(F(logits), -1) - one_hot) * (F(dy) * (labels != -1))[..., None]
    return dlogits.astype(logits.dtype), None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.thorough
def test_a_float32_loss_for_each_token(dtype):
    keywords = {"dtype": dtype, "options": {"ignore_label": -1}, "outputs": "losses"}
    check(CE, token_losses, token_gradients, **keywords).assert_ok()
    assert not check(CE, lambda *x: token_losses(*x) * F(1.0005), **keywords).ok

    def with_the_first_dy(dy, *x):
        return token_gradients(np.full_like(dy, dy.flat[0]), *x)

    assert not check(CE, token_losses, with_the_first_dy, **keywords).ok


def test_a_wider_result_may_have_been_rounded_on_the_way():
    def loss(logits, labels):
        return F(token_losses(logits, labels).mean().astype(bfloat16))

    check(CE, loss, dtype="bfloat16", skip=["dense"]).assert_ok()


@pytest.mark.parametrize("outputs", [("mean",), ("output", "output"), ("output", "lse")])
def test_outputs_that_the_layer_lacks(outputs):
    with pytest.raises(ValueError, match="layer_norm has output, and any of mean, rstd"):
        check("layer_norm", layer_norm(), outputs=outputs)
