"""A picture, in characters, of where an output is wrong."""

import html
import math
import re

import numpy as np

RIGHT, UNWRITTEN, WRONG = ".?x"
KEY = f"{RIGHT} right   {WRONG} wrong   {UNWRITTEN} never written"
MOST_ROWS, MOST_COLUMNS = 36, 64
_COLORS = {WRONG: "#D55E00", UNWRITTEN: "#0072B2"}


def picture(name: str, wrong: np.ndarray, unwritten: np.ndarray) -> list[str]:
    """A character for each element, or for the worst of a few neighbours in a large array."""
    marks = np.where(wrong, 2 - unwritten, 0)
    heading = f"{name}, of shape {marks.shape}"
    if is_line := marks.ndim == 1:
        width = MOST_COLUMNS * math.ceil(marks.size / (MOST_ROWS * MOST_COLUMNS))
        width = min(width, marks.size)
        marks = np.pad(marks, (0, -marks.size % width), constant_values=-1).reshape(-1, width)
    elif marks.ndim > 2:
        heading += ", with its matrices one below another"
        marks = marks.reshape(-1, marks.shape[-1])

    steps = [
        math.ceil(n / most) for n, most in zip(marks.shape, (MOST_ROWS, MOST_COLUMNS), strict=True)
    ]
    row_length = marks.shape[1] if is_line else 1
    for axis, step in enumerate(steps):
        marks = np.maximum.reduceat(marks, range(0, marks.shape[axis], step), axis)
    if steps != [1, 1]:
        heading += f". A character stands for {steps[0]} × {steps[1]} elements"
    characters = np.array([RIGHT, UNWRITTEN, WRONG, ""])[marks]
    rows = (f"{i * steps[0] * row_length:5} {''.join(row)}" for i, row in enumerate(characters))
    return [f"{heading}:", *rows, f"{'':6}{KEY}"]


def as_html(lines: list[str]) -> str:
    """The same characters, with a colour behind each stretch of errors."""

    def colored(match: re.Match[str]) -> str:
        return f'<span style="background:{_COLORS[match[0][0]]};color:white">{match[0]}</span>'

    heading, *rows = map(html.escape, lines)
    body = re.sub(rf"{WRONG}+|{re.escape(UNWRITTEN)}+", colored, "\n".join(rows))
    return f'<p>{heading}</p><pre style="line-height:1.1;overflow-x:auto">{body}</pre>'
