"""Wrong code that looks right on small, ordinary input, and right code that is easy to fail."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

import refnet
from benchmarks.implementations import correct
from benchmarks.implementations.correct import F
from refnet.testing import Op, assert_matches, check_implementation, list_cases
from refnet.testing.numerics.precision import rounded, stated_precision
from refnet.testing.operators import all_specs
from refnet.testing.verdicts.comparison import TOO_WIDE
from refnet.testing.verdicts.expected import expected_of_case
from refnet.testing.verdicts.outcomes import judge_case, with_useless_tolerances
from tests.helpers import f32
from tests.testing.attention import flash, truncated
from tests.testing.shared import check, fast_dense

CAUSAL = (("causal", True),)
attend, norm = flash()[0], correct.layer_norm()[0]


def is_hard(case):
    return case.kind not in ("sizes", "many-rows")


def in_float32(function, store=lambda y, dtype: y.astype(dtype)):
    return lambda *x: store(function(*map(F, x)), x[0].dtype)


# Attention's values


@pytest.mark.parametrize(
    ("dtype", "options"),
    [  # CI runs each dtype and each set of options once.
        pytest.param(dtype, options, marks=[pytest.mark.exhaustive] * (i != j))
        for i, dtype in enumerate(["float32", "float16", "bfloat16"])
        for j, options in enumerate([(), CAUSAL, (*CAUSAL, ("query_offset", "end"))])
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_flash_attentions_arithmetic_is_no_fault(dtype, options):
    report = check("attention", flash(bool(options), len(options) > 1), dtype, options)
    report.assert_ok()
    assert "scaled queries" not in report.conventions


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "hint"),
    [
        ({"new_max": lambda old, new: old}, "rising"),
        ({"start": -1e3}, "negative"),
        ({"start": -5e4}, "all of a row is huge"),
        ({"fill": -30}, "mask filled with -30"),
        ({"fill": -1e5}, "mask filled with -100000"),
        ({"scores": lambda q, k, scale, _: F(np.float16(q @ k.mT)) * scale}, "offset"),
    ],
    ids=["maximum never moves", "-1e3", "-5e4", "fill -30", "fill -1e5", "scores in float16"],
)
def test_a_fault_that_needs_extreme_scores(fault, hint):
    report = check("attention", flash(True, **fault)[:1], "bfloat16", CAUSAL, is_hard)
    assert report.verdict == "FAILED"
    assert hint in str(report)


def test_the_example_of_extreme_scores_by_hand():
    inputs = f32([[300], [300]]), f32([[-400], [-400]]), f32([[2], [4]])
    assert_matches(refnet.Attention(), inputs, f32([[3], [3]]))
    assert_matches(refnet.Attention(causal=True), inputs, f32([[2], [3]]))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(refnet.Attention(causal=True), inputs, f32([[4], [3]]))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_attention_that_is_wrong_by_a_tenth_fails_in_sixteen_bits(dtype, rng):
    q, k, v = (rng.normal(0, sigma, (1, 2, 512, 128)).astype(dtype) for sigma in (3, 3, 1))
    y = flash()[0](q, k, v)
    assert_matches(refnet.Attention(), (q, k, v), y)
    y[0, 1, 7] = F(y[0, 1, 7]) * 1.1
    with pytest.raises(AssertionError, match=r"FAILED .*\[0, 1, 7, "):
        assert_matches(refnet.Attention(), (q, k, v), y)


@pytest.mark.exhaustive
@pytest.mark.parametrize("base", [1, np.log2(np.e)])
def test_rounding_the_scaled_queries_is_a_convention(base):
    def scores(q, k, scale, stored):
        return stored(q * F(scale * base)) @ k.mT / F(base)

    report = check("attention", flash(scores=scores)[:1], "bfloat16", where=is_hard)
    assert (report.ok, report.conventions) == (True, ["scaled queries"])


def test_a_masked_value_may_go_unread():
    layer, zeros = refnet.Attention(causal=True), np.zeros((3, 1), F)
    inputs = zeros, zeros, f32([[2], [4], [np.nan]])
    assert_matches(layer, inputs, np.full((3, 1), np.nan, F))
    with pytest.warns(UserWarning, match="unread values"):
        assert_matches(layer, inputs, f32([[2], [3], [np.nan]]))
    for wrong in ([2, 5, np.nan], [2, 3, 2]):
        with pytest.raises(AssertionError):
            assert_matches(layer, inputs, f32(wrong)[:, None])


# Products, recurrences and dropout


@pytest.mark.parametrize(
    ("kind", "product"),
    [
        ("large-sum", lambda x, w: F(x[..., None, :] * w).sum(-1)),
        ("tiny", lambda x, w: F(x[..., None, :] * w).sum(-1)),
        ("long-sum", lambda x, w: F((x[..., None, :] * w).cumsum(-1)[..., -1])),
        ("nan", lambda x, w: F(x) @ F(w).T + 0 * F(x).sum()),
    ],
)
def test_hard_values_for_a_product(kind, product):
    def verdict(function):
        forward = [lambda x, weight, bias: np.float16(function(x, weight) + bias)]
        return check("linear", forward, "float16", where=lambda case: case.kind == kind).verdict

    assert (verdict(lambda x, w: F(x) @ F(w).T), verdict(product)) == ("ok", "FAILED")


@pytest.mark.parametrize("layer", [refnet.Linear(36, 8), refnet.Conv2d(4, 8, 3)])
@pytest.mark.parametrize("equal_terms", [False, True])
def test_an_accumulator_may_start_at_the_bias(layer, equal_terms, rng):
    shape = layer.params["weight"].shape
    x, weight = rng.normal(size=(50, *shape[1:])) * 2.0**-10, rng.normal(size=shape) / 6
    if equal_terms:  # Each is under half of the bias's last place, so all 36 are lost.
        x, weight = np.full(x.shape, 5e-8), np.ones(shape)
    x, weight, bias = F(x), F(weight), F(rng.uniform(1, 2, 8))
    layer.load_params({"weight": weight, "bias": bias})

    y = np.tile(bias, (50, 1))
    for column, taps in zip(x.reshape(50, 36).T, weight.reshape(8, 36).T, strict=True):
        y += np.outer(column, taps)
    y = y.reshape(layer(x).shape)
    assert_matches(layer, (x,), y)
    with pytest.raises(AssertionError):
        assert_matches(layer, (x,), y + F(1e-5))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("limit", "verdict"), [(np.inf, "ok"), (5, "FAILED"), (100, "FAILED")])
def test_an_lstm_whose_cell_is_clipped(limit, verdict):
    def lstm(x, h, c, weight_ih, weight_hh, bias_ih, bias_hh):
        y = []
        for step in np.moveaxis(x, 1, 0):
            i, f, g, o = np.split(step @ weight_ih.T + h @ weight_hh.T + bias_ih + bias_hh, 4, 1)
            c = np.clip(special.expit(f) * c + special.expit(i) * np.tanh(g), -limit, limit)
            y.append(h := special.expit(o) * np.tanh(c))
        return np.stack(y, 1), h, c

    assert check("lstm", [lstm], where=lambda case: case.kind == "growing").verdict == verdict


@pytest.mark.parametrize("step", [1, 1000])
def test_dropout_whose_seed_only_shifts_one_mask(step):
    stream = np.random.default_rng(0).random(2**20)

    def draw(seed, shape):
        return np.resize(np.roll(stream, -(seed * step % 2**20)), shape)

    report = check("dropout", correct.dropout(draw=draw), where=lambda case: case.kind == "seed")
    assert f"the same for another seed, but for a shift of {step:,}" in str(report)


@pytest.mark.parametrize(
    ("spared", "place"),
    [
        (lambda draws: draws[-1], "row 256"),
        (lambda draws: draws[:, -1], "column 512"),
        (lambda draws: draws.reshape(-1)[127::128], "the elements at 127 modulo 256"),
    ],
)
def test_dropout_that_spares_a_few_places(spared, place):
    def forward(x, seed):
        draws = np.random.default_rng(seed).random(x.shape)
        spared(draws)[:] = 1
        return np.where(draws < 0.5, F(0), 2 * x)

    cases = list_cases("dropout", options={"p": 0.5}, sizes={"rows": 257, "width": 513})
    report = check_implementation("dropout", forward, cases=cases[:1])
    assert f"drops 0.0% of {place}" in str(report)


def test_attention_whose_scores_saturate():
    def clamped(limit):
        return flash(scores=lambda q, k, scale, _: np.clip(q @ k.mT * scale, -limit, limit))[:1]

    offset = {"where": lambda case: case.kind == "offset"}
    check("attention", clamped(np.inf), **offset).assert_ok()
    assert not check("attention", clamped(65_504), **offset).ok


# Bias


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("layer", "function"),
    [
        ("rms_norm", correct.rms_norm()[0]),
        ("softmax", correct.softmax()[0]),
        ("linear", fast_dense),
        ("attention", attend),
    ],
)
@pytest.mark.exhaustive
def test_results_that_are_truncated(layer, function, dtype):
    where = {"dtype": dtype, "where": lambda case: case.kind == "random" and case.width < 1025}
    check(layer, [in_float32(function)], **where).assert_ok()
    report = check(layer, [in_float32(function, truncated)], **where)
    assert f"is truncated to {dtype}" in str(report)


@pytest.mark.parametrize("returned_as", [bfloat16, F])
def test_truncation_in_a_few_long_rows(returned_as, rng):
    layer, x = refnet.RMSNorm(512), rng.normal(size=(2, 512)).astype(bfloat16)
    with pytest.raises(AssertionError, match="is truncated to bfloat16"):
        assert_matches(layer, (x,), truncated(layer(F(x)), bfloat16).astype(returned_as))


@pytest.mark.parametrize(
    ("dtype", "spoil", "way"),
    [
        (bfloat16, lambda y: y * F(1.003), "away from 0"),
        (bfloat16, lambda y: y - F(0.003) * abs(y), "down"),
        (F, lambda y: (y.view(np.int32) + 3).view(F), "away from 0"),
    ],
)
def test_errors_that_lean_one_way_within_their_tolerance(dtype, spoil, way, rng):
    x = rng.normal(size=(64, 128)).astype(dtype)
    y = spoil(F(np.sin(np.float64(x))))
    with pytest.raises(AssertionError, match=f"is biased: its errors lean {way}"):
        assert_matches(Op(np.sin, "rows n"), (x,), y.astype(dtype))


@pytest.mark.parametrize("rows", [1, 2, 40, 1000])
def test_an_error_that_a_row_shares_is_no_bias(rows, rng):
    """transformers rounds the normalised row before the weight, and some kernels round rstd."""
    for _ in range(5):
        x = rng.normal(size=(rows, 256)).astype(bfloat16)
        rstd = (1 / np.sqrt(np.square(F(x)).mean(-1, keepdims=True) + 1e-6)).astype(bfloat16)
        assert_matches(refnet.RMSNorm(256), (x,), x * rstd)


def test_an_error_that_all_rows_share_through_one_factor_is_no_bias(rng):
    op, x = Op(lambda x, v: x / np.sqrt(v + 1e-5), "n, (): positive"), F(rng.normal(size=10_000))
    for v in f32([0.7026953, 2.5, 4.893387]):
        exact = 1 / np.sqrt(float(v) + 1e-5)
        # A GPU's square root and division may each be a unit in the last place out.
        assert_matches(op, (x, v), x * F(exact * (1 + 2.0**-22)))
        with pytest.raises(AssertionError, match="FAILED"):
            assert_matches(op, (x, v), x * F(exact * (1 + 2.0**-20)))


# Tolerances that say something


@pytest.mark.parametrize("layer", sorted(set(all_specs()) - {"dropout"}))
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.exhaustive
def test_every_case_is_conclusive_by_itself(layer, dtype):
    """Users make one test of each case, and a correct result must pass every one."""
    precision = stated_precision(dtype)
    for case in list_cases(layer, dtype, skip=["sizes", "many-rows"]):
        expected = expected_of_case(case, precision)
        got = {name: rounded(wanted.value, case.dtype) for name, wanted in expected.items()}
        (outcome,) = with_useless_tolerances([judge_case(case, precision, expected, got, [])])
        assert outcome.verdict == "ok", (case, outcome.worst)


def test_zeros_are_conclusive_where_they_are_right():
    layer = refnet.LayerNorm(3, affine=False)
    assert_matches(layer, (f32([0.1, 0.1, 0.1]),), f32([0, 0, 0]))
    with pytest.raises(AssertionError, match=TOO_WIDE):
        assert_matches(layer, (f32([2**24, 2**24 + 2, 2**24 + 6]),), f32([0, 0, 0]))


# Hints


@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        ("layer_norm", lambda x, weight, bias: norm(x, weight[:1], bias)),
        ("linear", lambda x, weight, bias: fast_dense(x[..., 1:], weight[:, 1:], bias)),
        ("softmax", lambda x: special.softmax(x[..., ::-1], -1)),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.exhaustive
def test_a_gross_error_gets_a_place_and_no_excuse(layer, forward, dtype):
    report = check(layer, [in_float32(forward)], dtype, where=lambda case: case.size < 3000)
    assert "elements are wrong" in report.hints[-1]
    for excuse in ("compute=", "max_width", "sizes=", "precision", "The result is", "?"):
        assert excuse not in " ".join(report.hints)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_arithmetic_is_named_by_the_users_own_type(dtype):
    def forward(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / F(e).sum(-1, keepdims=True).astype(x.dtype)

    report = check("softmax", [forward], dtype, where=lambda case: case.width < 300)
    assert f'compute="{dtype}"' in report.hints[0]


def test_a_progress_bar_is_shown_on_a_terminal_alone(capsys, monkeypatch):
    run = partial(check_implementation, "tanh", np.tanh, max_width=2, skip=["sizes", "many-rows"])
    run()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    run()
    out, err = capsys.readouterr()
    assert (out, "checking tanh" in err) == ("", True)


def test_a_rounding_to_bfloat16_is_not_blamed_on_tf32():
    def hints(product):
        forward = [lambda x, weight, bias: product(x, weight) + bias]
        return " ".join(check("linear", forward, where=lambda case: case.kind == "random").hints)

    def chopped(x):
        return (x.view(np.uint32) >> 13 << 13).view(F)

    assert "tf32" in hints(lambda x, w: chopped(x) @ chopped(w).T)
    assert "tf32" not in hints(lambda x, w: F((x @ w.T).astype(bfloat16)))
