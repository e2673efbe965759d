"""What the plots share."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which stay apart without full colour vision.
BLUE, RED = "#0072B2", "#D55E00"
_COLORS = [BLUE, RED, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osv^DPX*"

BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 3.5}


def axes(ax: Axes | None, size: tuple[float, float] = (7, 3.6)) -> Axes:
    return ax or plt.subplots(figsize=size, layout="constrained")[1]


def series(position: int) -> dict[str, Any]:
    """A colour and a marker, either of which is enough to tell the series from its neighbours."""
    return {"color": _COLORS[position % len(_COLORS)], "marker": _MARKERS[position % len(_MARKERS)]}


def legend(ax: Axes, keys: Sequence[Artist], names: Sequence[str], **placement: Any) -> None:
    for text in ax.legend(keys, names, frameon=False, **placement).get_texts():
        text.set_parse_math(False)  # a $ in a name is only a $


def whole_ticks(*directions: Any) -> None:
    for direction in directions:
        direction.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def log_curves(plot: str, ax: Axes, x: ArrayLike, curves: Mapping[str, ArrayLike]) -> None:
    """Named curves on a logarithmic y axis, where a 0 leaves a gap."""
    x = numbers(plot, "the x axis", x, ndim=1)
    lines = []
    for position, (name, curve) in enumerate(named(plot, curves).items()):
        y = numbers(plot, repr(name), curve, ndim=1)
        if len(y) != len(x):
            raise ValueError(f"{plot}: {name!r} has {len(y)} values; expected {len(x)}")
        lines += ax.plot(x, np.where(y > 0, y, np.nan), markersize=5, **series(position))
    ax.set_yscale("log")
    ax.grid(alpha=0.25)
    legend(ax, lines, list(curves), **BESIDE)


def named(plot: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not given:
        came = "nothing to draw" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise TypeError(f"{plot}: got {came}; expected a dict from names to values")
    return given


def numbers(plot: str, name: str, given: ArrayLike, ndim: int) -> np.ndarray:
    array = np.asarray(given, np.float64)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{plot}: {name} has shape {array.shape}; expected {ndim}-D and not empty")
    return array
