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


def gate_add_norm(brief: Brief) -> Iterator[Draft]:
    for kind, rng, x in brief.rows(*KINDS, width=brief.option("features"), widths=WIDTHS):
        yield Draft(kind, x.shape[-1], (x, rng.normal(size=x.shape)), {"features": x.shape[-1]})


def variable_selection(brief: Brief) -> Iterator[Draft]:
    variables, context_dim = brief.option("variables") or 3, brief.option("context_dim")
    for kind, rng, lead, n in _shapes(brief, brief.option("features"), rank=(2, 3)):
        inputs = [rng.normal(size=(*lead, variables, n))]
        inputs += [rng.normal(size=(lead[0], context_dim))] if context_dim else []
        yield Draft(kind, n, tuple(inputs), {"variables": variables, "features": n})


def interpretable_attention(brief: Brief) -> Iterator[Draft]:
    for kind, rng, (batch,), n in _shapes(brief, brief.option("features"), unequal=(2,)):
        q, k, v = rng.normal(size=(3, batch, 5, n))
        yield Draft(kind, n, (q[:, 2:] if kind == "unequal" else q, k, v), {"features": n})


def tft(brief: Brief) -> Iterator[Draft]:
    """All six inputs are passed, with None for the groups that the options leave out."""
    times = {"past": (4,), "future": (brief.option("horizon") or 2,), "static": ()}
    chosen = any(name.startswith(("past", "future")) for name in brief.options)
    groups = {} if chosen else {"past_numeric": 2, "future_numeric": 1}
    for kind, rng, (batch,), n in _shapes(brief, brief.option("width")):
        inputs: list[np.ndarray | None] = []
        for group, time in times.items():
            numeric = groups.get(f"{group}_numeric", brief.option(f"{group}_numeric"))
            classes = brief.option(f"{group}_categorical")
            inputs.append(rng.normal(size=(batch, *time, numeric)) if numeric else None)
            inputs.append(
                rng.integers(classes, size=(batch, *time, len(classes))) if classes else None
            )
        yield Draft(kind, n, tuple(inputs), {"width": n, **groups})


def _shapes(
    brief: Brief, width: int | None, **others: tuple[int, ...]
) -> Iterator[tuple[str, np.random.Generator, tuple[int, ...], int]]:
    """Each case's kind, generator, leading axes and width, for the larger composites."""
    for batch, n in enumerate([width] * 3 if width else [4, 8, 17, 32], start=1):
        yield "random", brief.rng("random", batch), (batch,), n
    for kind, lead in {"strided": (2,), **others}.items():
        yield kind, brief.rng(kind), lead, width or 8
