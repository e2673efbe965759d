"""IEEE 754's rounding modes, and the modifiers that flush or clamp a floating-point number.

NumPy rounds only to nearest. Every other mode gives that result or its neighbour, so it is enough
to know on which side of it the exact value lies.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from refnet.emulator.codegen.arithmetic.formats import F32, F64, bits_of
from refnet.emulator.codegen.arithmetic.operations import Form


def mode_of(form: Form) -> str:
    """To nearest even (rn), towards zero (rz), down (rm) or up (rp)."""
    return next((flag for flag in form.flags if flag in ("rz", "rm", "rp")), "rn")


def redirect(nearest: np.ndarray, error: np.ndarray, mode: str) -> np.ndarray:
    """Round in another mode, given the sign of the exact value minus `nearest`. NaN means exact.

    Adding 1 to a float's bits gives the next float away from zero, up to infinity.
    """
    if mode == "rn":
        return nearest
    bits, too_low, too_high = bits_of(nearest), error > 0, error < 0
    negative = np.signbit(nearest)
    truncated = bits - ((too_low & negative) | (too_high & ~negative))
    if mode == "odd":
        truncated = truncated | (too_low | too_high)
    elif mode != "rz":
        truncated = truncated + ((too_low | too_high) & (negative == (mode == "rm")))
    return truncated.view(nearest.dtype)


def narrow(x: np.ndarray, dtype: np.dtype, mode: str, lost: Any = 0) -> np.ndarray:
    """Round x + lost once, where `lost` is what an earlier rounding took from x.

    Two roundings act as one if the first keeps two more bits and rounds to odd: see Boldo and
    Melquiond, "Emulation of a FMA and correctly rounded sums" (2008).
    """
    if x.dtype == F64 and dtype.itemsize < 4:
        x, lost = narrow(x, F32, "odd", lost), 0
    nearest = x.astype(dtype)
    if mode == "rn":
        return nearest
    return redirect(nearest, x - nearest.astype(x.dtype) + lost, mode)


def round_sum(a: np.ndarray, b: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """The sum of two float64 arrays, rounded once. To float32, `mode` must not be rn."""
    total = -(-a - b) if mode == "rm" else a + b  # rounding down, x - x is -0
    lost = np.where(np.abs(a) >= np.abs(b), b - (total - a), a - (total - b))  # Dekker's two-sum
    return redirect(total, lost, mode) if dtype == F64 else narrow(total, dtype, mode, lost)


def round_by_fractions(
    nearest: np.ndarray,
    residual: Callable[..., Fraction],
    sources: tuple[np.ndarray, ...],
    mode: str,
) -> np.ndarray:
    """No wider float can check a float64 product or quotient, so this slow path uses fractions.

    `residual(nearest, *sources)` has the sign of the exact result minus `nearest`.
    """
    rows = np.stack(np.broadcast_arrays(nearest, *sources), axis=1)
    has_finite_sources = np.isfinite(rows[:, 1:]).all(axis=1)
    error = np.where(has_finite_sources, -nearest, 0)  # which is right for an overflow
    for lane in np.flatnonzero(has_finite_sources & np.isfinite(nearest)):
        difference = residual(*map(Fraction, rows[lane].tolist()))
        error[lane] = (difference > 0) - (difference < 0)
    return redirect(nearest, error, mode)


@cache
def limits(dtype: np.dtype) -> np.finfo:
    return ml_dtypes.finfo(dtype)


def flush(x: np.ndarray) -> np.ndarray:
    """.ftz turns a subnormal number into a zero of the same sign."""
    return x * (np.abs(x) >= limits(x.dtype).tiny)


def canonical_nans(x: np.ndarray) -> np.ndarray:
    """The canonical NaN has every bit set but the sign."""
    bits = bits_of(x)
    return np.where(np.isnan(x), ~np.zeros_like(bits) >> 1, bits).view(x.dtype)


def _saturate(x: np.ndarray) -> np.ndarray:
    """.sat clamps to [0, 1], and turns NaN into 0."""
    return np.where(x > 0, np.minimum(x, x.dtype.type(1)), x.dtype.type(0))


def _relu(x: np.ndarray) -> np.ndarray:
    return canonical_nans(np.where(x <= 0, x.dtype.type(0), x))


def flushing_sources(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *sources: function(*map(flush, sources))


def finishing(function: Callable[..., np.ndarray], flags: set[str]) -> Callable[..., np.ndarray]:
    """Apply .ftz, .sat and .relu to a function's result, if they are among the flags."""
    finishes = {"ftz": flush, "sat": _saturate, "relu": _relu}
    chosen = [finish for flag, finish in finishes.items() if flag in flags]

    def finished(*sources: np.ndarray) -> np.ndarray:
        result = function(*sources)
        for finish in chosen:
            result = finish(result)
        return result

    return finished if chosen else function
