import math
import tracemalloc

import numpy as np
import pytest

import refnet
from refnet.core.backends import backend_named
from refnet.cpu import chunked_attention
from refnet.cuda.runtime.choice import current_executor
from tests.helpers import assert_close, f32, item, run


def test_by_hand(device):
    # The scores are 0 and log(3), once divided by the root of the 4 features.
    q, k, v = [[1, 1, 1, 1]], [[0, 0, 0, 0], [2 * math.log(3), 0, 0, 0]], [[4], [8]]
    y, cache = refnet.Attention().on(device).forward(f32(q), k, v)
    assert_close(cache.weights, [[1 / 4, 3 / 4]])
    assert_close(y, [[7]])


@pytest.mark.parametrize(
    ("queries", "keys", "offset"),
    [(3, 3, 0), (2, 5, 0), (2, 5, 3), (5, 2, 0), (1, 3, 1), (2, 3, 10**30), (3, 68, 1)],
)
def test_each_query_shares_its_weight_among_the_keys_that_it_sees(queries, keys, offset, device):
    q, k = np.zeros((2, queries, 1), "f4"), np.zeros((2, keys, 1), "f4")
    _, cache = refnet.Attention(causal=True, query_offset=offset).on(device).forward(q, k, k)
    seen = np.array([[key <= query + offset for key in range(keys)] for query in range(queries)])
    assert_close(cache.weights, [seen / seen.sum(axis=1, keepdims=True)] * 2)


@pytest.mark.parametrize("masked", [1e30, np.inf, np.nan])
def test_a_masked_key_gets_no_weight_whatever_the_scores(masked, device):
    """Adding -1e9 in place of a true mask fails each of these."""
    layer = refnet.Attention(causal=True).on(device)
    y, cache = layer.forward(f32([[1]]), [[-1e30], [masked]], [[2], [3]])
    assert (np.asarray(cache.weights).tolist(), np.asarray(y).tolist()) == ([[1, 0]], [[2]])


def test_float16_scores_may_pass_its_largest_number(device):
    q, k = np.float16([[1000]]), np.float16([[1000], [999]])
    assert_close(refnet.Attention().on(device)(q, k, [[1], [2]]), [[1]], rtol=0)


@pytest.mark.parametrize(("queries", "keys"), [(2, 0), (0, 2)])
def test_no_keys_or_no_queries_give_zeros(queries, keys, device):
    inputs = [np.ones(shape, "f4") for shape in [(queries, 3), (keys, 3), (keys, 4)]]
    y, dinputs, _ = run(refnet.Attention(causal=True).on(device), *inputs)
    assert_close(y, np.zeros((queries, 4)))
    for dx, x in zip(dinputs, inputs, strict=True):
        assert_close(dx, 0 * x)


@pytest.mark.parametrize(
    ("offset", "queries", "values", "y", "dv"),
    [
        ("end", 2, [3, 6, 12], [4.5, 7], [5 / 6, 5 / 6, 1 / 3]),
        ("end", 3, [3, 6], [0, 3, 4.5], [1.5, 0.5]),
        (-2, 3, [3, 6], [0, 0, 3], [1, 0]),
        (-(10**30), 2, [3, 6], [0, 0], [0, 0]),
    ],
)
def test_alignment_to_the_end_and_queries_that_see_no_key(offset, queries, values, y, dv, device):
    layer = refnet.Attention(causal=True, query_offset=offset).on(device)
    v = np.float32(values)[:, None]
    got, (dq, dk, got_dv), _ = run(layer, np.zeros((queries, 1), np.float32), 0 * v, v)
    assert_close(got[:, 0], y)
    assert_close(got_dv[:, 0], dv)
    assert not dq.any()
    assert not dk.any()


def column(values):
    return f32(values)[..., None]


def test_neighbouring_heads_share_a_key_head(device):
    q, k, v = np.zeros((6, 1, 1), "f4"), np.zeros((2, 1, 1), "f4"), column([[10], [20]])
    y, (_, _, dv), _ = run(refnet.Attention().on(device), q, k, v, dy=column(range(6))[..., None])
    assert y.ravel().tolist() == [10, 10, 10, 20, 20, 20]
    assert dv.ravel().tolist() == [0 + 1 + 2, 3 + 4 + 5]


@pytest.mark.parametrize(
    ("offset", "window", "y"),
    [
        (0, 1, [3, 6, 12, 12]),
        (0, 2, [3, 4.5, 9, 9]),
        ("end", 2, [0, 3, 4.5, 9]),
        (10**30, 2, [9, 9, 9, 9]),
        (0, 10**30, [3, 4.5, 7, 7]),
    ],
)
def test_a_window_holds_the_last_keys_that_a_query_would_see(offset, window, y, device):
    layer = refnet.Attention(causal=True, query_offset=offset, window=window).on(device)
    assert_close(layer(column([0] * 4), column([0] * 3), column([3, 6, 12])), column(y))


@pytest.mark.parametrize(
    ("mask", "y", "dv"),
    [
        ([True, False, True], [7.5, 7.5], [1, 0, 1]),
        ([[True], [False]], [7, 0], [1 / 3] * 3),
        (False, [0, 0], [0, 0, 0]),
        ([math.log(2), 0, -math.inf], [4, 4], [4 / 3, 2 / 3, 0]),
        (np.array([[-np.inf], [5.0]]), [0, 7], [1 / 3] * 3),
    ],
)
def test_a_mask_by_hand(mask, y, dv, device):
    inputs = column([0, 0]), column([0, 0, 0]), column([3, 6, 12]), mask
    got, (*_, got_dv, dmask), _ = run(refnet.Attention().on(device), *inputs)
    assert_close(got, column(y))
    assert_close(got_dv, column(dv))
    assert dmask is None


@pytest.mark.parametrize("hidden", [False, -np.inf])
def test_a_mask_hides_a_key_whatever_its_score(hidden, device):
    mask = [hidden is False or 0.0, hidden]
    assert item(refnet.Attention().on(device)(f32([[1]]), [[1], [np.nan]], [[2], [3]], mask)) == 2


def test_a_mask_that_broadcasts_acts_as_the_whole_one(device, rng):
    layer, scores = refnet.Attention(causal=True).on(device), (2, 3, 2, 4, 5)
    q, k, v = (f32(rng.normal(size=s)) for s in [(2, 3, 2, 4, 2), *[(2, 3, 1, 5, 2)] * 2])
    for shape in [(2, 1, 2, 1, 5), (3, 1, 4, 1), (2, 4, 5), (5,)]:
        mask = rng.random(shape) < 0.6
        weights = np.asarray(layer.forward(q, k, v, mask)[1].weights)
        assert ((weights > 0) == np.broadcast_to(mask & np.tri(4, 5, dtype=bool), scores)).all()


def test_a_mask_goes_through_a_tape(device):
    class Masked(refnet.Layer):
        def __init__(self):
            self.attention = refnet.Attention()

        def forward(self, x, mask, *, train=False, seed=None):
            tape = refnet.Tape(self, train, seed)
            x, mask = tape.input(x), tape.labels(mask)
            return tape.finish(self.attention(x, x, x, mask))

    y, (dx, dmask), _ = run(Masked().on(device), column([1, 2]), np.array([False, True]))
    assert (y.ravel().tolist(), dx.ravel().tolist(), dmask) == ([2, 2], [0, 2], None)


# Long sequences, which are taken in chunks of queries


def by_the_formula(q, k, v, visible):
    k, v = (np.repeat(x, len(q) // len(k), axis=0) for x in (k, v))
    terms = np.exp(q.astype(np.float64) @ k.mT / np.sqrt(q.shape[-1])) * visible
    weights = terms / np.maximum(terms.sum(axis=-1, keepdims=True), 1e-300)
    return weights @ v, weights


@pytest.mark.parametrize(
    ("offset", "window", "mask_shape"),
    [
        (None, None, (4, 9, 7)),
        (0, None, (9, 1)),
        (0, 2, (7,)),
        (-5, 3, None),  # The whole first chunk sees no key.
        (3, 2, (9, 7)),  # The last windows stop at the last key.
    ],
)
def test_chunks_give_the_formula_and_a_call_gives_the_same_bits(
    offset, window, mask_shape, device, rng, monkeypatch
):
    folder = {None: "cpu", "plain": "cuda", "tuned": "cuda.tuned"}[backend_named(device).kernels]
    monkeypatch.setattr(f"refnet.{folder}.chunked_attention.CHUNK", 4)
    q, k, v = (f32(rng.normal(size=shape)) for shape in [(4, 9, 3), (2, 7, 3), (2, 7, 5)])
    mask = None if mask_shape is None else rng.random(mask_shape) < 0.7
    visible = np.ones((9, 7), bool)
    if offset is not None:
        for query, row in enumerate(visible):
            seen = [key for key in range(7) if key <= query + offset][-(window or 7) :]
            row[:] = np.isin(range(7), seen)

    layer = refnet.Attention(offset is not None, query_offset=offset or 0, window=window).on(device)
    y, cache = layer.forward(q, k, v, mask)
    expected, weights = by_the_formula(q, k, v, visible if mask is None else visible & mask)
    assert_close(y, expected, atol=1e-6)
    assert_close(cache.weights, weights)
    np.testing.assert_array_equal(layer(q, k, v, mask), y)


def test_chunks_do_not_hide_a_nan_that_the_formula_would_spread():
    x = np.ones((200, 1), np.float32)
    v = np.vstack([x[1:], f32([[np.nan]])])
    assert np.isnan(refnet.Attention(causal=True)(x, x, v)).all()


def peak_bytes(layer, length):
    inputs = [np.ones((1, length, 8), np.float32)] * 3
    tracemalloc.start()
    try:
        layer(*inputs)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "layer",
    [
        refnet.Attention(causal=True, window=16),
        refnet.Attention(causal=True),
        refnet.Attention(),
        refnet.MultiheadAttention(8, 2, causal=True),
        refnet.InterpretableMultiHeadAttention(8, 2, causal=True),
    ],
    ids=repr,
)
def test_a_call_takes_memory_linear_in_the_length(layer):
    assert peak_bytes(layer, 2560) <= 11 * peak_bytes(layer, 256)


def test_a_window_takes_work_linear_in_the_length(monkeypatch):
    scores, formula = [], chunked_attention.attention_forward

    def counting(q, k, *others):
        scores.append(q.shape[1] * k.shape[1])
        return formula(q, k, *others)

    monkeypatch.setattr(chunked_attention, "attention_forward", counting)
    refnet.Attention(causal=True, window=16)(*[np.ones((2560, 8), np.float32)] * 3)
    assert 2560 * 16 <= sum(scores) <= 2560 * (16 + chunked_attention.CHUNK)


def test_a_call_on_cuda_makes_no_array_of_queries_by_keys(monkeypatch):
    sizes = []
    monkeypatch.setattr(current_executor(), "launch", lambda *call: None)
    allocate = current_executor().allocate
    monkeypatch.setattr(
        current_executor(),
        "allocate",
        lambda size, dtype: sizes.append(size) or allocate(size, dtype),
    )
    refnet.Attention(causal=True).on("cuda")(*[np.ones((2560, 8), np.float32)] * 3)
    assert max(sizes) == 256 * 2560
