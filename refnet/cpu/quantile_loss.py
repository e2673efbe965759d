"""The quantile, or pinball, loss (Koenker and Bassett, 1978).

For the quantile q it is a V with its point at the target: its slope is -q below the target, and
1 - q above. The slopes balance where a fraction q of the targets lie below the prediction.
"""

import numpy as np

from refnet.cpu.primitives import Array, row_sum

__all__ = ["quantile_loss_backward", "quantile_loss_forward"]


def quantile_loss_forward(
    predictions: Array, target: Array, slopes: Array
) -> tuple[Array, tuple[Array]]:
    """loss = mean(losses), where losses = sum(slope * (predictions - target)) over the quantiles.

    predictions: (rows, quantiles). target, losses: (rows, 1). loss: (), and 0 for no rows.
    slopes: (2, quantiles), below and above the target.
    """
    error = predictions - target
    losses = row_sum(_slope(error, slopes[0], slopes[1]) * error)
    return losses.sum() / max(losses.shape[0], 1), (losses,)


def quantile_loss_backward(dloss: Array, predictions: Array, target: Array, slopes: Array) -> Array:
    """dpredictions = dloss / rows * slope.

    dloss: (). The rest are as in the forward pass.
    """
    error = predictions - target
    return dloss / error.shape[0] * _slope(error, slopes[0], slopes[1])


def _slope(error: Array, below: Array, above: Array) -> Array:
    """At the target, take the mean of the two slopes. Adding the error there propagates NaN."""
    return np.where(error < 0, below, np.where(error > 0, above, (below + above) / 2 + error))
