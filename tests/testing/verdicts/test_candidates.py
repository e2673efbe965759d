"""What `check_implementation` makes of candidates that misbehave, or follow other conventions."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import refnet
from benchmarks.implementations import correct
from benchmarks.implementations.correct import ROWS, F
from refnet.testing import check_implementation, list_cases
from tests.testing.faults import FAULTS

softmax, softmax_backward = correct.softmax()
CE = "softmax_cross_entropy"


def check(layer, forward, backward=None, skip=(), **options):
    return check_implementation(
        layer, forward, backward, max_width=33, skip=["many-rows", *skip], **options
    )


def in_place(x):
    x[...] = softmax(x)
    return x


def doubling_dy(dy, x):
    dx = softmax_backward(dy, x)
    dy *= 2
    return dx


@pytest.mark.parametrize(
    ("forward", "backward", "problem"),
    [
        (lambda x: 1 / 0, None, r"raised ZeroDivisionError: .* \(test_candidates.py:\d+\)"),
        (lambda x: exit(0), None, "forward raised SystemExit"),
        (lambda x: None, None, "output is a NoneType"),
        (lambda x: (softmax(x), "cache"), None, "output is missing|output 1 is a str"),
        (in_place, None, "forward changed its argument input 0"),
        (lambda x: softmax(x)[None], None, r"output has shape \(1, 1, 2\); expected \(1, 2\)"),
        (lambda x: np.float64(softmax(x)), None, "output has dtype float64; expected float32"),
        (softmax, lambda dy, x: [][0], "backward raised IndexError"),
        (softmax, lambda dy, x: (None,), "d input 0 is missing"),
        (softmax, lambda dy, x: (dy, dy), "backward gave 2; expected a tuple of 1"),
        (softmax, doubling_dy, "backward changed dy"),
    ],
)
def test_misbehaviour_fails_and_is_named(forward, backward, problem):
    cases = [case for case in list_cases("softmax", max_width=2) if case.width == 2]
    report = check_implementation("softmax", forward, backward, cases=cases)
    assert len(report.failures) == len(cases)
    assert re.search(problem, str(report))
    json.dumps(report.as_dict(), allow_nan=False)


def test_the_run_goes_on_after_a_case_raises():
    def contiguous_only(x):
        assert x.flags.c_contiguous, "<b>\x1b[2J"
        return softmax(x)

    report = check("softmax", contiguous_only)
    assert {outcome.case.kind for outcome in report.failures} == {"strided"}
    assert 'skip "strided"' in report.hints[0]
    assert "\x1b" not in str(report)
    assert "<b>" not in report._repr_html_()
    check("softmax", contiguous_only, skip=["strided"]).assert_ok()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "layer norm with a one-pass variance",
        "cross-entropy backward as p - t",
        "online softmax that starts at -inf",
        "softmax that ignores strides",
    ],
)
def test_the_code_to_paste_gives_the_smallest_failing_case(name):
    layer, functions, _, options = FAULTS[name]
    report = check(layer, *functions, options=options)
    case, worst = report.failures[0].case, report.failures[0].worst
    assert case.size == min(outcome.case.size for outcome in report.failures)
    assert f"{case.name}, where {worst.name}{list(worst.index)} is {worst.got:.9g}" in str(report)

    code, names = str(report).split("\n\n", 1)[1], {}
    exec(code, names)
    call = code.splitlines()[-1].removeprefix("# ").partition(":")[0]
    with np.errstate(all="ignore"):
        got = eval(call, names | dict(zip(("forward", "backward"), functions, strict=True)))
    np.testing.assert_equal((got[0] if isinstance(got, tuple) else got)[worst.index], worst.got)


def zeros_if_masked(filler):
    return lambda x: np.where(np.isinf(x).all(-1, keepdims=True), F(filler), softmax(x))


def first_tie(sign):
    def backward(dy, x):
        return (sign * dy[..., None] * (np.arange(x.shape[-1]) == x.argmax(-1)[..., None]),)

    return lambda x: x.max(-1), backward


def relu_with_slope(at_zero):
    return lambda x: np.maximum(x, 0), lambda dy, x: (dy * np.heaviside(x, F(at_zero)),)


def mean_over_valid(x, labels):
    loss = correct.cross_entropy(ignored=-1)[0](x, labels)
    return F(np.nan) if (labels == -1).all() else loss


def plain_dense(x, target):
    if target.dtype != F:
        return correct.cross_entropy()[0](x, target)
    return -(target * special.log_softmax(x, -1)).sum(-1).mean()


@pytest.mark.parametrize(
    ("name", "layer", "options", "functions"),
    [
        ("masked row", "softmax", {}, [zeros_if_masked(0)]),
        ("ties", "reduction", ROWS | {"op": "max"}, first_tie(1)),
        ("kink", "relu", {}, relu_with_slope(0.5)),
        ("NaN skipped", "relu", {}, [lambda x: np.fmax(x, 0)]),
        ("NaN skipped", "reduction", {"op": "max"}, [np.nanmax]),
        ("tails", "sigmoid", {}, [lambda x: (1 + np.tanh(x / 2)) / 2]),
        ("mean of nothing", CE, {"ignore_label": -1}, [mean_over_valid]),
        ("zero target", CE, {}, [plain_dense]),
    ],
)
@pytest.mark.exhaustive
def test_a_convention_is_named_and_fails_only_when_strict(name, layer, options, functions):
    report = check(layer, *functions, options=options)
    assert (report.ok, report.conventions) == (True, [name])
    assert f'The convention "{name}" is no fault' in str(report)
    assert not check(layer, *functions, options=options, strict=True).ok


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layer", "options", "functions"),
    [
        ("softmax", {}, [zeros_if_masked(7)]),
        ("reduction", ROWS | {"op": "max"}, first_tie(-1)),
        ("reduction", {"op": "max"}, [lambda x: max(x.flat)]),  # keeps NaN only if it is first
        ("relu", {}, relu_with_slope(2)),
        ("sigmoid", {}, [lambda x: special.expit(np.clip(x, -10, 10))]),
    ],
)
def test_a_convention_excuses_nothing_else(layer, options, functions):
    assert not check(layer, *functions, options=options).ok


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bits_of_storage(dtype):
    def widened(x):
        assert x.dtype == dtype
        return softmax(x.astype(F)).astype(dtype)

    def throughout(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.astype(F).sum(-1, keepdims=True).astype(dtype)

    check("softmax", widened, dtype=dtype).assert_ok()
    assert not check("softmax", lambda x: widened(x) * dtype(1.03), dtype=dtype).ok
    assert not check("softmax", throughout, dtype=dtype).ok
    check("softmax", throughout, dtype=dtype, compute=dtype).assert_ok()


@pytest.mark.exhaustive
def test_tf32_passes_once_it_is_stated_and_coarser_arithmetic_does_not():
    functions = correct.linear(operand=correct.tf32)
    check_implementation("linear", *functions, compute="tf32", skip="sizes").assert_ok()
    coarser = correct.linear(operand=lambda x: x.astype(ml_dtypes.bfloat16).astype(F))
    assert not check("linear", *coarser, compute="tf32").ok


def test_in_sixteen_bits_the_tails_excuse_no_wrong_activation():
    def in_bfloat16(layer, function):
        return check(layer, lambda x: function(F(x)).astype(x.dtype), dtype="bfloat16")

    assert not in_bfloat16("tanh", lambda x: np.where(abs(x) < 0.007, -x, np.tanh(x))).ok
    assert not in_bfloat16("silu", lambda x: x * special.expit(np.maximum(x, -5))).ok
    assert in_bfloat16("tanh", lambda x: 2 * special.expit(2 * x) - 1).ok


def test_a_check_in_which_zeros_would_pass_is_inconclusive():
    cases = list_cases("layer_norm", "bfloat16", max_width=128)
    cases = [case for case in cases if case.kind == "large-mean"]
    report = check_implementation(
        "layer_norm", lambda x, *_: 0 * x, compute="bfloat16", cases=cases
    )
    assert report.verdict == "inconclusive"
    assert "zeros would pass, so this proves little" in str(report)


def test_one_kind_of_case_is_not_blamed_for_being_the_only_one():
    cases = [case for case in list_cases("softmax", max_width=8) if case.kind == "masked"]
    (hint,) = check_implementation("softmax", lambda x: 2 * softmax(x), cases=cases).hints
    assert hint.startswith("The result is 2 times the right one")


def test_float64_is_held_to_float64():
    def narrowing(x):
        return np.float64(special.log_softmax(F(x), -1))

    check("log_softmax", lambda x: special.log_softmax(x, -1), dtype="float64").assert_ok()
    assert not check("log_softmax", narrowing, dtype="float64").ok
    check("log_softmax", narrowing, dtype="float64", compute="float32").assert_ok()


def test_a_users_own_layer(monkeypatch):
    monkeypatch.setitem(refnet.LAYERS, "median", Median)

    def forward(x):
        return np.sort(x)[..., x.shape[-1] // 2]

    with pytest.raises(TypeError, match=r"through np\.percentile\..* rtol= and atol="):
        check("median", forward)
    check("median", forward, rtol=1e-5, atol=1e-4).assert_ok()
    assert not check("median", lambda x: x.max(-1), rtol=1e-5, atol=1e-4).ok


class Median(refnet.Layer):
    def forward(self, x, *, train=False, seed=None):
        return np.percentile(x, 50, axis=-1, method="higher"), None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"forward": None}, "forward is None; expected a function"),
        ({"backward": "float16"}, "backward is 'float16'; expected a function"),
        ({"framework": "jax"}, "framework is 'jax'"),
        ({"device": "cuda"}, "expected None, or framework='torch'"),
        ({"compute": "fp8"}, "compute is 'fp8'; expected one of .*tf32"),
        ({"dtype": "float16", "cases": list_cases("softmax", max_width=1)}, "cases are float32"),
        ({"cases": []}, "cases is empty"),
        ({"cases": ["random"]}, r"expected those of list_cases\('softmax'\)"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_implementation(**{"layer": "softmax", "forward": softmax} | arguments)
