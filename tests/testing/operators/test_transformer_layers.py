"""The oracle on the rotary embedding, SwiGLU, multi-head attention and an embedding's padding."""

from functools import cache, partial

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

from refnet.testing import check_implementation, list_cases
from tests.testing.shared import check

F = np.float32
FREQUENCIES = {
    "reciprocal": lambda n: 1 / F(1e4) ** (np.arange(0, n, 2, dtype=F) / F(n)),
    "exp": lambda n: np.exp(np.arange(0, n, 2, dtype=F) * (-np.log(F(1e4)) / F(n))),
}


def rope(x, positions, frequencies=FREQUENCIES["reciprocal"], spoil=lambda angles: angles):
    """As transformers writes it, but in float32 until the result is stored."""
    angles = np.tile(F(spoil(F(positions)[..., None] * frequencies(x.shape[-1]))), 2)
    angles = angles[:, None] if positions.ndim == 2 else angles
    a, b = np.split(F(x), 2, axis=-1)
    return (F(x) * np.cos(angles) + np.concatenate([-b, a], -1) * np.sin(angles)).astype(x.dtype)


def rope_backward(dy, x, positions, **how):
    return rope(dy, -positions, **how), None


def interleaved_rope(x, positions):
    order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
    return rope(x[..., order], positions)[..., np.argsort(order)]


def is_quick(case):
    return case.kind != "sizes" and case.size < 2000


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("way", ["reciprocal", "exp"])
@pytest.mark.thorough(dtype=["float32"], way=["exp"])
def test_angles_in_float32_pass(way, dtype):
    functions = [partial(f, frequencies=FREQUENCIES[way]) for f in (rope, rope_backward)]
    check("rotary", functions, dtype, where=lambda case: case.size < 50_000).assert_ok()


def test_the_other_pairing_and_positions_for_each_sequence_pass_when_asked_for():
    small = {"skip": "sizes", "max_width": 8}
    options = {"interleaved": True}
    check_implementation("rotary", interleaved_rope, options=options, **small).assert_ok()
    check_implementation("rotary", rope, include="own-positions", **small).assert_ok()

    def first_sequences(x, positions):
        return rope(x, np.atleast_2d(positions)[0])

    report = check_implementation("rotary", first_sequences, include="own-positions", **small)
    assert "only when each sequence has positions of its own" in str(report)


def in_16_bits(n):
    return F(FREQUENCIES["reciprocal"](n).astype(bfloat16))


WRONG_ROPES = {
    "interleaved=True": interleaved_rope,
    "base=500000": partial(rope, frequencies=lambda n: F(5e5 ** -(np.arange(0, n, 2) / n))),
    "the exponent is -2i": partial(rope, frequencies=lambda n: FREQUENCIES["exp"](2 * n)[: n // 2]),
    "the sign of sin": partial(rope, spoil=np.negative),
    "start from 1": lambda x, positions: rope(x, positions + 1),
    "`positions` ignored": lambda x, positions: rope(x, np.arange(x.shape[-2])),
    "angles that are rounded to bfloat16": partial(rope, spoil=lambda a: a.astype(bfloat16)),
    "angles that are rounded to float16": partial(rope, spoil=np.float16),
    "positions that are rounded to bfloat16": lambda x, p: rope(x, p.astype(bfloat16)),
    "frequencies that are rounded to bfloat16": partial(rope, frequencies=in_16_bits),
    "only when the positions are large": lambda x, p: rope(x, p.astype(np.uint16)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("hint", WRONG_ROPES)
@pytest.mark.thorough(dtype=["bfloat16"])
def test_a_wrong_rotation_fails_and_is_named(hint, dtype):
    report = check("rotary", [WRONG_ROPES[hint]], dtype, where=is_quick)
    assert not report.ok
    assert hint in " ".join(report.hints)


def test_16_bit_angles_fail_even_with_16_bit_arithmetic_and_positions_from_0():
    cases = list_cases("rotary", "bfloat16", skip="positions", sizes={"time": 513, "features": 8})
    wrong = WRONG_ROPES["angles that are rounded to bfloat16"]
    verdicts = [
        check_implementation("rotary", forward, cases=cases[:1], compute="bfloat16").ok
        for forward in (rope, wrong)
    ]
    assert verdicts == [True, False]


def test_a_backward_pass_that_rotates_forward():
    report = check("rotary", [rope, lambda dy, x, p: (rope(dy, p), None)], where=is_quick)
    assert "rotating dy forward" in report.hints[0]


def swiglu(gate, up):
    return gate * special.expit(gate) * up


def swiglu_backward(dy, gate, up, product_rule=True):
    sigmoid = special.expit(gate)
    slope = sigmoid + product_rule * gate * sigmoid * (1 - sigmoid)
    return dy * up * slope, dy * gate * sigmoid


@pytest.mark.parametrize(
    ("functions", "hint"),
    [
        ((swiglu, swiglu_backward), None),
        ((lambda gate, up: swiglu(up, gate),), "arguments exchanged"),
        ((lambda gate, up: special.expit(gate) * up,), "the plain GLU"),
        ((lambda gate, up: gate * np.exp(gate) / (1 + np.exp(gate)) * up,), "does exp overflow"),
        ((swiglu, partial(swiglu_backward, product_rule=False)), "sigmoid'(gate) left out"),
    ],
)
def test_swiglu(functions, hint):
    report = check_implementation("swiglu", *functions, cases=small_cases("swiglu"))
    assert report.ok if hint is None else hint in report.hints[0], report


@cache
def small_cases(layer, **options):
    return list_cases(layer, options=options, max_width=8, skip=["sizes", "many-rows"])


def multihead(query, key, value, weight, bias, out_weight, out_bias, fault=None):
    heads, inputs = 4, (query, key, key if fault == "the key for the value" else value)
    parts = zip(inputs, np.split(weight, 3), np.split(bias, 3), strict=True)
    q, k, v = (x @ w.T + b for x, w, b in parts)
    if fault == "heads that take turns":
        q, k, v = (x.reshape(*x.shape[:2], -1, heads).transpose(0, 3, 1, 2) for x in (q, k, v))
    else:
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
    width = query.shape[-1] if fault == "scaled by embed_dim" else q.shape[-1]
    y = special.softmax(q @ k.mT / F(np.sqrt(width)), axis=-1) @ v
    y = y if fault == "heads not moved back" else y.swapaxes(1, 2)
    return y.reshape(query.shape) @ out_weight.T + out_bias


@pytest.mark.parametrize(
    "fault",
    [
        None,
        "the key for the value",
        "heads that take turns",
        "scaled by embed_dim",
        "heads not moved back",
    ],
)
def test_multihead_attention(fault):
    cases = small_cases("multihead_attention", num_heads=4)
    forward = partial(multihead, fault=fault)
    assert check_implementation("multihead_attention", forward, cases=cases).ok == (fault is None)


@pytest.mark.parametrize("padding_idx", [0, 20, -1])
def test_a_gradient_for_the_padding_entry(padding_idx):
    def backward(dy, indices, weight, padded):
        dweight = np.zeros_like(weight)
        np.add.at(dweight, indices, dy)
        dweight[padding_idx] *= not padded
        return None, dweight

    right, wrong = (
        check_implementation(
            "embedding",
            lambda indices, weight: weight[indices],
            partial(backward, padded=padded),
            cases=small_cases("embedding", padding_idx=padding_idx),
        )
        for padded in (True, False)
    )
    assert right.ok
    assert "that for padding_idx=None" in wrong.hints[0]
