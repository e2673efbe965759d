"""The graph that a tape has recorded, with the values going forward and the gradients back."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from diagrams.drawing import BLUE, ORANGE, arrow, box, canvas, label

WIDTH, HEIGHT, PITCH = 3.0, 1.3, 2.5  # of a box, and from one box to the next
TOP = 1.3


def draw_tape(steps: Sequence[Any], gradients: Mapping[Any, Any], names: Sequence[str]) -> None:
    """Draw lesson 8's steps, for variables that hold one number each.

    `names` has a name for the first step's input, and then one for each step.
    """
    variables = [steps[0].inputs[0], *(step.output for step in steps)]
    ax = canvas(12, TOP + PITCH * len(steps) + HEIGHT + 0.3)
    forward, backward = 2.0, 8.0  # the x of each column
    label(ax, (forward, 0.6), "forward: values", weight="bold")
    label(ax, (backward, 0.6), "backward: gradients", weight="bold")

    for row, (variable, name) in enumerate(zip(variables, names, strict=True)):
        title = f"{row}. {name}" if row else name
        columns = (forward, variable.value, BLUE), (backward, gradients[variable], ORANGE)
        for x, number, fill in columns:
            corner = x - WIDTH / 2, TOP + PITCH * row
            box(ax, corner, (WIDTH, HEIGHT), f"{title}\n{number.item():g}", fill)

    for row, step in enumerate(steps, start=1):
        dinputs, _ = step.layer.backward(gradients[step.output], step.cache)
        for source, gradient in zip(step.inputs, dinputs, strict=True):
            _edge(ax, forward, variables.index(source), row, source.value.item())
            _edge(ax, backward, row, variables.index(source), gradient.item())


def _edge(ax: Axes, x: float, start: int, end: int, number: float) -> None:
    """An arrow from one row's box to another's. It curves round any boxes that lie between."""
    first, last = (TOP + PITCH * row + HEIGHT / 2 for row in (start, end))
    direction = 1 if end > start else -1
    if abs(end - start) == 1:
        arrow(ax, (x, first + direction * HEIGHT / 2), (x, last - direction * HEIGHT / 2))
        label(ax, (x + 0.2, (first + last) / 2), f"{number:g}", ha="left")
    else:
        side, bend = x + WIDTH / 2, 0.45
        arrow(ax, (side, first), (side, last), bend=-direction * bend)
        bulge = bend * abs(last - first) / 2
        label(ax, (side + bulge + 0.2, (first + last) / 2), f"{number:g}", ha="left")
