import numpy as np

import refnet
from tests.helpers import assert_close, f32, run


def test_by_hand(device):
    layer = refnet.QuantileLoss((0.1, 0.75)).on(device)
    predictions = f32([[1, 2], [7, 5]])  # too low by 3 and 2; too high by 2, and just right
    for target in ([4, 5], [[4], [5]]):
        loss, (dpredictions, dtarget), _ = run(layer, predictions, target, dy=2.0)
        assert_close(loss, (0.1 * 3 + 0.75 * 2 + 0.9 * 2) / 2)
        assert_close(dpredictions, [[-0.1, -0.75], [0.9, (0.25 - 0.75) / 2]])
        assert dtarget is None
    assert_close(layer.forward(predictions, [4, 6])[1].losses, [1.8, 0.9 + 0.75])


def test_the_loss_is_least_at_the_quantile():
    layer, target = refnet.QuantileLoss([0.9]), np.arange(101.0)
    assert np.argmin([layer(np.full((101, 1), guess), target) for guess in target]) == 90


def test_an_extreme_quantile_keeps_its_digits(device):
    assert_close(refnet.QuantileLoss([0.99999]).on(device)(f32([1]), 0), 1e-5, rtol=1e-6)


def test_infinity_and_nan(device):
    layer = refnet.QuantileLoss([0.25]).on(device)
    loss, (dpredictions, _), _ = run(layer, f32([[0], [0], [0]]), [np.inf, -np.inf, np.nan], dy=3.0)
    assert np.isnan(loss)
    assert_close(dpredictions, [[-0.25], [0.75], [np.nan]])
    assert float(layer(f32([0]), np.inf)) == np.inf
