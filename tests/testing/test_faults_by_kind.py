"""Faults that only some kind of case can show, and checks that must own up to what they missed."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

from benchmarks.implementations.correct import F
from refnet.testing import Op, assert_matches, check_implementation, list_cases
from refnet.testing.cases.kinds import KINDS

MATMUL = Op(lambda a, b: a @ b, "m k, k n")


def only(*kinds):
    return {"skip": set(KINDS) - set(kinds)}


# Sizes


@pytest.mark.parametrize("subject", [MATMUL, "matmul"], ids=["an Op", "by name"])
def test_a_product_that_is_zero_at_every_real_size(subject):
    def forward(a, b):
        return a @ b * F(min(*a.shape, b.shape[1]) <= 8)

    report = check_implementation(subject, forward, max_width=64, sizes={"m": range(1, 65)})
    assert report.verdict == "FAILED"


@pytest.mark.parametrize("ragged", ["rows", "in_features", "out_features"])
@pytest.mark.parametrize("tile", [16, 128, 256])
def test_each_size_has_a_tail_while_the_others_are_whole_tiles(ragged, tile, shared_cases):
    def takes_the_fast_path(sizes):
        whole = [n % tile == 0 for name, n in sizes.items() if name != ragged]
        return all(whole) and sizes[ragged] > 32 and sizes[ragged] % 4

    assert any(takes_the_fast_path(case.sizes) for case in shared_cases("linear", {}))


def test_leading_axes_are_one_two_or_three():
    op = Op(lambda x, w: x * w, "... n, n")
    cases = list_cases(op, **only("random", "rank"))
    assert {case.inputs[0].ndim for case in cases} == {2, 3, 4}
    assert all(c.inputs[0].size == c.sizes["rows"] * c.sizes["n"] for c in cases)
    report = check_implementation(op, lambda x, w: x * w * (x.ndim == 2), cases=cases)
    assert {outcome.case.kind for outcome in report.failures} == {"rank"}


def test_a_pattern_is_laid_along_every_axis():
    op = Op(lambda x: special.softmax(x, axis=0), "time n")
    report = check_implementation(
        op, lambda x: np.exp(x - x[0]) / np.exp(x - x[0]).sum(0), **only("rising")
    )
    assert any(np.ptp(o.case.inputs[0], axis=1).max() < 300 for o in report.failures)


def scan(gates, x):
    h, y = np.zeros_like(x[:, 0]), np.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, t] = h = gates[:, t] * h + x[:, t]
    return y


def in_chunks(length, looking_back):
    """Each chunk starts from no state, `looking_back` steps before its own first one."""

    def forward(gates, x):
        y = np.zeros_like(x)
        for start in range(0, x.shape[1], length):
            steps = np.s_[:, max(0, start - looking_back) : start + length]
            y[:, start : start + length] = scan(gates[steps], x[steps])[
                :, min(start, looking_back) :
            ]
        return y

    return forward


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("forward", "kind"), [(in_chunks(2048, 0), "sizes"), (in_chunks(256, 256), "gates")]
)
def test_a_scan_that_loses_its_state(forward, kind):
    op = Op(scan, "batch time d: 0 to 1, batch time d", sizes={"batch": 2, "d": 2})
    cases = [case for case in list_cases(op, **only(kind)) if case.sizes["time"] > 512]
    check_implementation(op, scan, cases=cases[-1:]).assert_ok()
    assert not check_implementation(op, forward, cases=cases[-1:]).ok


def moving_sum(window):
    def formula(x):
        behind = np.arange(len(x))[:, None] - np.arange(len(x))
        return np.where((behind >= 0) & (behind < window), x, 0).sum(-1)

    return formula


@pytest.mark.thorough
@pytest.mark.parametrize(("window", "verdict"), [(1100, "FAILED"), (20_000, "inconclusive")])
def test_a_window_is_exceeded_or_else_the_check_is_inconclusive(window, verdict):
    report = check_implementation(Op(moving_sum(window), "time"), np.cumsum, **only("sizes"))
    assert report.verdict == verdict
    assert (report.reach["time"] > window) == (verdict == "FAILED")
    assert ("position 20,000" in str(report)) == (verdict == "inconclusive")


def test_a_window_that_the_user_has_ruled_out_is_no_blind_spot():
    report = check_implementation(Op(moving_sum(20_000), "time"), np.cumsum, max_width=40)
    assert (report.verdict, report.reach) == ("ok", {"time": 33})


def test_the_built_in_attention_exceeds_its_window():
    options = {"causal": True, "window": 1500}
    fixed = {"batch": 1, "heads": 1, "features": 4, "values": 4}
    cases = list_cases("attention", options=options, sizes=fixed, **only("sizes"))
    assert any(min(case.sizes["queries"], case.sizes["keys"]) > 1501 for case in cases)


def test_the_report_says_how_far_each_size_went():
    report = check_implementation("tanh", np.tanh, sizes={"rows": 3}, **only("sizes"))
    assert "The sizes went up to rows = 3, width = 131,073." in str(report)
    assert report.as_dict()["reach"] == {"rows": 3, "width": 131_073}


# State


@pytest.mark.parametrize("subject", ["rms_norm", Op(lambda x, w: x * w, "... n, n")], ids=str)
@pytest.mark.parametrize("fault", [None, "cached by address", "never reset"])
def test_a_second_call(subject, fault):
    kept = {}

    def forward(x, weight):
        # Keeping the array keeps its address from being used again, except by a second call.
        _, first, total = kept.setdefault(weight.ctypes.data, (weight, weight.copy(), 0 * x))
        if subject == "rms_norm":
            x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + F(1e-6))
        total += (y := x * (first if fault == "cached by address" else weight))
        return total if fault == "never reset" else y

    report = check_implementation(subject, forward, **only("random", "second-call"))
    assert (
        {outcome.case.kind for outcome in report.failures} == {"second-call"}
        if fault
        else report.ok
    )


# What a check cannot see


def adamw(decay):
    def step(*arrays):
        weight, grad, mean, square = map(F, arrays[:4])
        mean, square = F(0.9) * mean + F(0.1) * grad, F(0.999) * square + F(0.001) * grad * grad
        root = np.sqrt(square / F(1 - 0.999 ** arrays[4])) + F(1e-8)
        weight = weight * F(1 - 1e-3 * decay) - F(1e-3 / (1 - 0.9 ** arrays[4])) * mean / root
        return tuple(x.astype(arrays[0].dtype) for x in (weight, mean, square))

    return step


@pytest.mark.parametrize(
    ("dtype", "compute", "decay", "verdict"),
    [
        ("bfloat16", None, 0.01, "ok"),
        ("bfloat16", None, 0, "FAILED"),
        ("float16", None, 0, "FAILED"),
        ("bfloat16", "bfloat16", 0, "inconclusive"),
    ],
)
def test_adamw_with_no_decay_is_never_ok(dtype, compute, decay, verdict):
    report = check_implementation("adamw", adamw(decay), None, dtype, compute=compute, skip="sizes")
    assert report.verdict == verdict
    assert ("a larger weight_decay" in str(report)) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("factor", "ending"), [(1, ", but right for bfloat16 intermediates"), (1.2, "")]
)
def test_the_first_line_says_if_only_compute_is_missing(factor, ending):
    def formula(x, y):
        return x * y * x - y

    def forward(x, y):
        return formula(x, y) * bfloat16(factor)

    report = check_implementation(Op(formula, "n, n"), forward, None, "bfloat16", max_width=257)
    assert str(report).splitlines()[0].endswith(f"FAILED{ending}")


# A slow kernel


@pytest.mark.parametrize(
    ("keywords", "widest"),
    [
        ({}, 4097),
        ({"time_limit": None}, 131_073),
        ({"sizes": {"rows": 1, "width": [5, 9000]}}, 9000),
    ],
)
def test_only_large_cases_are_left_out_for_time(keywords, widest, monkeypatch):
    monkeypatch.setattr("refnet.testing.pacing.perf_counter", itertools.count(step=20).__next__)
    report = check_implementation(
        "tanh", np.tanh, **{"sizes": {"rows": 1}} | keywords, **only("sizes")
    )
    assert (report.ok, report.reach["width"]) == (True, widest)
    assert ("ok, as far as the time allowed" in str(report)) == (widest == 4097)


# A backward pass alone


@pytest.mark.parametrize(("transposed", "verdict"), [(True, "ok"), (False, "FAILED")])
def test_a_backward_pass_alone(transposed, verdict):
    def backward(dy, a, b):
        return dy @ b.T, a.T @ dy if transposed else (dy.T @ a).reshape(b.shape)

    report = check_implementation(
        "matmul", backward=backward, max_width=33, **only("random", "nan")
    )
    assert (report.verdict, report.title.endswith("backward only")) == (verdict, True)
    assert "forward pass is right" not in str(report)


@pytest.mark.parametrize("factor", [0, 2])
def test_dropouts_backward_pass_alone_must_have_a_mask(factor):
    report = check_implementation(
        "dropout", None, lambda dy, x, seed: factor * dy, **only("random")
    )
    assert "the mask drops" in str(report)


def test_a_backward_pass_alone_needs_a_gradient():
    with pytest.raises(ValueError, match="has a gradient to check"):
        check_implementation(Op(np.sin, "n: constant"), None, lambda dy, x: (None,), max_width=3)


def test_sizes_that_the_user_has_fixed_lose_no_kind_for_time():
    def forward(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    assert not check_implementation("softmax", forward, sizes={"width": 8192}, time_limit=0).ok


def test_a_constant_that_there_was_no_time_to_exceed_is_a_blind_spot():
    op = Op(lambda x: np.where(np.arange(len(x)) < 5000, x, 0), "n")
    report = check_implementation(op, np.copy, time_limit=0, **only("sizes"))
    assert (report.verdict, "Raise time_limit" in str(report)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("layer", "keywords", "kind"),
    [
        ("quantile_loss", {"max_width": 4096}, "many-rows"),
        ("avg_pool2d", {"sizes": {"batch": 2}, "max_width": 9}, "many-rows"),
        ("glu", {"options": {"features": 16}}, "many-rows"),
        ("batch_norm2d", {}, "long-sum"),
        ("layer_norm", {"sizes": {"width": 256}}, "long-sum"),
        ("softmax", {"max_width": 2}, "offset"),
        ("glu", {"max_width": 2}, "tiny"),
        ("softmax", {"sizes": {"rows": lambda rows, width: rows * width <= 4096}}, "sizes"),
    ],
)
def test_a_restriction_keeps_the_kinds_that_it_can(layer, keywords, kind):
    assert {case.kind for case in list_cases(layer, **keywords, **only(kind))} == {kind}


# Values that real models give


def test_a_wide_range_still_has_rows_of_ordinary_size():
    x = list_cases(Op(np.sin, "2 500: -1000 to 1000"), **only("random"))[0].inputs[0]
    assert sorted(np.abs(x).max(-1) < 20) == [False, True]


def test_hard_values_meet_a_long_axis_of_another_input():
    def formula(x, w):
        return special.softmax(x, -1) @ w

    def forward(x, w):  # Its path for many columns forgets the shift.
        return formula(x, w) if w.shape[1] < 32 else np.exp(x) / np.exp(x).sum(-1)[:, None] @ w

    assert not check_implementation(Op(formula, "m k, k n"), forward, **only("overflow")).ok


@pytest.mark.parametrize("wide", [True, False])
def test_a_sum_that_overflows_before_it_is_scaled(wide):
    def forward(x, q, scale):
        total = F(x) @ F(q)
        return np.float16((total if wide else F(np.float16(total))) * F(scale))

    op = Op(lambda x, q, scale: x @ q * scale, "m k, k n: int8, n: positive")
    assert check_implementation(op, forward, None, "float16", **only("mixed-scales")).ok == wide


def test_a_counter_that_wraps_when_most_indices_are_equal():
    def formula(experts):
        return (experts[:, None] == np.arange(8)).sum(0)

    op = Op(formula, "tokens: index below 8")
    assert not check_implementation(op, lambda x: np.int16(formula(x)), **only("skewed")).ok


def test_some_masks_leave_whole_tiles_empty_and_others_are_nearly_full():
    op = Op(lambda x, mask: x * mask, "t, t t: bool")
    masks = [c.inputs[1] for c in list_cases(op, **only("skewed")) if c.sizes["t"] > 256]
    tiles = [mask[:256, :256].reshape(8, 32, 8, 32).mean((1, 3)) for mask in masks]
    assert any(tile.min() == 0 and tile.max() == 1 for tile in tiles)
    assert min(map(np.mean, masks)) < 0.01 < 0.99 < max(map(np.mean, masks))


def test_three_terms_may_be_added_in_any_order_but_a_shift_comes_first():
    op = Op(lambda a, b, c: a - b + c, "n, n, n")
    check_implementation(op, lambda a, b, c: a + c - b, max_width=257).assert_ok()

    def log_softmax(x):
        shift = x.max(-1, keepdims=True)
        return x - (shift + np.log(np.exp(x - shift).sum(-1, keepdims=True)))

    op = Op(lambda x: special.log_softmax(x, -1), "rows n")
    assert not check_implementation(op, log_softmax, **only("offset")).ok


@pytest.mark.thorough
def test_gates_that_round_alike_at_every_step_are_no_fault():
    def forward(logs, x):
        return scan(np.exp(logs), x)

    op = Op(forward, "1 time 4: -2e-5 to 0, 1 time 4: 1 to 2")
    check_implementation(op, forward, **only("gates")).assert_ok()


def test_a_maximum_rises_to_the_end_of_the_longest_row():
    cases = list_cases(
        Op(lambda a, b: special.softmax(a + b, -1), "rows n, rows n"), **only("rising")
    )
    for position in (0, 1):
        long = [case.inputs[position] for case in cases if case.sizes["n"] > 65_536]
        assert any(x.argmax(-1).max() > 65_000 and x.max() > 100 for x in long)


def test_the_convention_for_tails_excuses_nothing_in_a_long_softmax():
    def entropy(x):
        logs = special.log_softmax(x, -1)
        return -(np.exp(logs) * logs).sum(-1)

    x, op = F(np.random.default_rng(0).normal(size=(1, 100_000))), Op(entropy, "rows n")
    assert_matches(op, (x,), entropy(x))
    with pytest.raises(AssertionError, match="FAILED"):
        assert_matches(op, (x,), entropy(x) * F(1.015))


def test_a_softmaxs_backward_pass_may_start_from_its_stored_output():
    def backward(dy, x):
        y = F(special.softmax(F(x), -1).astype(bfloat16))
        return (y * (F(dy) - (F(dy) * y).sum(-1, keepdims=True))).astype(bfloat16)

    op = Op(lambda x: special.softmax(x, -1), "rows n")
    check_implementation(op, None, backward, "bfloat16", max_width=99, skip="many-rows").assert_ok()
