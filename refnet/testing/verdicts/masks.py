"""Dropout is judged on its properties, since other people's generators draw other masks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnet.testing.cases.case import Case
from refnet.testing.numerics.passes import OUTPUT, Results, input_gradient
from refnet.testing.numerics.precision import Precision
from refnet.testing.numerics.reference import Reference, scaled
from refnet.testing.verdicts.comparison import Comparison, failure

AGAIN, RESEEDED = "output again", "output reseeded"  # with the same seed, and with seed + 1
# If the number of kept elements has this variance or more, two masks are never alike by chance.
ENOUGH_VARIANCE = 200
# Two masks count as alike if their correlation is above this.
ALIKE = 0.4
# A thread of a typical kernel takes every 256th element, so its faults repeat with this period.
BLOCK = 256


def expected_if_kept(case: Case, dy: Any, precision: Precision) -> Reference:
    outputs = [OUTPUT, AGAIN, RESEEDED] if case.kind == "seed" else [OUTPUT]
    arrays = dict.fromkeys(outputs, case.inputs[0])
    if dy is not None:
        arrays[input_gradient(0)] = dy
    return {name: scaled(x, 1 / (1 - case.build().p), precision) for name, x in arrays.items()}


def expected_with_mask(if_kept: Reference, got: Results) -> Reference:
    """No input is 0, so the mask can be read from the output."""
    masked = {}
    for name in got:
        kept = got.get(RESEEDED if name == RESEEDED else OUTPUT, got[name]) != 0
        masked[name] = if_kept[name]._replace(value=if_kept[name].value * kept)
    return masked


def judge_mask(case: Case, got: Results) -> Iterator[Comparison]:
    # If the backward pass is checked alone, the gradient shows the mask, since no dy is 0.
    if (result := got.get(OUTPUT, got.get(input_gradient(0)))) is None:
        return
    kept, p = result != 0, case.build().p
    if problem := _wrong_rate(kept, p):
        yield failure("the mask", problem)
    elif kept.size * p * (1 - p) >= ENOUGH_VARIANCE:
        # If every row reuses one mask, the first such lag is the length of a row.
        if periods := [lag for lag in _alike_at(kept, kept) if lag > 0]:
            yield failure("the mask", f"repeats itself {periods[0]:,} elements later")
        elif RESEEDED in got and (lags := _alike_at(kept, got[RESEEDED] != 0)):
            moved = f", but for a shift of {abs(lags[0]):,}" if lags[0] else ""
            yield failure("the mask", f"is the same for another seed{moved}")


def _wrong_rate(kept: np.ndarray, p: float) -> str:
    """A fault in one row, column or thread is too rare to show in the rate of the whole mask."""
    rows, flat = kept.reshape(-1, kept.shape[-1]), kept.reshape(-1)
    blocks = flat[: flat.size // BLOCK * BLOCK].reshape(-1, BLOCK)
    groups = {
        "the elements": flat[None],
        "row {}": rows,
        "column {}": rows.T,
        f"the elements at {{}} modulo {BLOCK}": blocks.T,
    }
    for name, masks in groups.items():
        n = masks.shape[1]
        dropped = n - np.count_nonzero(masks, axis=1)
        # By Bernstein's inequality, chance goes beyond this less than once in 10¹⁰ times.
        is_off = np.abs(dropped - n * p) > 7 * math.sqrt(n * p * (1 - p)) + 17 * (p > 0)
        if is_off.any():
            at = is_off.argmax()
            return f"drops {dropped[at] / n:.1%} of {name.format(at)}; p is {p}"
    return ""


def _alike_at(a: np.ndarray, b: np.ndarray) -> list[int]:
    """The lags, the smallest first, at which the cross-correlation of two masks is high."""
    a, b = (mask.reshape(-1) - mask.mean() for mask in (a, b))
    size = 1 << (2 * len(a)).bit_length()  # padded, so that the correlation is not circular
    covariance = np.fft.irfft(np.fft.rfft(a, size) * np.fft.rfft(b, size).conj())
    lags = np.flatnonzero(np.abs(covariance) > ALIKE * (a @ a))
    return sorted(np.where(lags > size // 2, lags - size, lags).tolist(), key=abs)
