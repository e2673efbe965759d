"""Cases for the losses, which take a target as well."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from refnet.testing.cases.brief import Brief, Draft, along
from refnet.testing.cases.rows import FEW_WIDTHS, SOME_WIDTHS
from refnet.testing.cases.simple import LOGITS


def cross_entropy(brief: Brief) -> Iterator[Draft]:
    axis, weights, ignored = map(brief.option, ("axis", "class_weight", "ignore_label"))
    classes = None if weights is None else len(weights)

    def draft(kind: str, logits: np.ndarray, target: np.ndarray) -> Draft:
        dense = target.dtype.kind == "f"
        target = along(target, axis) if dense else along(target[..., None], axis).squeeze(axis)
        return Draft(kind, logits.shape[-1], (along(logits, axis), target), tags=("dense",) * dense)

    for kind, rng, logits in brief.rows(*LOGITS, width=classes):
        yield draft(kind, logits, _labels(rng, logits))

    for n in [classes] if classes else FEW_WIDTHS:
        rng = brief.rng("targets", n)
        logits = rng.normal(size=(4, n))
        if ignored is not None:
            labels = np.where([False, True, False, True], ignored, _labels(rng, logits))
            yield draft("ignored", logits, labels)
            yield draft("all-ignored", logits, np.full(4, ignored))
            continue
        shares = rng.multinomial(64, np.full(n, 1 / n), 4) / 64  # which sum to 1 in any dtype
        yield draft("dense", logits, shares)
        yield draft("unnormalized", logits, shares * [[0], [0.5], [2], [1]])
        if n > 1:
            masked = np.where(np.arange(n) == 0, -np.inf, logits)
            yield draft("zero-target", masked, rng.multinomial(64, [0, *[1 / n] * (n - 1)], 4) / 64)


def _labels(rng: Generator, logits: np.ndarray) -> np.ndarray:
    """Classes that are not masked: the least likely in the first row, and the last in the last."""
    rows = logits.reshape(-1, logits.shape[-1])
    is_open = np.isfinite(rows)
    labels = np.argmax(is_open * rng.uniform(1, 2, rows.shape), axis=1)
    labels[-1] = np.argmax(is_open[-1].cumsum())
    labels[0] = np.argmin(np.where(is_open[0], rows[0], np.inf))
    return labels.reshape(logits.shape[:-1])


def quantile_loss(brief: Brief) -> Iterator[Draft]:
    count = len(brief.option("quantiles"))
    for kind, rng, x in brief.rows("one-hot", "kink", "large-sum", widths=[*SOME_WIDTHS, 128]):
        # A row of x gives the positions, and a case's width is their number.
        target = x[:, 0] if kind == "many-rows" else x[0]
        predictions = rng.normal(size=(*target.shape, count))
        if kind == "kink":
            predictions[..., 0] = target
        yield Draft(kind, x.shape[-1], (predictions, target))
