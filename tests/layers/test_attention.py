import math

import numpy as np
import pytest

import refnet
from tests.helpers import assert_close, f32, run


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
