"""Diagrams of attention: what the formula stores, and how flash attention divides the work."""

import numpy as np

from diagrams.drawing import BLUE, ORANGE, PALE, WHITE, arrow, box, canvas, cells, label


def draw_stored_arrays(length: int, features: int) -> None:
    """The formula's arrays to scale, and the three kernels that lead from one to the next."""
    side = 3.4
    thin = side * features / length
    ax, top = canvas(12, 5.7), 1.1
    lefts = {"q": 0.4, "k": 0.9, "scores": 2.1, "weights": 6.5, "v": 10.4, "y": 11.4}
    for name, left in lefts.items():
        if name in ("scores", "weights"):
            box(ax, (left, top), (side, side), f"{name}\n{length:,} × {length:,}", ORANGE)
        else:
            box(ax, (left, top), (thin, side), fill=BLUE)
            label(ax, (left + thin / 2, top - 0.4), name)

    below = top + side + 0.1
    steps = {"1. product": (0.9, 3.2), "2. softmax": (4.6, 7.4), "3. product": (9.0, 11.4)}
    for name, (start, end) in steps.items():
        arrow(ax, (start, below), (end, below), bend=0.3)
        label(ax, ((start + end) / 2, below + 0.8), name)


def draw_flash_tiles(tiles: int, block: int, turn: int) -> None:
    """The tiles of causal attention, at the moment when one block works on one tile of keys."""
    side, thin, left, top = 7.2 / tiles, 0.7, 3.0, 3.1
    right, bottom = left + 7.2, top + 7.2
    ax = canvas(12, bottom + 2.5)
    row, column = np.indices((tiles, tiles))

    # Each tile of scores shows the round of the loop in which its block computes it.
    fills = np.where(column > row, WHITE, np.where(row == block, BLUE, PALE))
    fills[block, turn] = ORANGE
    rounds = np.where(column > row, "", (column + 1).astype(str))
    cells(ax, (left, top), rounds, fills, cell=(side, side))
    box(ax, (left, top + block * side), ((block + 1) * side, side), fill="none", linewidth=3)
    hidden = {"backgroundcolor": WHITE, "style": "italic"}
    label(ax, (right - side, top + side / 2), "never computed", **hidden)

    for name, y in (("k", top - 2 * thin - 0.6), ("v", top - thin - 0.3)):
        cells(ax, (left, y), fills=np.where(column[0] == turn, ORANGE, PALE), cell=(side, thin))
        label(ax, (left - 0.4, y + thin / 2), name, weight="bold")
    arrow(ax, (left, 0.8), (right, 0.8))
    label(ax, ((left + right) / 2, 0.4), "each block loops over the keys")

    for name, x in (("q", left - thin - 0.3), ("y", right + 0.3)):
        cells(ax, (x, top), fills=np.where(row[:, :1] == block, BLUE, PALE), cell=(thin, side))
        box(ax, (x, top + block * side), (thin, side), fill="none", linewidth=3)
        label(ax, (x + thin / 2, bottom + 0.4), name, weight="bold")
    label(ax, ((left + right) / 2, bottom + 0.4), "scores, which are never stored")
    for number in range(tiles):
        weight = "bold" if number == block else "normal"
        label(ax, (1.0, top + (number + 0.5) * side), f"block {number}", weight=weight)

    key = {BLUE: f"the work of block {block}", ORANGE: "the tiles that it is using now"}
    for line, (fill, meaning) in enumerate(key.items()):
        y = bottom + 1.1 + 0.7 * line
        box(ax, (left, y), (0.5, 0.5), fill=fill, linewidth=3 if fill == BLUE else 0.6)
        label(ax, (left + 0.8, y + 0.25), meaning, ha="left")


def draw_score_owners(owners: dict[str, np.ndarray], lane: int) -> None:
    """Under each title, the lane that holds each score. One lane's scores are shaded."""
    gap = 1.4  # above each table, for its title
    columns = max(owner.shape[1] for owner in owners.values())
    ax = canvas(columns + 2.4, sum(len(owner) + gap for owner in owners.values()) + 1.2)
    bottom = 0.0
    for title, owner in owners.items():
        top, bottom = bottom + gap, bottom + gap + len(owner)
        label(ax, (1.2 + columns / 2, top - 0.55), title, weight="bold")
        cells(ax, (1.2, top), owner, np.where(owner == lane, ORANGE, WHITE))
        label(ax, (0.6, (top + bottom) / 2), "queries", rotation=90)
    label(ax, (1.2 + columns / 2, bottom + 0.6), "keys")
