"""Which inputs a part of y = x @ w.T needs.

In each diagram x lies to the left of y and w.T above it, so an output lines up with its inputs.
"""

import numpy as np
from matplotlib.axes import Axes

from diagrams.drawing import BLUE, ORANGE, PALE, WHITE, arrow, box, canvas, cells, label


def draw_one_output(size: int, row: int, col: int) -> None:
    """The row of x and the column of w.T that one thread reads."""
    ax = _draw_product(size, size, rows=[row], cols=[col], steps=range(size))
    label(ax, (1 + size / 2, 1 + size / 2), "one thread reads\na row of x and\na column of w.T")


def draw_block_tile(size: int, tile: int, step: int) -> None:
    """The middle tile of y, and the K tiles that its block holds at one step."""
    middle = size // tile // 2 * tile
    span, steps = range(middle, middle + tile), range(step * tile, (step + 1) * tile)
    ax = _draw_product(size, size, span, span, steps)
    far = size + 2
    for left, top in ((1, far), (far, 1), (far, far)):
        for i, j in np.ndindex(size // tile, size // tile):
            box(ax, (left + j * tile, top + i * tile), (tile, tile), fill="none", linewidth=2)
    after, centre = 1 + steps.stop, far + middle + tile / 2
    arrow(ax, (after + 0.2, centre), (after + tile - 0.5, centre), linewidth=3)
    arrow(ax, (centre, after + 0.2), (centre, after + tile - 0.5), linewidth=3)
    words = "a block holds a K tile\nof each input in\nshared memory, and\nthen moves on"
    label(ax, (1 + size / 2, 1 + size / 2), words)


def draw_register_tile(threads: int, each: int, step: int) -> None:
    """Thread (1, 1) of a square block, which has `each` × `each` outputs, at one value of k."""
    size, own = threads * each, [1 + threads * i for i in range(each)]
    ax = _draw_product(size, threads, own, own, [step], names=("x_tile", "w_tile.T", "tile of y"))
    words = f"{2 * each} reads\nserve\n{each * each} outputs"
    label(ax, (1 + threads / 2, 1 + threads / 2), words)


def _draw_product(
    size: int,
    depth: int,
    rows: range | list[int],
    cols: range | list[int],
    steps: range | list[int],
    names: tuple[str, str, str] = ("x", "w.T", "y"),
) -> Axes:
    """Mark these outputs. Their inputs are blue at these steps in k, and pale at the others."""
    far = depth + 2
    ax = canvas(far + size + 1, far + size + 1.3)
    in_rows, in_cols = np.isin(range(size), rows)[:, None], np.isin(range(size), cols)
    along_k = np.where(np.isin(range(depth), steps), BLUE, PALE)
    cells(ax, (1, far), fills=np.where(in_rows, along_k, WHITE))
    cells(ax, (far, 1), fills=np.where(in_cols, along_k[:, None], WHITE))
    cells(ax, (far, far), fills=np.where(in_rows & in_cols, ORANGE, WHITE))
    below = far + size + 0.65
    places = (1 + depth / 2, below), (far + size / 2, 0.45), (far + size / 2, below)
    for place, name in zip(places, names, strict=True):
        label(ax, place, name, size=15)
    return ax
