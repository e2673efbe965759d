"""Plots of training. Each takes a mapping from the name of a run to its figures."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

__all__ = ["gradient_norms", "loss_curves"]

# A wide pale line under a thin dark one, so that both show when two runs agree.
_RUN_STYLES: list[dict[str, Any]] = [
    {"linewidth": 4.5, "alpha": 0.35},
    {"linewidth": 1.2},
    {"linewidth": 1.2, "linestyle": "--"},
    {"linewidth": 1.2, "linestyle": ":"},
]
# Okabe and Ito's colours, which stay apart without full colour vision.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osv^DPX*"


def loss_curves(losses: Mapping[str, Sequence[float]], ax: Axes | None = None) -> Axes:
    """The loss at each step of each run."""
    ax = ax or plt.subplots()[1]
    colors = cycle(["#0072B2", "#000000", "#D55E00", "#009E73"])
    lines = [
        ax.plot(curve, color=next(colors), **style)[0]
        for curve, style in zip(losses.values(), _styles(len(losses)), strict=True)
    ]
    _label(ax, "Training loss", "loss", lines, list(losses))
    return ax


def gradient_norms(
    norms: Mapping[str, Mapping[str, Sequence[float]]], ax: Axes | None = None, points: int = 16
) -> Axes:
    """The norm of each layer's gradient, norms[run][layer][step], averaged down to `points`."""
    ax = ax or plt.subplots()[1]
    layers = list(dict.fromkeys(layer for run in norms.values() for layer in run))
    styles = _styles(len(norms))

    keys = []
    for position, layer in enumerate(layers):
        color, marker = _COLORS[position % len(_COLORS)], _MARKERS[position % len(_MARKERS)]
        for run, style in zip(norms.values(), styles, strict=True):
            if layer in run:
                steps, means = (_average(v, points) for v in (range(len(run[layer])), run[layer]))
                ax.plot(steps, means, color=color, marker=marker, markersize=4, **style)
        keys.append(Line2D([], [], color=color, marker=marker, markersize=5))
    keys += [Line2D([], [], color="black", **style) for style in styles]
    placement = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    _label(ax, "Gradient norm by layer", "L2 norm", keys, [*layers, *norms], **placement)
    return ax


def _average(values: Sequence[float], points: int) -> list[float]:
    return [part.mean() for part in np.array_split(values, points) if part.size]


def _styles(runs: int) -> list[dict[str, Any]]:
    return _RUN_STYLES[1:2] if runs == 1 else [_RUN_STYLES[i % 4] for i in range(runs)]


def _label(
    ax: Axes, title: str, quantity: str, keys: list[Line2D], names: list[str], **placement: Any
) -> None:
    ax.set(title=title, xlabel="step", ylabel=quantity, yscale="log")
    ax.grid(alpha=0.25)
    for text in ax.legend(keys, names, frameon=False, **placement).get_texts():
        text.set_parse_math(False)  # a $ in a name is only a $
