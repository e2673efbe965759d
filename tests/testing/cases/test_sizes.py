"""The sweep over sizes, and the rules that restrict it."""

import numpy as np
import pytest
from scipy import special

from benchmarks.implementations import correct
from refnet.testing import check_implementation, list_cases
from tests.testing.attention import flash
from tests.testing.shared import cases_of, check, fast_dense

attend, (norm, norm_backward) = flash()[0], correct.layer_norm()


def zeroed(y, part):
    y[part] = 0
    return y


def dweight_of_32_wide_rows(dy, x, weight, bias):
    dx, _, dbias = norm_backward(dy, x, weight, bias)
    rows = slice(32 if x.shape[-1] > 4096 else None)
    return dx, norm_backward(dy[rows], x[rows], weight, bias)[1], dbias


SIZE_FAULTS = {
    "keys > 1,024": ("attention", lambda q, k, v: attend(q, k[..., :1024, :], v[..., :1024, :])),
    "features > 64": (
        "attention",
        lambda q, k, v: attend(zeroed(q.copy(), np.s_[..., 64:]), k, v),
    ),
    "queries > keys": (
        "attention",
        lambda q, k, v: zeroed(attend(q, k, v), np.s_[..., k.shape[-2] :, :]),
    ),
    "values > features": (
        "attention",
        lambda q, k, v: zeroed(attend(q, k, v), np.s_[..., q.shape[-1] :]),
    ),
    "heads > 32": (
        "attention",
        lambda q, k, v: zeroed(attend(q, k, v), np.s_[:, 32:] if q.ndim == 4 else np.s_[:0]),
    ),
    "out_features > 512": ("linear", lambda *x: zeroed(fast_dense(*x), np.s_[..., 512:])),
    "rows > out_features": ("linear", lambda *x: zeroed(fast_dense(*x), np.s_[len(x[1]) :])),
    "width > ": (
        "softmax",
        lambda x: zeroed(special.softmax(x, -1), np.s_[4 if x.shape[-1] > 8192 else len(x) :]),
    ),
    "what fails is d weight": ("layer_norm", norm, dweight_of_32_wide_rows),
}


@pytest.mark.parametrize("hint", SIZE_FAULTS)
@pytest.mark.exhaustive
def test_a_fault_in_any_size_is_found_and_placed(hint):
    layer, *functions = SIZE_FAULTS[hint]
    report = check(layer, functions, where=lambda case: case.kind == "sizes")
    assert report.verdict == "FAILED"
    assert hint in " ".join(report.hints)
    assert not any(word in " ".join(report.hints) for word in ("sizes=", "skip", "compute="))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layer", "reached"),
    [
        (
            "attention",
            {"queries": 4096, "keys": 8192, "features": 256, "values": 256, "heads": 128},
        ),
        ("linear", {"rows": 4096, "in_features": 16_384, "out_features": 16_384}),
        ("layer_norm", {"rows": 4096, "width": 65_536}),
    ],
)
def test_each_size_reaches_that_of_real_models(layer, reached):
    swept = [case.sizes for case in cases_of(layer) if case.kind == "sizes"]
    for name, size in reached.items():
        values = {sizes[name] for sizes in swept}
        assert values >= {1, 31, 32, 33, 63, 64, 65, 127, 128, 129}
        assert max(values) >= size


def test_a_kernel_that_refuses_a_size_is_told_how_to_say_so():
    def forward(x):
        assert x.shape[-1] % 8 == 0
        return special.softmax(x, -1)

    (hint,) = check_implementation("softmax", forward, max_width=130).hints
    sizes = eval(hint.partition("give sizes=")[2].removesuffix("."))
    check_implementation("softmax", forward, max_width=130, sizes=sizes).assert_ok()


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        ("attention", {"features": 64}),
        (
            "attention",
            {"features": [16, 32], "values": lambda values, features: values == features},
        ),
        ("attention", {"heads": 2, "queries": 1, "keys": range(16, 9000, 16)}),
        ("softmax_cross_entropy", {"rows": 3, "width": lambda n: n % 8 == 0}),
        ("layer_norm", {"rows": range(16, 10**6, 16), "width": 48}),
        ("linear", {"rows": [16], "in_features": 32, "out_features": range(8, 99, 8)}),
        ("embedding", {"embedding_dim": 24, "rows": 10}),
        ("lstm", {"hidden_size": 8, "batch": 4}),
    ],
)
@pytest.mark.exhaustive
def test_restricted_sizes_hold_in_every_case_and_lose_no_hard_kind(layer, sizes):
    limits = {
        "max_width": 130,
        "skip": ["many-rows", "unequal"] if "values" in sizes else "many-rows",
    }
    cases = list_cases(layer, sizes=sizes, **limits)
    for case in cases:
        for name, rule in sizes.items():
            if not callable(rule):
                assert case.sizes[name] in np.ravel(rule)
        assert case.sizes["width"] % 8 == 0 if layer == "softmax_cross_entropy" else True
    kinds = {case.kind for case in list_cases(layer, **limits)}
    assert {case.kind for case in cases} >= kinds - {"long-sum"}
    assert any(len({case.sizes[name] for case in cases}) > 5 for name in cases[0].sizes)


def test_a_cases_sizes_are_those_of_its_arrays():
    for case in list_cases("attention", sizes={"heads": [1, 3], "features": 4}, max_width=9):
        (q, k, v), s = case.inputs, case.sizes
        assert q.shape == (s["batch"], s["heads"], s["queries"], 4)
        assert (k.shape[2:], v.shape[2:]) == ((s["keys"], 4), (s["keys"], s["values"]))


def test_skipping_unequal_and_rank_still_sweeps_the_lengths():
    cases = list_cases("attention", skip=["unequal", "rank"])
    assert all(
        q.shape == k.shape == v.shape and q.ndim == 3 for q, k, v in (c.inputs for c in cases)
    )
    assert max(case.sizes["keys"] for case in cases) > 1024


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": {"cols": 8}}, "softmax has no size 'cols'; expected some of rows, width"),
        ({"sizes": {"width": 0}}, "width=0; expected a whole number above 0"),
        ({"sizes": {"width": "even"}}, "width='even'; expected a whole number"),
        ({"sizes": {"width": lambda a, b: True}}, r"takes \(a, b\); expected width and"),
        ({"sizes": {"width": lambda n: False}}, "allows no size up to"),
        ({"sizes": {"width": 10**9}}, "the limit is 67,108,864"),
        ({"sizes": [8]}, "expected a dict"),
        ({"layer": "tft", "sizes": {"time": 8}}, "expected some of batch, width"),
        (
            {"layer": "linear", "options": {"in_features": 4}, "sizes": {"in_features": 8}},
            "which the options or skip rule out",
        ),
    ],
)
def test_a_bad_size_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list_cases(**{"layer": "softmax"} | arguments)
