"""Cases for the composites. Their parts meet the hardest rows; here the wiring is on trial."""

from collections.abc import Iterator

import numpy as np

from refnet.testing.cases.brief import Brief, Draft, from_axis

WIDTHS = [3, 4, 8, 31, 33, 64, 65, 128, 129]
KINDS = ("one-hot", "constant", "padding", "tiny", "overflow")


def glu(brief: Brief) -> Iterator[Draft]:
    for kind, _, x in brief.rows(*KINDS, width=brief.option("features"), widths=WIDTHS):
        yield Draft(kind, x.shape[-1], (x,), {"features": x.shape[-1]})


def grn(brief: Brief) -> Iterator[Draft]:
    """The width stays the same unless the options change it, so that `skip` is always absent."""
    width, context_dim = brief.option("input_dim"), brief.option("context_dim")
    for kind, rng, x in brief.rows(
        *KINDS, width=width or brief.option("output_dim"), widths=WIDTHS
    ):
        n, x = x.shape[-1], from_axis(x, brief.option("axis"))
        inputs: tuple[np.ndarray, ...] = (x,)
        if context_dim:
            batch = x.shape[: brief.option("axis")][:1]
            inputs += (rng.normal(size=(*batch, context_dim)),)
        yield Draft(kind, n, inputs, {"input_dim": n, "hidden_dim": n + 2, "output_dim": n})
