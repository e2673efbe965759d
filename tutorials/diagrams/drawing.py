"""What the diagrams are made of: a canvas, boxes, arrows and grids of cells.

On a canvas x grows to the right and y grows downwards, as the columns and rows of a matrix do.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle
from numpy.typing import ArrayLike

Point = tuple[float, float]

# These fills differ in lightness, so they stay apart without colour vision. Black reads on each.
WHITE, PALE, BLUE, ORANGE = "#FFFFFF", "#E8EEF3", "#A6D3F0", "#E69F00"
INK = "#222222"

# A phone shrinks the figure to about half of this width, and the text must still be legible.
INCHES_WIDE = 6.4
FONT_SIZE = 13


def canvas(width: float, height: float) -> Axes:
    """A new, blank figure that reaches from (0, 0) at the top left to (width, height)."""
    size = INCHES_WIDE, INCHES_WIDE * height / width
    ax = plt.figure(figsize=size, layout="none").add_axes((0, 0, 1, 1))
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax


def label(ax: Axes, at: Point, text: object, **style: Any) -> None:
    """Text that is centred on a point. `style` goes to `Axes.text`."""
    defaults = {"ha": "center", "va": "center", "size": FONT_SIZE, "color": INK}
    ax.text(*at, str(text), **defaults | style)


def box(
    ax: Axes,
    corner: Point,
    size: Point,
    text: object = "",
    fill: str = PALE,
    font_size: float = FONT_SIZE,
    **style: Any,
) -> None:
    """A rectangle, given its top left corner, with text in its middle.

    `style` goes to `Rectangle`. With `fill="none"` and a `linewidth`, it outlines what is there.
    """
    (left, top), (width, height) = corner, size
    defaults = {"facecolor": fill, "edgecolor": INK, "clip_on": False}
    ax.add_patch(Rectangle(corner, width, height, **defaults | style))
    if text != "":
        label(ax, (left + width / 2, top + height / 2), text, size=font_size)


def arrow(ax: Axes, start: Point, end: Point, bend: float = 0, **style: Any) -> None:
    """An arrow, which a `bend` such as 0.3 or -0.3 curves. `style` goes to `FancyArrowPatch`."""
    defaults = {"arrowstyle": "-|>", "mutation_scale": 14, "color": INK, "shrinkA": 0, "shrinkB": 0}
    curve = f"arc3,rad={bend}"
    ax.add_patch(FancyArrowPatch(start, end, connectionstyle=curve, **defaults | style))


def cells(
    ax: Axes,
    corner: Point,
    texts: ArrayLike = "",
    fills: ArrayLike = WHITE,
    cell: Point = (1, 1),
    font_size: float = FONT_SIZE,
) -> None:
    """A row or a matrix of cells, whose shape is that of `texts` and `fills` broadcast together."""
    (left, top), (width, height) = corner, cell
    texts, fills = np.broadcast_arrays(*np.atleast_2d(texts, fills))
    for (row, col), fill in np.ndenumerate(fills):
        at = left + col * width, top + row * height
        box(ax, at, cell, str(texts[row, col]), str(fill), font_size, linewidth=0.6)
