"""Judging one array by how far rounding moved it in some Monte Carlo runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refnet.testing.verdicts.comparison import TOO_WIDE, Comparison, Verdict, compare

RUNS = 8
# An element's error may be this many times its scale, which is about its standard deviation.
ELEMENT_MARGIN = 10
NORM_MARGIN = 1.5  # the whole error may be this many times that of the mean run ...
NORM_DEVIATIONS = 8  # ... and this many standard deviations between the runs more


@dataclass(frozen=True)
class LayerResult:
    name: str
    # The name, and which call and which output this is if the layer has several.
    label: str
    error: float  # the norm of the error, as a fraction of the norm of the expected output
    allowed: float
    worst: Comparison  # the element that is furthest out
    doubt: str = ""  # why a pass would prove nothing
    unseen: tuple[str, ...] = ()  # the layers since the last judged one, which may share the blame

    @property
    def verdict(self) -> Verdict:
        if self.error > self.allowed or self.worst.ratio > 1:
            return Verdict.FAILED
        return Verdict.INCONCLUSIVE if self.doubt else Verdict.OK


def judge_layer(
    name: str,
    label: str,
    got: np.ndarray,
    expected: np.ndarray,
    deviations: Sequence[np.ndarray],
    floor: float,
) -> LayerResult:
    """Two tests. One finds an element that is far out, and one a small error in many elements."""
    got = got.astype(np.float64)  # so that an overflow is an error
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        scale = _scale(deviations) + floor

        def norm(x: np.ndarray) -> float:
            """Each element counts in units of its own scale, so that no outlier hides the rest."""
            return float(np.linalg.norm(np.where(finite, x.astype(np.float64) / scale, 0)))

        runs = [norm(deviation) for deviation in deviations]
        limit = NORM_MARGIN * np.mean(runs) + NORM_DEVIATIONS * np.std(runs, ddof=1)
        limit += norm(np.full(got.shape, floor))
        size, error = norm(expected), np.nan_to_num(norm(got - expected), nan=np.inf, posinf=np.inf)

    doubt = ""
    if not got.size:
        doubt = "is empty"
    elif np.isnan(expected).any():
        doubt = "should hold NaN, given its inputs, so this proves little"
    elif 0 < size <= limit:
        doubt = TOO_WIDE
    worst = compare(label, got, expected, ELEMENT_MARGIN * scale)
    # If the expected output is all zeros, the error cannot be given relative to it.
    size = size or max(limit, 1)
    return LayerResult(name, label, float(error / size), float(limit / size), worst, doubt)


def _scale(deviations: Sequence[np.ndarray]) -> np.ndarray:
    """Each element's standard deviation, plus a typical one, since a few runs may miss by chance.

    An element that a ReLU left at 0 in every run has only the typical one.
    """
    own = np.sqrt(sum(np.square(d, dtype=np.float64) for d in deviations) / len(deviations))
    if not own.any():
        return own
    of_row = own.mean(axis=-1, keepdims=True) if own.ndim else own
    return own + np.maximum(of_row, own.sum() / np.count_nonzero(own))
