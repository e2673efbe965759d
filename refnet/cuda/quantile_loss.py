"""The quantile, or pinball, loss."""

from numba import cuda
from numpy import float64

from refnet.cuda.grid import Array, cover, launch
from refnet.cuda.runtime.arrays import DeviceArray, empty, empty_like

__all__ = ["quantile_loss_backward", "quantile_loss_forward"]


def quantile_loss_forward(
    predictions: DeviceArray, target: DeviceArray, slopes: DeviceArray
) -> tuple[DeviceArray, tuple[DeviceArray]]:
    losses, loss = empty_like(target), empty((), predictions.dtype)
    blocks, threads = cover(len(target))
    launch(quantile_loss_forward_kernel)[blocks, threads](predictions, target, slopes, losses)
    blocks, threads = cover(1)
    launch(mean_loss_kernel)[blocks, threads](losses, loss)
    return loss, (losses,)


@cuda.jit
def quantile_loss_forward_kernel(
    predictions: Array, target: Array, slopes: Array, losses: Array
) -> None:
    """One thread computes the loss of one row."""
    rows, quantiles = predictions.shape
    i = cuda.grid(1)
    if i < rows:
        total = float64(0)
        for j in range(quantiles):
            error = predictions[i, j] - target[i, 0]
            total += _slope(error, slopes[0, j], slopes[1, j]) * error
        losses[i, 0] = total


@cuda.jit
def mean_loss_kernel(losses: Array, loss: Array) -> None:
    """The only thread adds up the losses of all the rows."""
    total = float64(0)
    for i in range(len(losses)):
        total += losses[i, 0]
    loss[0] = total / max(len(losses), 1)


def quantile_loss_backward(
    dloss: DeviceArray, predictions: DeviceArray, target: DeviceArray, slopes: DeviceArray
) -> DeviceArray:
    rows, quantiles = predictions.shape
    dpredictions = empty_like(predictions)
    blocks, threads = cover(quantiles, rows)
    launch(quantile_loss_backward_kernel)[blocks, threads](
        dloss, predictions, target, slopes, dpredictions
    )
    return dpredictions


@cuda.jit
def quantile_loss_backward_kernel(
    dloss: Array, predictions: Array, target: Array, slopes: Array, dpredictions: Array
) -> None:
    """One thread computes one element of dpredictions."""
    rows, quantiles = predictions.shape
    j, i = cuda.grid(2)
    if i < rows and j < quantiles:
        error = predictions[i, j] - target[i, 0]
        dpredictions[i, j] = dloss[0] / rows * _slope(error, slopes[0, j], slopes[1, j])


@cuda.jit(device=True)
def _slope(error: float, below: float, above: float) -> float:
    """At the target, take the mean of the two slopes. Adding the error there propagates NaN."""
    return below if error < 0 else above if error > 0 else (below + above) / 2 + error
