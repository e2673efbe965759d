"""Plots of derivatives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike

from refnet.plot import style

_POSITIVE: dict[str, Any] = {"facecolor": style.BLUE, "edgecolor": style.BLUE}
_NEGATIVE: dict[str, Any] = {"facecolor": "none", "edgecolor": style.RED}


def jacobian(matrix: ArrayLike, ax: Axes | None = None, largest: float | None = None) -> Axes:
    """matrix[i, j] = ∂y[i]/∂x[j] as a square: its area is the size, and a hollow one is negative.

    An entry as large as `largest` fills its cell. Give several plots the same to compare them.
    """
    matrix = style.numbers("jacobian", "the matrix", matrix, ndim=2)
    if not np.isfinite(matrix).all():
        raise ValueError("jacobian: the matrix holds NaN or infinity; expected finite numbers")
    if largest is None:
        largest = float(np.abs(matrix).max()) or 1.0
    if not largest > 0:
        raise ValueError(f"jacobian: largest is {largest}; expected a positive number")

    ax = style.axes(ax, (4.4, 4.4))
    for i, j in np.argwhere(matrix):
        side = 0.9 * np.sqrt(abs(matrix[i, j]) / largest)
        corner = (j - side / 2, i - side / 2)
        look = _POSITIVE if matrix[i, j] > 0 else _NEGATIVE
        ax.add_patch(Rectangle(corner, side, side, **look))

    rows, cols = matrix.shape
    ax.set(xlim=(-0.5, cols - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal")
    ax.set(title="Jacobian ∂y[i]/∂x[j]", xlabel="input j", ylabel="output i")
    style.whole_ticks(ax.xaxis, ax.yaxis)
    keys, names = [Patch(**_POSITIVE), Patch(**_NEGATIVE)], ["positive", "negative"]
    scale = f"a full cell is {largest:.3g}"
    style.legend(ax, keys, names, title=scale, ncols=2, **style.BELOW)
    return ax


def gradient_check(
    steps: ArrayLike, errors: Mapping[str, ArrayLike], ax: Axes | None = None
) -> Axes:
    """How far each named gradient is from finite differences, at each size of step.

    A correct gradient makes a V, between rounding on the left and curvature on the right. A wrong
    one makes a plateau.
    """
    ax = style.axes(ax)
    style.log_curves("gradient_check", ax, steps, errors)
    ax.set(title="Gradient check", xscale="log", xlabel="step")
    ax.set_ylabel("distance from finite differences")
    return ax
