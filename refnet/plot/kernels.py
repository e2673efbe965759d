"""Plots of what a kernel asks of a GPU's memory, from the emulator's counts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from refnet.plot import style

if TYPE_CHECKING:
    from refnet.emulator.tools.profiler import Profile, Request


def memory_accesses(
    profile: "Profile", array: str, width: int = 32, verb: str = "reads", ax: Axes | None = None
) -> Axes:
    """Which thread touches which element of an array, from `profile(trace=True)`.

    Memory is drawn in rows of `width` elements, each shaded by the first thread that `verb` it.
    Dots mark one warp's first request, and in global memory boxes mark the sectors that it moves.
    With the default width, a column of 4-byte elements in shared memory is a bank.
    """
    # Imported here so that the other plots, in a run on a GPU, do not load the emulator.
    from refnet.emulator.tools.profiler import BANK_WIDTH, BANKS, SECTOR

    if width < 1:
        raise ValueError(f"memory_accesses: width is {width}; expected 1 or more")
    requests = _requests_to(profile, array, verb)
    first, itemsize = requests[0], requests[0].itemsize
    elements = np.concatenate([request.addresses for request in requests]) // itemsize
    threads = np.concatenate([request.threads for request in requests])
    touched, earliest = np.unique(elements, return_index=True)
    cells = np.full((touched[-1] // width + 1, width), np.nan)
    cells.flat[touched] = threads[earliest]

    ax = style.axes(ax, (9, 5))
    image = ax.imshow(cells, "cividis", aspect="auto", interpolation="nearest", alpha=0.55)
    style.whole_ticks(ax.figure.colorbar(image, ax=ax, label="thread in its block").ax.yaxis)
    rows, cols = np.divmod(first.addresses // itemsize, width)
    keys: list[Artist] = [ax.scatter(cols, rows, 10, "black")]
    names = ["one warp's first request"]

    in_banks = first.space == "shared" and width * itemsize == BANKS * BANK_WIDTH
    if first.space == "global":
        sectors = np.unique(first.addresses // SECTOR)
        keys += _outline_sectors(ax, sectors, SECTOR // itemsize, width)[:1]
        names.append(f"a {SECTOR}-byte sector")
        cost = f"sectors moved: {len(sectors)}"
    else:
        words = np.unique(first.addresses // BANK_WIDTH)
        cost = f"most words in one bank: {np.bincount(words % BANKS).max()}"
    ax.set_title(f"A warp {verb} {array}; {cost}", parse_math=False)
    ax.set_xlabel("bank" if in_banks and itemsize == BANK_WIDTH else "column")
    ax.set_ylabel(f"row of {width} elements")
    ax.set_xticks(range(0, width, max(1, width // 8)))
    style.whole_ticks(ax.yaxis)
    style.legend(ax, keys, names, ncols=2, **style.BELOW)
    return ax


def _requests_to(profile: "Profile", array: str, verb: str) -> list["Request"]:
    if getattr(profile, "trace", None) is None:
        raise ValueError("memory_accesses: got no trace; expected a profile(trace=True)")
    trace = profile.trace or []
    requests = [request for request in trace if (request.verb, request.array) == (verb, array)]
    if not requests:
        seen = ", ".join(sorted({f"{request.verb} {request.array}" for request in trace}))
        raise ValueError(f"memory_accesses: nothing {verb} {array!r}; the trace has: {seen}")
    return requests


def _outline_sectors(ax: Axes, sectors: np.ndarray, per_sector: int, width: int) -> list[Artist]:
    boxes: list[Artist] = []
    for sector in sectors:
        rows, cols = np.divmod(sector * per_sector + np.arange(per_sector), width)
        for row in np.unique(rows):  # a sector may run on into the next row
            part = cols[rows == row]
            box = Rectangle((part[0] - 0.5, row - 0.5), len(part), 1, fill=False, linewidth=1.2)
            boxes.append(ax.add_artist(box))
    return boxes


def roofline(intensities: Mapping[str, float], balance: float, ax: Axes | None = None) -> Axes:
    """The most that kernels with these FLOPs per byte could use of a GPU's arithmetic.

    `balance` is the GPU's peak FLOP/s over its bytes/s. The points are bounds, not measurements.
    The model is from Williams, Waterman and Patterson, "Roofline" (2009).
    """
    values = [*style.named("roofline", intensities).values(), balance]
    if not all(0 < value < np.inf for value in values):
        raise ValueError(f"roofline: got {values}; expected positive intensities and balance")

    ax = style.axes(ax, (8, 3.8))
    corners = np.array([min(values) / 3, balance, max(values) * 6])
    keys = ax.plot(corners, np.minimum(corners / balance, 1), color="black", linewidth=1)
    for position, intensity in enumerate(intensities.values()):
        bound = min(intensity / balance, 1)
        keys += ax.plot(intensity, bound, linestyle="", markersize=8, **style.series(position))
    ax.set(title="Roofline: bounds, not measurements", xscale="log", yscale="log")
    ax.set(xlabel="FLOPs per byte of global memory", ylabel="fraction of peak arithmetic")
    ax.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.grid(alpha=0.25)
    roof = f"the roof, for {balance:g} FLOPs per byte"
    style.legend(ax, keys, [roof, *intensities], **style.BESIDE)
    return ax
