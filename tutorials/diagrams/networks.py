"""Diagrams of blocks that are made of layers. Data flows from the top to the bottom."""

from collections.abc import Sequence
from itertools import pairwise

from matplotlib.axes import Axes

from diagrams.drawing import BLUE, INK, ORANGE, PALE, Point, arrow, box, canvas, label

BOX_HEIGHT = 0.8
PITCH = 1.25  # from the middle of one box to the middle of the next
RESIDUAL_WIDTH = 3.0  # The residual path is drawn thicker than the other lines.


def _node(ax: Axes, middle: Point, width: float, text: str, fill: str = PALE) -> None:
    x, y = middle
    box(ax, (x - width / 2, y - BOX_HEIGHT / 2), (width, BOX_HEIGHT), text, fill)


def _route(ax: Axes, *points: Point, linewidth: float = 1.0) -> None:
    """Straight lines through the points, with an arrowhead at the last."""
    ax.plot(*zip(*points[:-1], strict=True), color=INK, linewidth=linewidth)
    arrow(ax, *points[-2:], linewidth=linewidth)


def _chain(ax: Axes, first: Point, width: float, texts: Sequence[str], fill: str = PALE) -> float:
    """Boxes under one another, joined by arrows. Gives the y of the last one's bottom edge."""
    x, y = first
    middles = [y + PITCH * position for position in range(len(texts))]
    for middle, text in zip(middles, texts, strict=True):
        _node(ax, (x, middle), width, text, fill)
    for upper, lower in pairwise(middles):
        arrow(ax, (x, upper + BOX_HEIGHT / 2), (x, lower - BOX_HEIGHT / 2))
    return middles[-1] + BOX_HEIGHT / 2


def draw_gated_residual_network() -> None:
    """y = norm(x + glu(fc2(elu(fc1(x))))), with the inside of the GLU."""
    ax, half = canvas(12, 13.2), BOX_HEIGHT / 2
    path, branch, gate, value = 1.6, 7.4, 5.5, 9.3  # the x of each column

    label(ax, (path, 0.4), "x", weight="bold")
    _route(ax, (path, 1.1), (branch, 1.1), (branch, 2 - half))
    bottom = _chain(ax, (branch, 2), 3.4, ["fc1: linear", "ELU", "fc2: linear"])

    box(ax, (3.4, 5.25), (8, 4.3), fill="none", linestyle="--")
    label(ax, (10.7, 9.1), "GLU", weight="bold")
    for column in (gate, value):
        _route(ax, (branch, bottom), (branch, 5.6), (column, 5.6), (column, 6.5 - half))
    gate_bottom = _chain(ax, (gate, 6.5), 3.4, ["gate: linear", "sigmoid"], BLUE)
    value_bottom = _chain(ax, (value, 6.5), 3.4, ["value: linear"])
    _node(ax, (branch, 8.8), BOX_HEIGHT, "×", BLUE)
    _route(ax, (gate, gate_bottom), (gate, 8.8), (branch - half, 8.8))
    _route(ax, (value, value_bottom), (value, 8.8), (branch + half, 8.8))
    label(ax, (gate - 0.9, 8.7), "0 to 1")

    _route(ax, (branch, 8.8 + half), (branch, 10.3), (path + half, 10.3))
    label(ax, (4.8, 10.7), "update")
    arrow(ax, (path, 0.8), (path, 10.3 - half), linewidth=RESIDUAL_WIDTH)
    label(ax, (path - 0.5, 5.5), "the residual path", rotation=90)
    _node(ax, (path, 10.3), BOX_HEIGHT, "+", ORANGE)
    arrow(ax, (path, 10.3 + half), (path, 11.55 - half))
    _node(ax, (path, 11.55), 2.8, "layer norm")
    arrow(ax, (path, 11.55 + half), (path, 12.45))
    label(ax, (path, 12.75), "y", weight="bold")


def draw_transformer_block(width: int, heads: int) -> None:
    """A block of GPT-2, with the count of numbers that each part gives out for a token."""
    ax, half = canvas(12, 14.6), BOX_HEIGHT / 2
    stream, branch, counts = 1.3, 5.6, 8.3  # the x of each column
    attention = {
        "ln_1: layer norm": f"{width:,}",
        "qkv: linear": f"3 × {heads} × {width // heads}",
        f"attention, {heads} heads": f"{heads} × {width // heads}",
        "out: linear": f"{width:,}",
    }
    mlp = {
        "ln_2: layer norm": f"{width:,}",
        "up: linear": f"{4 * width:,}",
        "GELU": f"{4 * width:,}",
        "down: linear": f"{width:,}",
    }
    branches = [("between tokens", attention, BLUE), ("each token alone", mlp, PALE)]

    label(ax, (stream, 0.4), "x", weight="bold")
    label(ax, (counts, 0.9), "numbers for\neach token", ha="left", style="italic")
    label(ax, (stream - 0.6, 4.2), f"the residual stream: {width:,}", rotation=90)
    top = 0.8
    for title, parts, fill in branches:
        fork, first = top + 0.4, top + 1.3
        _route(ax, (stream, fork), (branch, fork), (branch, first - half))
        bottom = _chain(ax, (branch, first), 4.8, list(parts), fill)
        for position, count in enumerate(parts.values()):
            label(ax, (counts, first + PITCH * position), count, ha="left")
        label(ax, (branch - 2.9, (first - half + bottom) / 2), title, rotation=90, style="italic")

        join = bottom + 0.5
        _route(ax, (branch, bottom), (branch, join), (stream + half, join))
        arrow(ax, (stream, top), (stream, join - half), linewidth=RESIDUAL_WIDTH)
        _node(ax, (stream, join), BOX_HEIGHT, "+", ORANGE)
        top = join + half
    arrow(ax, (stream, top), (stream, top + 0.9), linewidth=RESIDUAL_WIDTH)
    label(ax, (stream + 0.5, top + 0.6), "to the next block", ha="left")
