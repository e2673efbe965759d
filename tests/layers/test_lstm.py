import math

import numpy as np
import pytest

import refnet
from tests.helpers import assert_close, f32, run


def with_gates(i, f, g, o):
    """One unit, whose gates are constant."""
    layer = refnet.LSTM(1, 1, weight_init=0)
    layer.params["bias_ih"] = [i, f, g, o]
    return layer


def test_one_step_by_hand(device):
    # The sigmoids are 1/2, 3/4 and 1/4, and the tanh is 3/5.
    layer = with_gates(0, math.log(3), math.log(2), -math.log(3)).on(device)
    y, h, c = layer([[[0]]], [[0]], [[2]])
    assert_close(c, [[3 / 4 * 2 + 1 / 2 * 3 / 5]])
    assert_close(h, [[math.tanh(1.8) / 4]])
    assert_close(y, [[[math.tanh(1.8) / 4]]])


def test_a_sequence_may_be_read_in_two_parts(device, rng):
    layer, x = refnet.LSTM(3, 5, seed=0).on(device), f32(rng.normal(size=(2, 4, 3)))
    whole = layer(x)
    first, *state = layer(x[:, :1])
    rest, *state = layer(x[:, 1:], *state)
    for got, expected in zip((np.hstack([first, rest]), *state), whole, strict=True):
        assert_close(got, np.asarray(expected), atol=1e-6)


def test_no_time_steps_pass_the_state_and_its_gradient_through(device):
    layer = refnet.LSTM(3, 2).on(device)
    dy = (None, [[5, 6]], [[7, 8]])
    (y, h, c), (dx, dh, dc), grads = run(layer, np.ones((1, 0, 3), "f4"), [[1, 2]], [[3, 4]], dy=dy)
    assert (y.shape, dx.shape) == ((1, 0, 2), (1, 0, 3))
    assert np.hstack([h, c, dh, dc]).tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert not any(grad.any() for grad in grads.values())


def test_float16_keeps_its_state_in_float32(device):
    """Each step adds 1/2 to c, which in float16 would be lost beside 2048."""
    layer = with_gates(0, 100, 100, 0).astype("float16").on(device)
    assert float(np.asarray(layer(np.zeros((1, 4, 1), int), [[0]], [[2048]])[2])[0, 0]) == 2050


def test_a_nearly_open_gate_still_has_a_gradient(device):
    _, _, grads = run(
        with_gates(0, 30, 0, 0).on(device), [[[0]]], [[0]], [[1]], dy=(None, None, [[1]])
    )
    assert_close(grads["bias_hh"], [0, math.exp(-30), 0.5, 0])


@pytest.mark.parametrize(
    ("dy", "kind", "message"),
    [
        (np.ones((1, 1, 2)), TypeError, r"dy is not a tuple; expected a tuple \(dy, dh_n, dc_n\)"),
        ((None, None), ValueError, "dy has 2 entries"),
        (
            (None, [1], None),
            ValueError,
            r"dy\[1\] has shape \(1,\); expected the output's, \(1, 2\)",
        ),
    ],
)
def test_dy_must_match_the_three_outputs(dy, kind, message, device):
    with pytest.raises(kind, match=f"LSTM: {message}"):
        run(refnet.LSTM(1, 2).on(device), [[[0]]], dy=dy)
