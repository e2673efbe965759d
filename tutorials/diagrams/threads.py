"""How the threads of a launch are numbered, and when a launch runs."""

import numpy as np

from diagrams.drawing import BLUE, ORANGE, PALE, WHITE, arrow, box, canvas, cells, label


def draw_grid(blocks: int, threads: int, marked: int) -> None:
    """A grid of one dimension above an array, with the sum that gives one thread its index."""
    size, left = blocks * threads, 3.3
    indices = np.arange(size)
    fills = np.where(indices == marked, ORANGE, WHITE)
    ax = canvas(left + size + 0.3, 7.4)

    box(ax, (left, 0.3), (size, 1), "the grid", WHITE)
    names = [f"block {block}" for block in range(blocks)]
    cells(ax, (left, 1.3), names, BLUE, cell=(threads, 1))
    cells(ax, (left, 2.3), indices % threads, fills)
    cells(ax, (left, 4.8), indices, fills)
    for block in range(blocks):
        box(ax, (left + block * threads, 1.3), (threads, 2), fill="none", linewidth=2)
    for i in range(size):
        arrow(ax, (left + i + 0.5, 3.4), (left + i + 0.5, 4.7))
    for y, name in ((1.8, "blockIdx.x"), (2.8, "threadIdx.x"), (5.3, "element i")):
        label(ax, (left - 0.2, y), name, ha="right")
    block, thread = divmod(marked, threads)
    label(ax, (left + size / 2, 6.6), f"i = {block} × {threads} + {thread} = {marked}", size=15)


def draw_grid_2d(shape: tuple[int, int], threads: tuple[int, int]) -> None:
    """Blocks of (x, y) threads that cover a matrix. A cell shows the (row, col) of its thread."""
    (rows, cols), (wide, high) = shape, threads
    across, down = -(-cols // wide), -(-rows // high)
    row, col = np.indices((down * high, across * wide))
    inside = (row < rows) & (col < cols)
    texts = np.where(inside, np.vectorize("{}, {}".format)(row, col), "idle")
    left, top, height = 1.9, 1.1, 0.7
    ax = canvas(left + across * wide + 0.2, top + down * high * height + 0.2)

    cells(ax, (left, top), texts, np.where(inside, BLUE, WHITE), cell=(1, height))
    for y, x in np.ndindex(down, across):
        corner = left + x * wide, top + y * high * height
        box(ax, corner, (wide, high * height), fill="none", linewidth=3)
    for x in range(across):
        label(ax, (left + (x + 0.5) * wide, top - 0.4), f"blockIdx.x = {x}")
    for y in range(down):
        label(ax, (left / 2, top + (y + 0.5) * high * height), f"blockIdx.y\n= {y}")


def draw_queue(kernel_lengths: list[float]) -> None:
    """The host launches kernels and then waits, while the device runs them one after another."""
    left, launch = 1.5, 0.7
    starts = left + launch + np.cumsum([0, *kernel_lengths])
    launched = left + launch * len(kernel_lengths)
    ax = canvas(starts[-1] + 0.2, 4.9)

    for number, length in enumerate(kernel_lengths):
        at = left + number * launch
        box(ax, (at, 0.9), (launch, 0.9), number + 1, ORANGE)
        box(ax, (starts[number], 2.9), (length, 0.9), f"kernel {number + 1}", BLUE)
        arrow(ax, (at + launch, 1.8), (starts[number], 2.9))
    box(ax, (launched, 0.9), (starts[-1] - launched, 0.9), "cuda.synchronize() waits", PALE)
    label(ax, ((left + launched) / 2, 0.5), "launches")
    label(ax, (left - 0.2, 1.35), "host", ha="right")
    label(ax, (left - 0.2, 3.35), "device", ha="right")
    label(ax, (left - 0.2, 4.4), "time", ha="right")
    arrow(ax, (left, 4.4), (starts[-1], 4.4))
