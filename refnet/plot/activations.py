"""The plot of `check_activations`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from refnet._util.tables import printable
from refnet.plot import style

if TYPE_CHECKING:
    from refnet.testing import ActivationReport

MOST_NAMED = 24  # beyond this many rows, the axis has their numbers
_LOOKS: dict[str, dict[str, Any]] = {
    "ok": {"marker": "o", "color": style.BLUE, "markersize": 4},
    "inconclusive": {"marker": "s", "color": "grey", "markersize": 5, "fillstyle": "none"},
    "FAILED": {"marker": "X", "color": style.RED, "markersize": 8},
}


def activation_errors(report: "ActivationReport", ax: Axes | None = None) -> Axes:
    """Each layer's error beside what rounding allows it, in the order of the forward pass.

    The axis is logarithmic, but for a last step down to 0. An infinite error is drawn at the top.
    """
    if not hasattr(report, "first_wrong"):
        got = f"got a {type(report).__name__}"
        raise TypeError(f"activation_errors: {got}; expected what check_activations returns")
    rows, positions = report.layers, np.arange(len(report.layers))
    errors, allowed = np.array([(row.error, row.allowed) for row in rows]).T
    shown = [x for x in (*errors, *allowed) if 1e-20 < x < 1e20] or [1.0]
    lowest, top = 10 ** np.floor(np.log10(min(shown))), max(shown) * 4
    verdicts = np.array([row.verdict for row in rows])

    has_names = len(rows) <= MOST_NAMED
    ax = style.axes(ax, (8, 5.5 if has_names else 4))
    limits = allowed.clip(max=top)
    keys: dict[str, Any] = {
        "allowed": ax.hlines(limits, positions - 0.5, positions + 0.5, "black", linewidth=1)
    }
    for verdict, look in _LOOKS.items():
        if (chosen := verdicts == verdict).any():
            heights = errors[chosen].clip(max=top)
            (keys[verdict],) = ax.plot(positions[chosen], heights, linestyle="", **look)
    title = f"{report.title}: {report.verdict}"
    if "FAILED" in verdicts:
        first = int(np.argmax(verdicts == "FAILED"))
        ax.axvline(first, color=style.RED, linewidth=1, linestyle=":")
        title += f"\nfirst wrong: {printable(rows[first].label)}"

    ax.set_yscale("symlog", linthresh=lowest, linscale=0.5)
    ax.set_ylim(-lowest / 4, 2 * top)
    ax.set(xlabel="output, in the order of the pass", ylabel="relative error")
    ax.set_title(title, parse_math=False)
    if has_names:
        labels = [printable(row.label) for row in rows]
        ax.set_xticks(positions, labels, rotation=60, ha="right", size="small", parse_math=False)
    ax.grid(axis="y", alpha=0.25)
    style.legend(ax, list(keys.values()), list(keys), **style.BESIDE)
    return ax
