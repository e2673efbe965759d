"""From which cases fail and which pass, a guess at why."""

from collections.abc import Sequence

import numpy as np

from refnet.testing.cases.kinds import KINDS
from refnet.testing.outcomes import Outcome
from refnet.testing.passes import is_gradient

Outcomes = Sequence[Outcome]

MOST = 0.75  # the share of a kind's cases that fail if it holds the cause
STANDS_OUT = 30  # times the error on ordinary input, when that is wrong too
A_LITTLE = 0.01  # a relative error up to this may be rounding in a narrower type

# A fault spills over into kinds that share a feature with its own, so the narrower kinds come
# first. The last are so broad, or so few, that any fault may happen to show in them all.
_FIRST = ["large-mean", "tiny", "overflow", "negative", "positive", "offset", "ties", "large-sum"]
_LAST = ["constant", "rank", "long-sum", "many-rows"]
_SUSPECTS = [*_FIRST, *(kind for kind in KINDS if kind not in ["random", *_FIRST, *_LAST]), *_LAST]
# The usual cause of these leaves no digit right, so a small error has another.
_RUINOUS = {"overflow", "negative", "positive", "repeats", "many-rows"}
_WITH_PRODUCTS = {"linear", "attention", "lstm", "glu", "grn"}


def likely_causes(outcomes: Outcomes) -> list[str]:
    failed = _failed(outcomes)
    if not failed or len({outcome.case.kind for outcome in outcomes}) == 1:
        return []  # with one kind of case there is nothing to contrast
    ordinary = [outcome for outcome in outcomes if outcome.case.kind == "random"]
    hint = _by_width(failed, ordinary) or _by_kind(outcomes, ordinary) or _by_error(ordinary)
    hints = [hint] if hint else []

    wrong = dict.fromkeys(c.name for o in failed for c in o.comparisons if c.verdict == "FAILED")
    if all(map(is_gradient, wrong)):
        hints.append(f"The forward pass is right: what fails is {', '.join(wrong)}.")
    return hints


def _failed(outcomes: Outcomes) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.verdict == "FAILED"]


def _mostly_fail(outcomes: Outcomes) -> bool:
    return len(_failed(outcomes)) >= MOST * len(outcomes) > 0


def _typical_ratio(outcomes: Outcomes) -> float:
    """From the upper end, since tolerances grow with the width."""
    return float(np.quantile([o.worst.ratio for o in outcomes], MOST, method="lower"))


def _by_width(failed: Outcomes, ordinary: Outcomes) -> str:
    """What the widths of the failures have in common, if ordinary input is among them."""
    if not _failed(ordinary) or any(outcome.worst.name == "the mask" for outcome in failed):
        return ""
    bad = {outcome.case.width for outcome in failed}
    narrower = [outcome.case.width for outcome in ordinary if outcome.case.width < min(bad)]
    if len(narrower) > 3:
        return (
            f"It fails only on rows wider than {max(narrower):,}: must one block or tile hold the "
            f"whole row? If that is a known limit, give max_width={max(narrower)}."
        )
    measured = any(outcome.worst.index is not None for outcome in failed)
    for tile in (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024):
        whole = [outcome for outcome in ordinary if outcome.case.width % tile == 0]
        if (
            measured
            and len(whole) > 2
            and all(width % tile for width in bad)
            and max(bad) > 4 * tile
        ):
            return (
                f"It fails only when the width is not a multiple of {tile}: is the end of a row "
                "left out, or are the padding lanes counted?"
            )
    return ""


def _by_kind(outcomes: Outcomes, ordinary: Outcomes) -> str:
    usual = _typical_ratio(ordinary) if ordinary else 0
    if usual > 1 and _relative_error(ordinary) > A_LITTLE:
        return ""
    failed = _failed(outcomes)
    for kind in _SUSPECTS:
        own = [outcome for outcome in outcomes if outcome.case.kind == kind]
        alone = all(kind in (outcome.case.kind, *outcome.case.tags) for outcome in failed)
        if not _failed(own) or (kind in _LAST and _failed(ordinary)):
            continue
        if kind in _RUINOUS and _relative_error(_failed(own)) < A_LITTLE:
            continue
        if alone or (
            _mostly_fail(own) and (usual <= 1 or _typical_ratio(own) > STANDS_OUT * usual)
        ):
            how = "only" if alone else "above all"
            return f"It fails {how} when {KINDS[kind].when}: {KINDS[kind].question}"
    return ""


def _relative_error(outcomes: Outcomes) -> float:
    """Roughly. In 16 bits any failure is 1% or so, and only a far larger one counts as large."""
    return _typical_ratio(outcomes) * min(float(np.spacing(outcomes[0].case.dtype.type(1))), 1e-4)


def _by_error(ordinary: Outcomes) -> str:
    worst = [outcome.worst for outcome in _failed(ordinary) if outcome.worst.index is not None]
    if not worst:
        return ""  # it raises, or returns the wrong thing, and the report already says how
    with np.errstate(all="ignore"):
        factors = np.divide([c.got for c in worst], [c.expected for c in worst])
    alike = len(factors) > 3 and np.allclose(factors, factors[0], rtol=1e-3)
    if alike and factors[0] and abs(factors[0] - 1) > A_LITTLE:
        return f"Ordinary input gives {factors[0]:.4g} times the right value: is a factor missing?"
    if _relative_error(ordinary) < A_LITTLE:
        layer = ordinary[0].case.layer
        slip = "the variance divided by n − 1" if layer == "layer_norm" else "the formula different"
        narrower = '"tf32"' if layer in _WITH_PRODUCTS else '"float16"'
        return (
            f"Ordinary input is off by a little: is {slip}, or the arithmetic narrower than "
            f"stated? If so by design, state it, as in compute={narrower}."
        )
    return f"It fails when {KINDS['random'].when}: {KINDS['random'].question}"
