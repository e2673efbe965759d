"""Plots of forecasts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from refnet.plot import style


def forecast(
    past: ArrayLike,
    predicted: ArrayLike,
    actual: ArrayLike | None = None,
    quantiles: Sequence[float] = (0.1, 0.5, 0.9),
    ax: Axes | None = None,
) -> Axes:
    """A series, and the fan of its predicted quantiles, predicted[step, quantile], from time 0.

    The outermost two quantiles make a band, then the next two. One in the middle is a line.
    """
    past = style.numbers("forecast", "past", past, ndim=1)
    predicted = style.numbers("forecast", "predicted", predicted, ndim=2)
    horizon, count = predicted.shape
    if count != len(quantiles) or list(quantiles) != sorted(quantiles):
        came = f"predicted has {count} columns and the quantiles are {tuple(quantiles)}"
        raise ValueError(f"forecast: {came}; expected one for each column, in rising order")
    if actual is not None and np.shape(actual) != (horizon,):
        raise ValueError(f"forecast: actual has shape {np.shape(actual)}; expected {(horizon,)}")

    ax = style.axes(ax, (9, 3.6))
    future = np.arange(horizon)
    keys: list[Artist] = [*ax.plot(np.arange(-len(past), 0), past, color="black", linewidth=1)]
    names = ["past"]
    for low in range(count // 2):
        edges = predicted[:, low], predicted[:, -1 - low]
        keys.append(ax.fill_between(future, *edges, color=style.BLUE, alpha=0.25, linewidth=0))
        names.append(f"quantiles {quantiles[low]:g} to {quantiles[-1 - low]:g}")
    if count % 2:
        keys += ax.plot(future, predicted[:, count // 2], color=style.BLUE, linewidth=2)
        names.append(f"quantile {quantiles[count // 2]:g}")
    if actual is not None:
        keys += ax.plot(future, np.asarray(actual), "o", color="black", markersize=2.5)
        names.append("actual")

    ax.axvline(-0.5, color="gray", linestyle=":", linewidth=1)
    ax.set(title="Forecast", xlabel="steps from the start of the forecast", ylabel="value")
    ax.grid(alpha=0.25)
    style.legend(ax, keys, names, **style.BESIDE)
    return ax
