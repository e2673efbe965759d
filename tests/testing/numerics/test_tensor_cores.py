"""The tolerances and the test for bias, held against the emulator's model of tensor cores."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import refnet
from refnet.cuda.runtime.choice import current_executor
from refnet.emulator.codegen.dot_products import rule_for
from refnet.testing import Op, assert_matches
from tests.testing.attention import truncated

F = np.float32
TYPES = {"f16": np.float16, "bf16": bfloat16, "tf32": F}
AMPERE, HOPPER = (8, 0), (9, 0)  # Every other card has the rule of one of these.
MATMUL = Op(np.matmul, "m k, k n")


def outlier(rng, shape):
    x = rng.uniform(0, 1, shape)
    x[:, 0] = np.sqrt(shape[1]) * rng.uniform(2, 2.1, shape[0])
    return x / 4


VALUES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.uniform(0, 1, shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.25, 0.5)),
    "integers": lambda rng, shape: rng.integers(-1, 3, shape),
    "outlier": outlier,
}


def chopped(x):
    return (F(x).view(np.uint32) >> 13 << 13).view(F)


def tensor_core(x, weight, factors="f16", cc=AMPERE, start=0.0):
    """start + x @ weight.T by the emulator's rule, in NumPy, which needs no compiling."""
    block, bits, _ = rule_for(factors, cc)

    def exponent(x, least):
        return np.where(x == 0, -500, np.maximum(np.frexp(x)[1] - 1, least))

    x, weight = (np.float64(chopped(a) if factors == "tf32" else a).T.copy() for a in (x, weight))
    a, b = x[:, :, None], weight[:, None, :]
    of_a, of_b = (exponent(factor, -14 if factors == "f16" else -126) for factor in (a, b))
    total = np.zeros((a.shape[1], b.shape[2])) + np.float64(start)
    for first in range(0, len(a), block):
        k = slice(first, first + block)
        top = np.maximum(exponent(total, -126), (of_a[k] + of_b[k]).max(axis=0))
        scale = np.ldexp(1.0, bits - np.maximum(top, -132))
        total = (np.trunc(total * scale) + np.trunc(a[k] * b[k] * scale).sum(axis=0)) / scale
        total = (total.view(np.int64) >> 29 << 29).view(np.float64)
    return F(total)


def operands(rng, values, k, factors="f16"):
    return (VALUES[values](rng, (rows, k)).astype(TYPES[factors]) for rows in (48, 8))


def linear(weight, bias=None):
    layer = refnet.Linear(*weight.shape[::-1], bias=bias is not None).astype(weight.dtype)
    layer.params["weight"][...] = weight
    if bias is not None:
        layer.params["bias"][...] = bias
    return layer


def compute_of(factors):
    return "tf32" if factors == "tf32" else None


def assert_product_passes(rng, values, k, factors, cc):
    x, weight = operands(rng, values, k, factors)
    y = tensor_core(x, weight, factors, cc)
    for got in (y, y.astype(x.dtype)):
        assert_matches(linear(weight), (x,), got, compute=compute_of(factors))
        assert_matches(MATMUL, (x, weight.T), got, compute=compute_of(factors))


@pytest.mark.parametrize("cc", [AMPERE, HOPPER])
@pytest.mark.parametrize("factors", TYPES)
@pytest.mark.parametrize("values", VALUES)
def test_products_pass(rng, values, factors, cc):
    for k in (16, 128, 1024):
        assert_product_passes(rng, values, k, factors, cc)


@pytest.mark.parametrize("k", [18_432, 28_672])
def test_a_long_product_of_positive_values_is_neither_biased_nor_truncated(rng, k):
    assert_product_passes(rng, "positive", k, "f16", AMPERE)


@pytest.mark.parametrize("factors", TYPES)
def test_a_sum_may_rise_and_fall_again(rng, factors):
    x, weight = operands(rng, "positive", 32_768, factors)
    weight[:, 16_384:] *= -1
    y = tensor_core(x, weight, factors)
    assert_matches(linear(weight), (x,), y, compute=compute_of(factors))


def test_a_sum_may_be_taken_from_its_end(rng):
    x, weight = operands(rng, "outlier", 4096)
    assert_matches(linear(weight[:, ::-1]), (x[:, ::-1],), tensor_core(x, weight))


@pytest.mark.parametrize("factors", TYPES)
@pytest.mark.parametrize("gain", [-1, 30])
def test_a_bias_may_cancel_the_sum_or_start_it(rng, factors, gain):
    x, weight = operands(rng, "positive", 2048, factors)
    bias = np.full(8, gain * 550, x.dtype)
    for y in (tensor_core(x, weight, factors, start=bias), tensor_core(x, weight, factors) + bias):
        assert_matches(linear(weight, bias), (x,), y.astype(x.dtype), compute=compute_of(factors))


def attention_on_tensor_cores(rng, keys, factors, cc):
    """Values that share a sign, so that nothing cancels in the long product."""
    dtype = TYPES[factors]
    q, k = (rng.normal(size=(rows, 16)).astype(dtype) for rows in (40, keys))
    v = rng.uniform(0, 1, (keys, 8)).astype(dtype)
    scores = tensor_core(q, k, factors, cc) / 4
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    y = tensor_core(weights.astype(dtype), v.T, factors, cc) / weights.sum(axis=1, keepdims=True)
    return (q, k, v), y.astype(dtype)


@pytest.mark.parametrize("factors", ["f16", pytest.param("tf32", marks=pytest.mark.thorough)])
def test_attention_with_many_keys_passes(rng, factors):
    inputs, y = attention_on_tensor_cores(rng, 32_768, factors, AMPERE)
    assert_matches(refnet.Attention(), inputs, y, compute=compute_of(factors))


@pytest.mark.thorough
def test_the_tuned_kernel_passes_and_follows_the_rule_above(rng):
    cc = current_executor().compute_capability()
    if cc < AMPERE:
        pytest.skip("The tuned kernels use tensor cores from sm_80 on.")
    x, weight = operands(rng, "positive", 28_672)
    y = np.asarray(linear(weight).on("cuda", kernels="tuned")(x))
    np.testing.assert_array_equal(y, tensor_core(x, weight, "f16", cc).astype(np.float16))
    assert_matches(linear(weight), (x,), y)


@pytest.mark.parametrize(
    ("values", "k", "factors"),
    [("normal", 16_384, "f16"), ("positive", 8192, "f16"), ("positive", 16_384, "bf16")],
)
def test_a_result_that_is_truncated_when_it_is_stored_fails(rng, values, k, factors):
    x, weight = operands(rng, values, k, factors)
    with pytest.raises(AssertionError, match=r"is truncated|is biased"):
        assert_matches(linear(weight), (x,), truncated(tensor_core(x, weight, factors), x.dtype))


@pytest.mark.parametrize("factors", ["f16", "bf16"])
@pytest.mark.parametrize("values", ["normal", "positive"])
def test_a_sum_in_16_bits_fails(rng, values, factors):
    x, weight = operands(rng, values, 4096, factors)
    y = np.zeros((48, 8), x.dtype)
    for k in range(0, 4096, 16):
        y = (y + F(x[:, k : k + 16]) @ F(weight[:, k : k + 16]).T).astype(x.dtype)
    with pytest.raises(AssertionError, match="expected"):
        assert_matches(linear(weight), (x,), y)


@pytest.mark.parametrize(("values", "k"), [("normal", 16_384), ("positive", 4096)])
def test_a_sum_without_its_last_term_fails(rng, values, k):
    x, weight = operands(rng, values, k)
    with pytest.raises(AssertionError, match="expected"):
        assert_matches(linear(weight), (x,), tensor_core(x[:, :-1], weight[:, :-1]))


def test_float32_is_allowed_no_drift(rng):
    x, weight = operands(rng, "outlier", 4096)
    with pytest.raises(AssertionError):
        assert_matches(linear(F(weight)), (F(x),), tensor_core(x, weight))


def test_tf32_is_tested_for_bias(rng):
    x, weight = (F(rng.normal(size=(64, 256))) for _ in range(2))
    with pytest.raises(AssertionError, match="is biased: its errors lean away from 0"):
        assert_matches(linear(weight), (x,), x @ weight.T * F(1.0025), compute="tf32")


def test_tf32_may_chop_a_constant_operand_by_all_that_it_can(rng):
    x, weight = F(rng.uniform(1, 1.2, (64, 256))), np.full((8, 256), 1 + 0.99 * 2.0**-10, F)
    assert_matches(linear(weight), (x,), tensor_core(x, weight, "tf32"), compute="tf32")
