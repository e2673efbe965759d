"""What a formula costs, the lengths that it names, and assignments that copy nothing."""

import math
import tracemalloc

import numpy as np
import pytest

from refnet.testing import Op, assert_matches, check_gradients


def cost(reference, *shape, budget=6e6):
    return Op(reference, " ".join("abc"[: len(shape)])).cost([np.ones(shape)], budget)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x[:, None] - x,
        lambda x: x[:, None] @ x[None],
        lambda x: np.where(x[:, None] > 0, x, 0),
        lambda x: np.zeros((len(x), len(x))),
        lambda x: np.zeros_like(x, shape=(len(x), len(x))),
        lambda x: np.tri(len(x)),
        lambda x: np.arange(len(x) ** 2),
        lambda x: np.diag(x),
        lambda x: np.tile(x, len(x)),
        lambda x: np.repeat(x, len(x)),
        lambda x: np.pad(x[None], len(x) // 2),
        lambda x: np.stack([x] * len(x)),
        lambda x: np.meshgrid(x, x)[0],
        lambda x: x[None][np.zeros(len(x), int)],
        lambda x: np.take(x[None], np.zeros(len(x), int), 0),
    ],
)
def test_a_run_stops_before_it_makes_too_large_an_array(reference):
    assert cost(reference, 30).work < 10_000
    tracemalloc.start()
    try:
        assert cost(reference, 4000).work == math.inf
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def scan(x):
    y = np.zeros(x.shape)
    for t in range(x.shape[1]):
        y[:, t] += y[:, t - 1] / 2 + x[:, t]
    return y


def test_a_loop_that_fills_an_array_costs_as_much_as_its_steps():
    assert cost(scan, 8, 200).work <= 2 * cost(scan, 8, 100).work < 20_000
    stopped = cost(scan, 8, 100_000)
    assert stopped.work == math.inf
    assert stopped.calls < 2000


def test_the_users_error_is_raised_and_an_unknown_function_is_not():
    with pytest.raises(ValueError, match="raised IndexError"):
        cost(lambda x: x[9], 3)
    assert cost(lambda x: np.fft.fft(x).real, 50).work == 1000


def distance(x):
    return np.arange(len(x))[:, None] - np.arange(len(x))


@pytest.mark.parametrize(
    ("reference", "constants"),
    [
        (lambda x: distance(x) < 1024, {(1024, (3, 3))}),
        (lambda x: distance(x) * 1.0 >= -100.0, {(100, (3, 3))}),
        (lambda x: np.minimum(np.arange(3) // np.int32(512), 128), {(512, (3,)), (128, (3,))}),
        (lambda x: np.subtract(*np.indices(x.shape)) > 64, {(64, (3, 5))}),
        (lambda x: np.triu(x, -32) + np.tri(3, 5, k=48), {(32, (3, 5)), (48, (3, 5))}),
        (lambda x: np.roll(x, (1, 20), (0, 1))[None, ..., :-40], {(20, (3, 5)), (40, (5,))}),
        (lambda x: (x < 100) + x[:, :8] / 64, set()),
        (lambda x: distance(x) * 32 + distance(x) / 64.0 < 20.5, set()),
    ],
)
def test_the_numbers_that_positions_are_held_against(reference, constants):
    assert cost(reference, 3, 5).constants == constants


def read_between_writes(x):
    y = x * 2
    y[0] = x[1]
    square, row = y * y, y[1] * y[2]
    y[1] = 3 * x[0, :1]
    y[[2, 0, 2]] = x * x
    y[:, 1:] += y[:, :-1] * row[1:]
    y[::-1] = y * x
    return y + square


@pytest.mark.parametrize("reference", [scan, read_between_writes])
def test_an_assignment_spoils_nothing_that_the_backward_pass_needs(reference, rng):
    op, x = Op(reference, "rows n"), rng.normal(size=(3, 4))
    check_gradients(op, x).assert_ok()
    assert_matches(op, (x,), reference(x))


@pytest.mark.parametrize("size", [100, 2**30 + 1])
def test_a_product_of_integers_is_exact(size):
    op = Op(lambda a: a @ a.T, "rows n: index below 2000000000")
    a = np.array([[size, 1], [3, size]])
    assert_matches(op, (a,), a @ a.T)
