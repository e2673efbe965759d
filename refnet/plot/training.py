"""Plots of training. Each takes a mapping from the name of a run to its figures."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from refnet.plot import style

# A wide pale line under a thin dark one, so that both show when two runs agree.
_RUN_STYLES: list[dict[str, Any]] = [
    {"linewidth": 4.5, "alpha": 0.35},
    {"linewidth": 1.2},
    {"linewidth": 1.2, "linestyle": "--"},
    {"linewidth": 1.2, "linestyle": ":"},
]


def loss_curves(losses: Mapping[str, Sequence[float]], ax: Axes | None = None) -> Axes:
    """The loss at each step of each run."""
    looks = _looks(len(style.named("loss_curves", losses)))
    ax = style.axes(ax)
    colors = cycle([style.BLUE, "black", style.RED, "#009E73"])
    lines = [
        ax.plot(curve, color=next(colors), **look)[0]
        for curve, look in zip(losses.values(), looks, strict=True)
    ]
    _label(ax, "Training loss", "loss")
    style.legend(ax, lines, list(losses))
    return ax


def gradient_norms(
    norms: Mapping[str, Mapping[str, Sequence[float]]], ax: Axes | None = None, points: int = 16
) -> Axes:
    """The norm of each layer's gradient, norms[run][layer][step], averaged down to `points`."""
    runs = [style.named("gradient_norms", r) for r in style.named("gradient_norms", norms).values()]
    layers = list(dict.fromkeys(layer for run in runs for layer in run))
    looks = _looks(len(runs))
    ax = style.axes(ax)

    keys = []
    for position, layer in enumerate(layers):
        for run, look in zip(runs, looks, strict=True):
            if layer in run:
                steps, means = (_average(v, points) for v in (range(len(run[layer])), run[layer]))
                ax.plot(steps, means, markersize=4, **style.series(position), **look)
        keys.append(Line2D([], [], markersize=5, **style.series(position)))
    keys += [Line2D([], [], color="black", **look) for look in looks]
    _label(ax, "Gradient norm by layer", "L2 norm")
    style.legend(ax, keys, [*layers, *norms], **style.BESIDE)
    return ax


def gradient_flow(norms: Mapping[str, ArrayLike], ax: Axes | None = None) -> Axes:
    """The norm of the gradient at each depth of each network, norms[network][depth]."""
    depths = max(map(np.size, style.named("gradient_flow", norms).values()))
    ax = style.axes(ax)
    style.log_curves("gradient_flow", ax, range(depths), norms)
    ax.set(title="Gradient flow", xlabel="depth, from the input", ylabel="L2 norm of the gradient")
    style.whole_ticks(ax.xaxis)
    return ax


def _average(values: Sequence[float], points: int) -> list[float]:
    return [part.mean() for part in np.array_split(values, points) if part.size]


def _looks(runs: int) -> list[dict[str, Any]]:
    return _RUN_STYLES[1:2] if runs == 1 else [_RUN_STYLES[i % 4] for i in range(runs)]


def _label(ax: Axes, title: str, quantity: str) -> None:
    ax.set(title=title, xlabel="step", ylabel=quantity, yscale="log")
    ax.grid(alpha=0.25)
