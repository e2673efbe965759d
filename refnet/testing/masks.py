"""Dropout is judged on its properties, since other people's generators draw other masks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.testing.cases import Case
from refnet.testing.comparison import Comparison, failure, judge
from refnet.testing.passes import OUTPUT, Results, input_gradient
from refnet.testing.precision import Precision
from refnet.testing.reference import Reference, scaled

AGAIN, RESEEDED = "output again", "output reseeded"  # with the same seed, and with seed + 1
ENOUGH_VARIANCE = 200  # of the number kept, for masks that are alike to be no accident


def expected_if_kept(case: Case, dy: Any, precision: Precision) -> Reference:
    outputs = [OUTPUT, AGAIN, RESEEDED] if case.kind == "seed" else [OUTPUT]
    arrays = dict.fromkeys(outputs, case.inputs[0])
    if dy is not None:
        arrays[input_gradient(0)] = dy
    return {name: scaled(x, 1 / (1 - case.build().p), precision) for name, x in arrays.items()}


def judge_properties(case: Case, if_kept: Reference, got: Results) -> Iterator[Comparison]:
    if OUTPUT not in got:
        return
    for name, array in got.items():
        kept = got[RESEEDED if name == RESEEDED else OUTPUT] != 0
        yield judge(name, array, if_kept[name]._replace(value=if_kept[name].value * kept))

    kept, p = got[OUTPUT] != 0, case.build().p
    variance, dropped = kept.size * p * (1 - p), kept.size - np.count_nonzero(kept)
    # By Bernstein's inequality, chance goes beyond this less than once in 10¹⁰ times.
    if abs(dropped - kept.size * p) > 7 * math.sqrt(variance) + 17 * (p > 0):
        yield failure("the mask", f"drops {dropped / kept.size:.1%} of the elements; p is {p}")
    elif variance >= ENOUGH_VARIANCE:
        if period := _period(kept):
            yield failure("the mask", f"repeats itself {period:,} elements later")
        if RESEEDED in got and np.array_equal(kept, got[RESEEDED] != 0):
            yield failure("the mask", "is the same for another seed")


def _period(kept: np.ndarray) -> int:
    """A shift by which the mask is much like itself, or 0. Rows that share a mask show so."""
    centered = kept.reshape(-1) - kept.mean()
    size = len(centered)
    covariance = np.fft.irfft(np.abs(np.fft.rfft(centered, 2 * size)) ** 2)[: size // 2 + 1]
    alike = np.flatnonzero(covariance[1:] > 0.4 * covariance[0])
    return int(alike[0]) + 1 if alike.size else 0
