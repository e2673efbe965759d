"""Flash attention: its NumPy twin and its kernels against the formula, and what they cost."""

import math
from itertools import product
from unittest import mock

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype
from refnet.core.backends import CPU, TUNED
from refnet.cpu.attention import attention_backward, attention_forward
from refnet.cpu.flash_attention import flash_attention_backward, flash_attention_forward
from refnet.cuda import to_device
from refnet.cuda.runtime.arrays import empty
from refnet.cuda.runtime.choice import current_executor
from refnet.emulator import profile
from refnet.testing import check_implementation, check_parity
from tests.helpers import assert_close, run

SIXTEEN_BITS = ["float16", "bfloat16"]


def normal(rng, dtype, *shapes):
    return [rng.normal(size=shape).astype(as_dtype(dtype)) for shape in shapes]


def mask_of(kind, rng, shape):
    visible = rng.random(shape) < 0.6
    visible[..., 1::5, :] = False
    floats = np.where(visible, rng.normal(size=shape), -np.inf)
    return {None: None, "bool": visible}[kind] if kind in (None, "bool") else floats.astype(kind)


NO_WINDOW_OR_MASK = (None, None, None)


# The NumPy version


@pytest.mark.parametrize("kind", [None, "bool", "float64"])
@pytest.mark.parametrize(("offset", "window"), [(None, None), (0, None), (-70, 3), (30, 70)])
def test_the_tiles_give_what_the_formula_does(offset, window, kind, rng):
    dy, q, k, v = normal(rng, "float64", (4, 150, 3), (4, 150, 5), (2, 131, 5), (2, 131, 3))
    masks = offset, window, mask_of(kind, rng, (2, 150, 131)), np.array([1, 0, 0, 1])
    y, (weights,) = CPU.run(attention_forward, q, k, v, 3.0, *masks)
    tiled, (lse, residue) = CPU.run(flash_attention_forward, q, k, v, 3.0, *masks)
    assert_close(tiled, y, rtol=0, atol=1e-12)
    assert (np.isneginf(lse) == ~weights.any(axis=2)).all()

    expected = CPU.run(attention_backward, dy, q, k, v, weights, 3.0)
    got = CPU.run(flash_attention_backward, dy, q, k, v, tiled, lse, residue, 3.0, *masks)
    for gradient, wanted in zip(got, expected, strict=True):
        assert_close(gradient, wanted, rtol=0, atol=1e-11)


def test_the_log_sum_exp_by_hand(device):
    """The scores are 0 and log(3), and the first query sees neither."""
    backend = CPU if device == "cpu" else TUNED
    q, k = (backend.asarray(np.reshape(x, (1, -1, 1)), "f2") for x in ([1, 1, 1], [0, 1]))
    _, (lse, _) = backend.run(flash_attention_forward, q, k, k, math.log(3), -1, *NO_WINDOW_OR_MASK)
    assert_close(lse, [[-np.inf, 0, math.log(4)]])


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2.0**10, 2.0**14])
def test_equal_scores_share_the_gradient_however_huge_they_are(size, device):
    """Four equal keys have a weight of 1/4 each. The same happens under a mask of -1e9."""
    backend = CPU if device == "cpu" else TUNED
    q, k, v, dy = (
        backend.asarray(np.full((1, rows, 8), value), "f2")
        for rows, value in ((1, size), (4, -size), (4, 1), (1, 1))
    )
    y, statistics = backend.run(flash_attention_forward, q, k, v, 1.0, None, *NO_WINDOW_OR_MASK)
    _, _, dv = backend.run(
        flash_attention_backward, dy, q, k, v, y, *statistics, 1.0, None, *NO_WINDOW_OR_MASK
    )
    assert_close(dv, np.full((1, 4, 8), 0.25), rtol=1e-3)


# The kernels


def assert_parity(options, *inputs):
    layer = refnet.Attention(**options)
    assert "lse" in layer.on("cuda").forward(*inputs)[1]._fields
    check_parity(layer, *inputs).assert_ok()


@pytest.mark.parametrize(
    ("queries", "keys", "features", "values", "options"),
    [
        (65, 130, 7, 64, {"scale": -0.5}),
        (140, 70, 16, 5, {"causal": True, "query_offset": "end"}),
        (200, 190, 8, 8, {"causal": True, "window": 33}),
    ],
)
@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.thorough(dtype=["float16"])
def test_edges_groups_and_bands(queries, keys, features, values, options, dtype, rng):
    shapes = (4, queries, features), (2, keys, features), (2, keys, values)
    assert_parity(options, *normal(rng, dtype, *shapes))


@pytest.mark.parametrize(("features", "values"), [(24, 64), (65, 128)])
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("float16", None), ("bfloat16", "bool"), ("float16", "float16"), ("bfloat16", "float32")],
)
@pytest.mark.thorough
@pytest.mark.exhaustive(features=[24])
def test_each_width_and_kind_of_mask(features, values, dtype, kind, rng):
    inputs = normal(rng, dtype, (2, 2, 70, features), (2, 1, 83, features), (2, 1, 83, values))
    for shape, causal in [((2, 1, 70, 83), True), ((2, 1, 83), False), ((70, 1), False)]:
        assert_parity({"causal": causal}, *inputs, mask_of(kind, rng, shape))


@pytest.mark.thorough
def test_bands_on_and_beside_a_tiles_edge(rng):
    inputs = normal(rng, "float16", (129, 8), (192, 8), (192, 8))
    for offset, window in product((-129, -64, -1, 0, 63, 64, 192), (None, 1, 64, 65)):
        layer = refnet.Attention(True, query_offset=offset, window=window)
        y, dinputs, _ = run(layer, *(x.astype(float) for x in inputs))
        got, got_dinputs, _ = run(layer.on("cuda"), *inputs)
        for result, wanted in zip((got, *got_dinputs), (y, *dinputs), strict=True):
            assert_close(result, wanted, rtol=2e-3, atol=4e-3)


@pytest.mark.parametrize("shapes", [((2, 3), (0, 3), (0, 4)), ((0, 3), (2, 3), (2, 4))])
def test_no_keys_or_no_queries_give_zeros(shapes):
    y, dinputs, _ = run(refnet.Attention().on("cuda"), *(np.ones(s, "f2") for s in shapes))
    assert [x.shape for x in dinputs] == list(shapes)
    assert not any(x.any() for x in (y, *dinputs))


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_spoils_only_the_queries_that_see_it(score):
    inputs = [np.float16(x)[:, None] for x in ([1, 1], [0, score], [2, 3])]
    layer = refnet.Attention(causal=True)
    assert_close(layer.on("cuda")(*inputs), layer(*inputs), rtol=0)
    assert layer(*inputs)[0] == 2


@pytest.mark.parametrize("mask", [None, [[True, False], [False, False]]], ids=["band", "mask"])
@pytest.mark.thorough(device=["cpu"])
def test_scores_that_all_overflow_are_not_taken_for_hidden_ones(mask, device):
    """The scores are -1e40. The first query sees a key, and the second one only without a mask."""
    backend = CPU if device == "cpu" else TUNED
    q, k = (backend.asarray(np.full((1, 2, 1), x), as_dtype("bfloat16")) for x in (1e20, -1e20))
    masks = None, None
    if mask is not None:
        masks = backend.asarray(np.array([mask]), bool), backend.asarray(np.array([0]), "int64")
    y, _ = backend.run(flash_attention_forward, q, k, k, 1.0, None, None, *masks)
    assert_close(y, [[[np.nan], [np.nan if mask is None else 0]]])


@pytest.mark.thorough
def test_the_weights_are_computed_when_asked(rng):
    inputs = [*normal(rng, "float16", (2, 4, 5, 8), *[(2, 2, 7, 8)] * 2), rng.random((5, 7)) < 0.6]
    layer = refnet.Attention(True, window=3)
    assert_close(layer.on("cuda").forward(*inputs)[1].weights, layer.forward(*inputs)[1].weights)


def test_the_plain_kernels_take_over_where_these_cannot_run(monkeypatch):
    def first_field(width, dtype):
        return refnet.Attention().on("cuda").forward(*[empty((2, width), dtype)] * 3)[1]._fields[0]

    monkeypatch.setattr(current_executor(), "launch", lambda *call: None)
    assert first_field(128, "float16") == "lse"
    assert first_field(129, "float16") == first_field(8, "float32") == "weights"
    monkeypatch.setattr(current_executor(), "compute_capability", lambda: (7, 5))
    assert first_field(8, "float16") == "weights"
    with pytest.raises(ValueError, match="flash attention needs float16 or bfloat16"):
        TUNED.run(
            flash_attention_forward,
            *[empty((1, 2, 8), "float16")] * 3,
            1.0,
            None,
            *NO_WINDOW_OR_MASK,
        )


@pytest.mark.parametrize(
    ("dtype", "options", "include", "max_width"),
    [
        ("float16", {}, (), 150),
        (
            "bfloat16",
            {"causal": True, "query_offset": "end", "window": 20},
            ["grouped", "boolean-mask"],
            33,
        ),
    ],
)
@pytest.mark.thorough
def test_the_oracle_passes(dtype, options, include, max_width):
    layer = refnet.Attention(**options).on("cuda")

    def forward(*inputs):
        y, cache = layer.forward(*inputs)
        return y, cache.lse

    def backward(dy, *inputs):
        return (*layer.backward(dy, layer.forward(*inputs)[1])[0], None)[: len(inputs)]

    cases = {"skip": ["sizes", "many-rows"], "max_width": max_width, "include": include}
    outputs = ("output", "lse")
    check_implementation(
        "attention", forward, backward, dtype, options, outputs=outputs, **cases
    ).assert_ok()


# Their costs


def profiles(length, width=64, dtype="float16", **options):
    x = to_device(np.ones((length, width), as_dtype(dtype)))
    layer = refnet.Attention(**options).on("cuda")
    with profile() as forward:
        _, cache = layer.forward(x, x, x)
    with profile() as backward:
        layer.backward(x, cache)
    return forward, backward


@pytest.mark.parametrize(("width", "dtype"), [(64, "float16"), (128, "bfloat16")])
@pytest.mark.thorough(width=[64])
def test_tensor_cores_do_the_work_with_no_bank_conflicts_and_no_scores_written(width, dtype):
    forward, backward = profiles(128, width, dtype, causal=True)
    assert forward.bytes_written == 128 * (2 * width + 6)  # y, lse and its residue
    assert backward.bytes_written == 128 * (3 * 2 * width + 4)  # dq, dk, dv and dot
    for p in (forward, backward):
        print(f"width {width}: {p.tensor_core_flops / p.flops:.1%} on tensor cores")
        assert p.tensor_core_flops > 0.8 * p.flops
        assert p.bank_conflicts == 0


@pytest.mark.parametrize(("width", "dtype"), [(64, "float16"), (128, "bfloat16")])
@pytest.mark.thorough
def test_no_kernel_has_a_stack(width, dtype):
    tables = [p.resources() for p in profiles(1, width, dtype)]
    stacks = [row[t.headings.index("stack bytes")] for t in tables for row in t.rows]
    assert list(map(str, stacks)) == ["0"] * 4


@pytest.mark.parametrize(("length", "causal", "windowed"), [(256, 0.63, 0.45), (1024, 0.6, 0.13)])
@pytest.mark.thorough(length=[256])
def test_masked_tiles_are_skipped(length, causal, windowed):
    """Of n × n tiles, a causal mask leaves n (n + 1) / 2, and a window of one tile 2 n - 1."""
    options = [{}, {"causal": True}, {"causal": True, "window": 64}]
    for whole, half, band in zip(*(profiles(length, **o) for o in options), strict=True):
        print(f"causal {half.flops / whole.flops:.1%}, window {band.flops / whole.flops:.1%}")
        assert half.flops <= causal * whole.flops
        assert band.flops <= windowed * whole.flops


def test_memory_grows_in_step_with_the_length():
    def allocated(length):
        x, layer = empty((length, 64), "float16"), refnet.Attention(causal=True).on("cuda")
        allocate = mock.Mock(wraps=current_executor().allocate)
        with mock.patch.multiple(current_executor(), allocate=allocate, launch=mock.DEFAULT):
            layer.backward(*layer.forward(x, x, x, empty((length,), bool)))
        return sum(size * dtype.itemsize for (size, dtype), _ in allocate.call_args_list)

    assert 0 < allocated(10_240) <= 11 * allocated(1024)
