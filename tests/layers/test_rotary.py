import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype
from tests.helpers import assert_close, run


def by_complex_numbers(x, positions, base, interleaved):
    """In long double. `positions` broadcasts against all of x's axes but the last."""
    pairs = x.shape[-1] // 2
    order = (
        np.arange(2 * pairs).reshape(pairs, 2).T.ravel() if interleaved else np.arange(2 * pairs)
    )
    a, b = np.split(x[..., order].astype(np.longdouble), 2, axis=-1)
    angles = positions[..., None] / np.longdouble(base) ** (np.arange(pairs) / np.longdouble(pairs))
    turned = (a + 1j * b) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)[..., np.argsort(order)].astype(float)


@pytest.mark.thorough(dtype=["float16", "float32"])
def test_the_angle_is_never_rounded_to_16_bits(device, dtype):
    y = refnet.RotaryEmbedding(interleaved=True).on(device)(np.array([[1, 0]], dtype), [1001])
    assert_close(y, [[-0.391940, 0.919991]], rtol=0, atol=2e-3 if dtype.itemsize == 2 else 1e-6)


def test_the_two_pairings_by_hand():
    """At position 1 with a base of 4, the first pair turns by 1 and the second by 1 / 2."""
    x, cos, sin = [[1, 2, 0, 0]], np.cos([1, 0.5]), np.sin([1, 0.5])
    halves = [cos[0], 2 * cos[1], sin[0], 2 * sin[1]]
    assert_close(refnet.RotaryEmbedding(4)(x, [1]), [halves], rtol=1e-14)
    neighbours = [cos[0] - 2 * sin[0], sin[0] + 2 * cos[0], 0, 0]
    assert_close(refnet.RotaryEmbedding(4, True)(x, [1]), [neighbours], rtol=1e-14)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "storage"),
    [
        ((2, 3, 7, 6), "float32"),
        ((3, 2, 37, 80), "bfloat16"),
        ((1, 1, 2, 4104), "float32"),
        ((1, 2, 1, 4102), "bfloat16"),
    ],
)
@pytest.mark.thorough(device=["cpu"])
def test_all_digits_are_kept_up_to_the_last_position(shape, interleaved, storage, device, rng):
    x = rng.uniform(-1, 1, shape).astype(as_dtype(storage))
    positions = rng.integers(2**24, size=(shape[0], shape[2]))
    layer = refnet.RotaryEmbedding(5e5, interleaved).on(device)
    y, (dx, dpositions), _ = run(layer, x, positions, dy=x)
    atol = 5e-7 if storage == "float32" else 4e-3
    for got, sign in ((y, 1), (dx, -1)):
        expected = by_complex_numbers(x.astype(float), sign * positions[:, None], 5e5, interleaved)
        assert_close(got, expected, rtol=0, atol=atol)
    assert dpositions is None


def test_a_score_depends_only_on_the_distance(rng):
    q, k = rng.normal(size=(2, 1, 8))
    layer = refnet.RotaryEmbedding()
    scores = [np.vdot(layer(q, [start + 5]), layer(k, [start])) for start in (0, 3, 1000)]
    assert_close(scores, [scores[0]] * 3, rtol=1e-10)
    assert scores[0] != pytest.approx(np.vdot(q, k))


@pytest.mark.parametrize("lead", [(), (1,), (1, 1), (3,), (3, 1), (3, 3)])
def test_the_first_axes_of_the_positions_are_the_first_of_x(lead, rng):
    """NumPy's broadcasting would give (batch, time) to the heads, which here are as many."""
    x, positions = rng.normal(size=(3, 3, 4, 2)), rng.integers(99, size=(*lead, 4))
    aligned = positions.reshape(*lead, *[1] * (2 - len(lead)), 4)
    expected = by_complex_numbers(x, aligned, 1e4, False)
    assert_close(refnet.RotaryEmbedding()(x, positions), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_an_empty_axis(shape, device):
    y, (dx,), _ = run(refnet.RotaryEmbedding().on(device), np.ones(shape, np.float32))
    assert y.shape == dx.shape == shape


@pytest.mark.parametrize(
    ("shape", "positions", "message"),
    [
        ((2, 3), None, "x has shape .*; expected an even number of features"),
        ((4,), None, r"x has shape \(4,\); expected \(..., time, features\)"),
        ((2, 4), [0], r"positions has shape \(1,\); expected \(2,\)"),
        ((2, 4), 1, r"positions has shape \(\)"),
        ((2, 3, 1, 4), [[0]] * 3, r"positions has shape \(3, 1\)"),
        ((2, 4), [0, -1], r"positions\[1\] is -1; expected a whole number from 0 to 16777215"),
        ((2, 4), [0.5, 1], r"positions\[0\] is 0.5"),
        ((2, 4), [0, 2**24], r"positions\[1\] is 16777216"),
    ],
)
def test_bad_input_is_named(shape, positions, message):
    with pytest.raises(ValueError, match=f"^RotaryEmbedding: {message}"):
        refnet.RotaryEmbedding()(np.ones(shape), positions)
