"""Two ways in which threads add up their values in a few rounds."""

import numpy as np
from matplotlib.axes import Axes

from diagrams.drawing import BLUE, ORANGE, WHITE, arrow, canvas, cells, label

_LEFT, _TOP, _HEIGHT, _ROUND = 2.2, 0.8, 0.7, 1.8


def draw_tree(values: np.ndarray) -> None:
    """In each round, the first half of the lanes that are left add the second half's values."""
    ax, lanes = _start(values), np.arange(len(values))
    for number, distance in enumerate(_distances(values)[::-1]):
        adds = lanes < distance
        values = values + adds * np.roll(values, -distance)
        _draw_round(ax, number, distance, {lane: lane + distance for lane in range(distance)})
        fills = np.where(adds, ORANGE if distance == 1 else BLUE, WHITE)
        _draw_values(ax, number + 1, np.where(adds, values.astype(str), ""), fills)


def draw_butterfly(values: np.ndarray) -> None:
    """In each round, every lane adds the value of the lane whose number differs in one bit."""
    ax, lanes = _start(values), np.arange(len(values))
    for number, distance in enumerate(_distances(values)):
        values = values + values[lanes ^ distance]
        _draw_round(ax, number, distance, dict(enumerate(lanes ^ distance)))
        _draw_values(ax, number + 1, values, ORANGE if 2 * distance == len(values) else BLUE)


def _distances(values: np.ndarray) -> list[int]:
    """1, 2, 4 and so on, up to half the number of values."""
    return [2**bit for bit in range(len(values).bit_length() - 1)]


def _start(values: np.ndarray) -> Axes:
    ax = canvas(_LEFT + len(values) + 0.2, _TOP + len(_distances(values)) * _ROUND + _HEIGHT + 0.2)
    label(ax, (_LEFT - 0.2, _TOP / 2), "lane", ha="right")
    for lane in range(len(values)):
        label(ax, (_LEFT + lane + 0.5, _TOP / 2), lane)
    _draw_values(ax, 0, values, BLUE)
    return ax


def _draw_values(ax: Axes, row: int, values: np.ndarray, fills: np.ndarray | str) -> None:
    cells(ax, (_LEFT, _TOP + row * _ROUND), values, fills, cell=(1, _HEIGHT), font_size=15)


def _draw_round(ax: Axes, number: int, distance: int, partners: dict[int, int]) -> None:
    above, below = _TOP + number * _ROUND + _HEIGHT, _TOP + (number + 1) * _ROUND
    label(ax, (_LEFT - 0.2, (above + below) / 2), f"distance {distance}", ha="right")
    for lane, partner in partners.items():
        end = _LEFT + lane + 0.5, below
        arrow(ax, (end[0], above), end, arrowstyle="-", linestyle=":")
        arrow(ax, (_LEFT + partner + 0.5, above), end)
