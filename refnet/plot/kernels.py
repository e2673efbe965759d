"""The roofline: what limits a kernel, memory or arithmetic."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from refnet.plot import style


def roofline(intensities: Mapping[str, float], balance: float, ax: Axes | None = None) -> Axes:
    """The most that kernels with these FLOPs per byte could use of a GPU's arithmetic.

    `balance` is the GPU's peak FLOP/s over its bytes/s. The points are bounds, not measurements.
    The model is from Williams, Waterman and Patterson, "Roofline" (2009).
    """
    values = [*style.named("roofline", intensities).values(), balance]
    if not all(0 < value < np.inf for value in values):
        raise ValueError(f"roofline: got {values}; expected positive intensities and balance")

    ax = style.axes(ax, (8, 3.8))
    corners = np.array([min(values) / 3, balance, max(values) * 6])
    keys = ax.plot(corners, np.minimum(corners / balance, 1), color="black", linewidth=1)
    for position, intensity in enumerate(intensities.values()):
        bound = min(intensity / balance, 1)
        keys += ax.plot(intensity, bound, linestyle="", markersize=8, **style.series(position))
    ax.set(title="Roofline: bounds, not measurements", xscale="log", yscale="log")
    ax.set(xlabel="FLOPs per byte of global memory", ylabel="fraction of peak arithmetic")
    ax.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.grid(alpha=0.25)
    roof = f"the roof, for {balance:g} FLOPs per byte"
    style.legend(ax, keys, [roof, *intensities], **style.BESIDE)
    return ax
