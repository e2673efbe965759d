"""An Op's dtypes, its structured inputs, and a PyTorch module as its reference."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from benchmarks.implementations.correct import F
from refnet.testing import Op, assert_matches, check_implementation, list_cases
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.verdicts.exporting import export
from refnet.testing.verdicts.verifying import verify
from tests.helpers import f32
from tests.peers.conftest import peer

SMALL = {"max_width": 40, "skip": ["sizes", "many-rows", "gates"]}


def quantize(x):
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-4) / 448
    return np.clip(x / scale, -448, 448), scale


QUANTIZE = Op(quantize, "rows n", returns=("float8_e4m3fn", "float32"))


def quantizer(cast=lambda q: q.astype(float8_e4m3fn), store=F):
    def forward(x):
        q, scale = quantize(F(x))
        return cast(q), store(scale)

    return forward


def chopped(q):
    return (q.view(np.uint32) >> 20 << 20).view(F).astype(float8_e4m3fn)


@pytest.mark.parametrize(
    ("forward", "problem"),
    [
        (quantizer(), None),
        (quantizer(cast=chopped), "output 0["),
        (quantizer(cast=lambda q: q.astype(float8_e5m2)), "expected float8_e4m3fn"),
        (quantizer(store=lambda s: s.astype(bfloat16)), "has dtype bfloat16; expected float32"),
        (quantizer(store=lambda s: F(s.astype(bfloat16))), "output 1["),
    ],
)
def test_float8_values_with_float32_scales(forward, problem):
    report = check_implementation(QUANTIZE, forward, None, "bfloat16", **SMALL)
    assert problem in str(report.failures[0].worst) if problem else report.ok


def test_float8_by_hand():
    op = Op(lambda x: x, "n", returns=float8_e4m3fn)
    assert_matches(op, (f32([1.06, 1.07]),), np.array([1, 1.125], float8_e4m3fn))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(op, (f32([1.06, 1.07]),), np.array([1, 1], float8_e4m3fn))


def test_a_float8_result_that_is_not_stated():
    def cast(x):
        return np.clip(x, -448, 448).astype(float8_e4m3fn)

    check_implementation(Op(cast, "n"), cast, **SMALL).assert_ok()
    report = check_implementation(Op(lambda x: x, "n"), cast, **SMALL)
    assert "has dtype float8_e4m3fn; expected float32" in str(report)


@pytest.mark.parametrize(("accumulator", "verdict"), [(np.int32, "ok"), (np.int16, "FAILED")])
def test_an_int8_product_with_float32_scales(accumulator, verdict):
    def forward(a, b, scale):
        assert (a.dtype, b.dtype, scale.dtype) == (np.int8, np.uint8, F)
        return (F(a.astype(accumulator) @ b.astype(accumulator)) * scale).astype(bfloat16)

    op = Op(lambda a, b, s: a @ b * s, "m k: int8, k n: uint8, n: float32 positive")
    assert check_implementation(op, forward, None, "bfloat16", **SMALL).verdict == verdict


def test_a_gradient_has_its_inputs_dtype():
    op = Op(lambda x, w: x * w, "n, n: float32")

    def check(store):
        def backward(dy, x, w):
            return (F(dy) * w).astype(bfloat16), store(F(dy) * F(x))

        return check_implementation(op, None, backward, "bfloat16", **SMALL)

    assert (check(F).ok, check(lambda g: F(g.astype(bfloat16))).ok) == (True, False)


def test_stated_dtypes_go_through_an_export(tmp_path):
    op = Op(
        lambda x, q: quantize(x * q), "rows n, n: float8_e5m2 -2 to 2", returns=(float8_e4m3fn, F)
    )
    export(
        list_cases(op, "bfloat16", sizes={"rows": 2, "n": 33}, skip=["strided", "second-call"]),
        stated_precision("bfloat16"),
        tmp_path,
    )
    for cast, ok in ((lambda q: q.astype(float8_e4m3fn), True), (chopped, False)):
        for case in json.loads((tmp_path / "manifest.json").read_text())["cases"]:
            folder = tmp_path / case["name"]
            x, q = np.load(folder / "input_0.npy"), np.load(folder / "input_1.npy")
            values, scale = quantizer(cast)(F(x.view(bfloat16)) * F(q.view(float8_e5m2)))
            values.tofile(folder / "output_0.bin")
            np.save(folder / "output_1.npy", scale)
        assert verify(tmp_path, forward_only=True).ok == ok


def test_structured_inputs():
    shapes = "tokens, batch+1: int32 offsets to tokens, 2 tokens: permutation, tokens: sorted, "
    op = Op(lambda x, *others: x, shapes + "tokens: uint8 sorted index below experts")
    cases = list_cases(op, max_width=300, sizes={"batch": range(1, 40)})
    for case in cases:
        (_, offsets, order, rising, experts), sizes = case.inputs, case.sizes
        assert (offsets.dtype, len(offsets)) == (np.int32, sizes["batch"] + 1)
        assert (offsets[0], offsets[-1]) == (0, sizes["tokens"])
        assert all(np.array_equal(x, np.sort(x)) for x in (offsets, rising, experts))
        assert (np.sort(order) == np.arange(sizes["tokens"])).all()
        assert int(experts.max()) == sizes["experts"] - 1 <= 255
    assert any((np.diff(case.inputs[1]) == 0).any() for case in cases)


def test_a_users_generator_makes_its_inputs_in_every_case():
    op = Op(np.multiply, "rows n, n", generate=lambda rng, n: (None, rng.dirichlet(np.ones(n))))
    cases = list_cases(op, **SMALL)
    assert all(abs(case.inputs[1].sum() - 1) < 1e-5 for case in cases)
    assert max(case.inputs[0].max() for case in cases) > 1000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shapes": "n: float32 index below 4"}, "follows a colon"),
        ({"shapes": "n: int8 float32"}, "follows a colon"),
        ({"shapes": "(): sorted"}, "follows a colon"),
        ({"returns": "fp8"}, "returns has 'fp8'; expected None or one of"),
        ({"returns": ("float32", "float32")}, "returns 1 array"),
        ({"shapes": "n: uint8 0 to 300"}, "follows a colon"),
        ({"shapes": "n: int32 0.2 to 0.8"}, "follows a colon"),
        ({"generate": lambda rng, n: np.ones(n + 1)}, r"shapes \[\(6,\)\]; expected \[\(5,\)\]"),
        ({"generate": lambda rng, m: np.ones(m)}, "generate takes 'm'; expected rng, and any of n"),
        ({"framework": "jax"}, "framework is 'jax'"),
    ],
)
def test_a_user_error_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list_cases(Op(**{"reference": np.sin, "shapes": "n"} | keywords), **SMALL)


def test_a_module_with_its_parameters_passed_or_held():
    torch = peer("torch")
    module = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    op, functional = Op(module, "... 8", framework="torch"), torch.nn.functional
    cases = [case for case in list_cases(op, **SMALL) if case.kind in ("random", "second-call")]

    def check(forward):
        return check_implementation(op, forward, framework="torch", cases=cases)

    def passed(x, gain, shift, weight, bias):
        return functional.linear(functional.layer_norm(x, (8,), gain, shift), weight, bias)

    report = check(passed)
    assert report.ok
    assert "d 0.bias" in {c.name for c in report.outcomes[0].comparisons}
    assert not check(lambda x, gain, shift, *rest: passed(x, 1 + 0 * gain, shift, *rest)).ok
    check(module).assert_ok()
    assert not check(lambda x: module(x) * 1.001).ok
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_pytorch_reference_needs_its_framework_and_known_operators():
    torch = peer("torch")
    with pytest.raises(TypeError, match='framework="torch"'):
        list_cases(Op(lambda x: torch.softmax(x, -1), "n"), **SMALL)
    with pytest.raises(TypeError, match=r"aten.*fft"):
        check_implementation(
            Op(lambda x: torch.fft.fft(x).real, "n", framework="torch"), np.sin, **SMALL
        )


@pytest.mark.parametrize("name", ["logsumexp", "grid_sample"])
def test_pytorchs_own_rounding_is_no_fault(name):
    """One takes its gradient from its rounded result, and the other adds 1 before it scales."""
    torch = peer("torch")
    function, shapes, sizes = {
        "logsumexp": (lambda x: x.logsumexp(-1), "rows n", {"rows": 2, "n": 3}),
        "grid_sample": (
            lambda x, grid: torch.nn.functional.grid_sample(x, grid, align_corners=False),
            "2 13 2 1, 2 13 5 2: -1.1 to 1.1",
            {},
        ),
    }[name]
    op = Op(function, shapes, framework="torch", sizes=sizes)
    cases = [case for case in list_cases(op) if case.kind in ("random", "large-mean")]
    check_implementation(op, function, framework="torch", cases=cases).assert_ok()


def test_fixed_shapes_get_the_hard_values_too():
    op = Op(lambda x: np.exp(x - x.max()), "4 16")
    assert [case.kind for case in list_cases(op)].count("random") == 1
    report = check_implementation(op, lambda x: np.exp(x) / np.exp(x.max()))
    assert "overflow" in {outcome.case.kind for outcome in report.failures}


def test_a_tie_between_values_with_no_gradient_is_no_kink():
    op = Op(lambda x, mask: np.where(np.floor(mask) >= 0, x, 0), "n, n: 0 to 0.9")
    report = check_implementation(op, lambda x, _: x, lambda dy, x, m: (dy / 2, 0 * m), **SMALL)
    assert "random" in {outcome.case.kind for outcome in report.failures}


def test_a_trial_run_does_not_let_pytorch_allocate_too_much():
    torch = peer("torch")
    op = Op(lambda w, i: w[i] + torch.ones(len(i), 1), "v d, n: index below v", framework="torch")
    table, indices = np.ones((2, 2**20)), np.zeros(2**20, int)  # The result would take 8 TB.
    assert op.cost([table, indices], 1e7).work == np.inf
    identity = Op(lambda x: torch.eye(len(x)) @ x, "n", framework="torch")
    assert identity.cost([np.ones(2**20)], 1e7).work == np.inf
