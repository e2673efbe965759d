"""Ties and boundaries in an Op: any valid choice passes, and an invalid one does not."""

from functools import partial

import numpy as np
import pytest
from scipy import special

from refnet.testing import Op, assert_matches, check_implementation, list_cases
from refnet.testing.choices import for_any_choice
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.verdicts.expected import expected_of_layer
from tests.helpers import f32

pytestmark = pytest.mark.filterwarnings("ignore:assert_matches")

K = 3
both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
taken = partial(np.take_along_axis, axis=-1)


def check(op, dtype, *functions, **sizes):
    """The functions compute in float32."""

    def cast(x, to):
        if isinstance(x, tuple):
            return tuple(cast(part, to) for part in x)
        return x if x is None or x.dtype.kind in "biu" else x.astype(to)

    def kernel(function):
        return lambda *arguments: cast(function(*cast(arguments, np.float32)), dtype)

    cases = list_cases(op, dtype, sizes=sizes or {"rows": 3, "n": 33}, skip="sizes")
    cases = [case for case in cases if case.kind in ("random", "ties", "constant", "one-hot")]
    return check_implementation(op, *map(kernel, functions), dtype=dtype, cases=cases)


def assert_chooses_otherwise(report):
    report.assert_ok()
    assert any("choice" in outcome.conventions for outcome in report.outcomes)


def passes(op, inputs, got):
    try:
        assert_matches(op, inputs, got)
    except AssertionError:
        return False
    return True


def ranking(x):
    """From the largest down, with ties in an order of its own."""
    return np.lexsort((np.random.default_rng(1).random(x.shape), -x))


def best(x, k=K):
    return ranking(x)[..., :k]


def spread(values, indices, like):
    y = np.zeros_like(like)
    np.put_along_axis(y, indices, values, -1)
    return y


def by_argmax(x):
    x, found = x.copy(), []
    for _ in range(K):
        found.append(x.argmax(-1))
        x[np.arange(len(x)), found[-1]] = -np.inf
    return np.stack(found, -1)


def top_k(find):
    def reference(x):
        indices = find(x)
        return x[np.arange(len(x))[:, None], indices], indices.astype(np.int32)

    return reference


def by_argsort(x):
    return np.argsort(x)[..., ::-1][..., :K]


def by_partition(x):
    return np.argpartition(-x, K)[:, :K]


@both_types
@pytest.mark.parametrize("find", [by_argsort, by_argmax, by_partition])
def test_top_k(find, dtype):
    op = Op(top_k(find), "rows n")

    def backward(dy, x, find=best):
        return spread(dy[0], find(x), x)

    assert_chooses_otherwise(check(op, dtype, top_k(best), backward))
    assert not check(op, dtype, top_k(best), partial(backward, find=by_argmax)).ok


@pytest.mark.parametrize("find", [by_argsort, by_argmax, by_partition])
def test_indices_must_be_a_valid_choice_and_match_the_values(find):
    op, x = Op(top_k(find), "rows n"), f32([[5, 7, 5, 1, 5, 4]])

    def accepts(indices, values=None):
        return passes(op, (x,), (f32([values or x[0, indices]]), np.int32([indices])))

    assert accepts([1, 4, 0])
    assert accepts([1, 0, 2])
    assert accepts([4, 1, 2]) == (find is by_partition)
    for indices in ([1, 4, 4], [1, 4, 5], [0, 2, 4], [1, 4, 6], [1, 0, -2]):
        assert not accepts(indices, [7, 5, 5])
    assert not accepts([1, 4, 5])
    assert not accepts([1, 4, 0], [5, 7, 5])


@both_types
def test_the_gradient_of_a_sort(dtype):
    op = Op(lambda x: np.sort(x), "rows n")

    def to_the_first_tie(dy, x):
        first = np.argmax(np.sort(x)[:, :, None] == x[:, None], -1)
        return np.einsum("rs,rsn->rn", dy, first[..., None] == np.arange(x.shape[1]))

    assert_chooses_otherwise(check(op, dtype, np.sort, lambda dy, x: spread(dy, ranking(-x), x)))
    assert not check(op, dtype, np.sort, to_the_first_tie).ok


@both_types
def test_a_top_k_mask_keeps_k(dtype):
    op = Op(lambda x, w: spread(1, by_argsort(x), x) * w, "rows n, rows n")
    assert_chooses_otherwise(check(op, dtype, lambda x, w: spread(1, best(x), x) * w))
    assert not check(op, dtype, lambda x, w: (x >= np.sort(x)[:, [-K]]) * w).ok


@both_types
@pytest.mark.parametrize(
    "median", [lambda x: np.median(x, -1), lambda x: np.partition(x, 16)[:, 16]]
)
def test_the_median(median, dtype):
    def to_one(dy, x):
        return spread(dy[:, None], ranking(x)[:, [16]], x)

    def to_all(dy, x):
        return (x == median(x)[:, None]) * dy[:, None]

    assert_chooses_otherwise(check(Op(median, "rows n"), dtype, median, to_one))
    assert not check(Op(median, "rows n"), dtype, median, to_all).ok


@both_types
@pytest.mark.parametrize("window", [3, 33])
def test_ties_share_the_gradient_of_a_maximum(window, dtype):
    def windows(x):
        return x.reshape(len(x), -1, window)

    def pool(x):
        return windows(x).max(-1)

    def to_one(dy, x):
        return spread(dy[..., None], best(windows(x), 1), windows(x)).reshape(x.shape)

    def to_all(dy, x):
        return ((windows(x) == pool(x)[..., None]) * dy[..., None]).reshape(x.shape)

    op = Op(pool, "rows 33*n")
    assert_chooses_otherwise(check(op, dtype, pool, to_one, rows=3, n=2))
    assert not check(op, dtype, pool, to_all, rows=3, n=2).ok


def routed(find, softmax, x):
    p = softmax(x, -1)
    indices = find(p)
    return taken(p, indices) / taken(p, indices).sum(-1, keepdims=True), indices


@both_types
def test_routing_to_experts(dtype):
    op = Op(lambda x: routed(by_argsort, special.softmax, x), "rows n")

    def flushing(x, axis):  # The convention "tails" does not excuse this in a softmax.
        p = special.softmax(x, axis)
        return p * (p > 1e-9)

    def backward(dy, x):
        w, indices = routed(best, special.softmax, x)
        return spread(w * (dy[0] - (dy[0] * w).sum(-1, keepdims=True)), indices, x)

    def skipping_the_third(p):
        return ranking(p)[:, [0, 1, 3]]

    assert_chooses_otherwise(check(op, dtype, partial(routed, best, special.softmax), backward))
    assert not check(op, dtype, partial(routed, skipping_the_third, special.softmax)).ok
    assert not check(op, dtype, partial(routed, best, flushing)).ok


def test_another_choice_together_with_flushed_tails():
    op = Op(lambda x: (special.expit(taken(x, by_argsort(x))), by_argsort(x)), "rows n")
    x, gates = f32([[0, -60, -60, -60, -60]]), f32([[0.5, 0, 0]])
    assert passes(op, (x,), (gates, np.array([[0, 4, 2]])))
    assert not passes(op, (x,), (gates, np.array([[0, 4, 4]])))


def test_experts_whose_weights_are_next_to_nothing():
    op = Op(lambda x: spread(*routed(by_argsort, special.softmax, x), x), "rows n")
    x, tiny = f32([[0, -60, -60, -60, -60]]), np.exp(-60)
    assert passes(op, (x,), f32([[1, tiny, 0, tiny, 0]]))
    assert not passes(op, (x,), f32([[1, tiny, tiny, tiny, 0]]))


@both_types
def test_top_p_filtering(dtype):
    def filtered(order_of, x, inclusive=True):
        p = np.exp(x - x.max(-1, keepdims=True))
        p = p / p.sum(-1, keepdims=True)
        order = order_of(p)
        before = np.cumsum(taken(p, order), -1) - inclusive * taken(p, order)
        return spread(np.where(before < 0.5, taken(p, order), 0), order, p)

    op = Op(partial(filtered, lambda p: np.argsort(-p)), "rows n")
    assert_chooses_otherwise(check(op, dtype, partial(filtered, ranking), rows=3, n=34))
    assert not check(op, dtype, partial(filtered, ranking, inclusive=False)).ok


def test_a_choice_that_nothing_shows_leaves_only_its_own_rows_unjudged():
    op = Op(lambda x, v: (x.max(-1), v[x.argmax(-1)]), "rows n, n")
    inputs = f32([[2, 2, 2], [1, 3, 2]]), f32([10, 20, 30])
    assert passes(op, inputs, (f32([2, 3]), f32([20, 20])))
    assert not passes(op, inputs, (f32([2, 3]), f32([20, 30])))
    assert not passes(op, inputs, (f32([1, 3]), f32([20, 20])))


def test_neighbours_whose_distances_differ_by_rounding():
    op = Op(lambda q, x: np.argsort(np.square(q[:, None] - x).sum(-1))[:, :2], "rows d, n d")
    inputs = f32([[0, 0]]), f32([[0.3, 0.4], [0.5, 0], [0, 0.1], [0, 0.5001]])
    results = [passes(op, inputs, np.array([pair])) for pair in ([2, 0], [2, 1], [2, 3], [0, 2])]
    assert results == [True, True, False, False]


@pytest.mark.parametrize(
    "sample",
    [
        lambda p, u: (np.cumsum(p) < u[:, None]).sum(-1),
        lambda p, u: np.argmax(np.cumsum(p) > u[:, None], -1),
        lambda p, u: np.searchsorted(np.cumsum(p), u),
    ],
)
def test_a_sample_may_be_off_by_one_only_at_a_boundary(sample):
    op, inputs = Op(sample, "n, rows"), (f32([0.1, 0.2, 0.3, 0.4]), f32([0.3, 0.5]))
    accepted = [(i, j) for i in range(4) for j in range(4) if passes(op, inputs, np.array([i, j]))]
    assert accepted == [(1, 2), (2, 2)]


def resized(x, weigh, shift=0.0):
    """Along both axes, to 21 points. `shift` stands for a kernel's rounding."""
    for direction in (1, -1):
        at = np.arange(21) * (len(x) / 21) * (1 + direction * shift)
        below = np.floor(at)
        i = below.astype(int)
        x = weigh(x[i], x[np.minimum(i + 1, len(x) - 1)], (at - below)[:, None]).T
    return x


@both_types
@pytest.mark.parametrize("weigh", [lambda a, b, t: a, lambda a, b, t: a + (b - a) * t])
def test_resizing(weigh, dtype):
    op, sizes = Op(partial(resized, weigh=weigh), "rows n"), {"rows": 9, "n": 6}
    for shift in (2e-7, -2e-7):
        check(op, dtype, partial(resized, weigh=weigh, shift=shift), **sizes).assert_ok()
    assert not check(op, dtype, partial(resized, weigh=weigh, shift=0.03), **sizes).ok


def test_interpolation_may_take_a_little_from_across_a_boundary():
    def interpolated(x, g):
        i = np.floor(g * 0.1).astype(int)
        return x[i] + (x[i + 1] - x[i]) * (g * 0.1 - i)

    op, inputs = Op(interpolated, "n, m"), (f32([1000, 0, 0]), f32([10]))
    assert [passes(op, inputs, f32([y])) for y in (0, 6e-5, 0.01)] == [True, True, False]


@pytest.mark.parametrize("order_of", [lambda p: np.argsort(-p), lambda p: np.argsort(p)[::-1]])
def test_a_boundary_among_tied_keys(order_of):
    def kept(p):
        order = order_of(p)
        return spread(np.where(np.cumsum(p[order]) < 0.6, p[order], 0), order, p)

    for p in (f32([0.4, 0.2, 0.2, 0.2]), f32([0.39999998, 0.2, 0.2, 0.2])):
        masks = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1], [1, 1, 1, 0]]
        assert [passes(Op(kept, "n"), (p,), p * f32(m)) for m in masks] == [True] * 4 + [False]


def test_tolerances_for_any_choice():
    def allowed(op, *inputs):
        run = partial(expected_of_layer, op, inputs, None, stated_precision("float32"))
        return [[e.allowed.tolist() for e in r.values()] for r in (for_any_choice(run), run())]

    op = Op(lambda x: (x.max(-1), x.argmax(-1)), "rows n")
    wide, strict = allowed(op, f32([[1, 1, 2], [3, 1, 2]]))
    assert wide == strict
    wide, strict = allowed(op, f32([[2, 1, 2], [3, 1, 2]]))
    assert wide == [strict[0], [np.inf, 0]]
    op = Op(lambda p, u: np.searchsorted(np.cumsum(p), u), "n, rows")
    assert allowed(op, f32([0.1, 0.2, 0.7]), f32([0.3, 0.5])) == [[[1, 0]], [[0, 0]]]
