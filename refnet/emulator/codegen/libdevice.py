"""The instruction `libdevice.NAME.TYPES`, which is not PTX's own.

Without NVIDIA's compiler there is no libdevice, its library of mathematical functions. So
`refnet/compiler/numba/nvptx/libdevice.py` writes one such instruction for each call, and NumPy or
SciPy computes it here. A float32 function is computed in float64, and rounded once.
"""

import math

import numpy as np

from refnet.emulator.codegen.arithmetic.operations import Function, Operation
from refnet.emulator.codegen.arithmetic.registers import Registers, bind
from refnet.emulator.codegen.operands import Step, unknown
from refnet.emulator.ptx.program import Instruction, Program


def _scipy(name: str) -> Function:
    """SciPy is slow to import, and most kernels need nothing of it."""

    def call(*sources: np.ndarray) -> np.ndarray:
        from scipy import special

        return getattr(special, name)(*sources)

    return call


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """IEEE 754's: x - n y, where n is x / y rounded to the nearest even. Every step is exact."""
    size = np.abs(y)
    rest = np.fmod(np.abs(x), 2 * size)  # below 2 |y|, so n is 0, 1 or 2
    once = rest - size
    rest = np.where(rest <= -once, rest, np.where(once < size - once, once, once - size))
    return np.where(np.signbit(x), -rest, rest)


def _remquo_quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The sign of the n in `_remainder`, and its lowest three bits."""
    size = np.abs(y).astype("f8")
    rest = np.fmod(np.abs(x), 8 * size)
    return np.copysign(np.rint(rest / size - _remainder(rest, size) / size) % 8, x * y)


def _sinpi(x: np.ndarray) -> np.ndarray:
    """x is first brought within [-1/2, 1/2], which is exact, where multiplying it by π is not."""
    x = _remainder(x, np.full(1, 2.0))
    return np.sin(np.pi * np.where(np.abs(x) > 0.5, np.sign(x) - x, x))


def _cospi(x: np.ndarray) -> np.ndarray:
    x = np.abs(_remainder(x, np.full(1, 2.0)))
    return np.where(x < 0.25, np.cos(np.pi * x), np.sin(np.pi * (0.5 - x)))


def _logb(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1.0, np.log(np.abs(x)))


def _first_set_bit(x: np.ndarray) -> np.ndarray:
    """Its position, counted from 1. It is 0 if no bit is set."""
    bits = x.view(f"u{x.itemsize}")
    return np.where(bits == 0, 0, np.bitwise_count(bits ^ (bits - 1)))


# On a GPU these are polynomials. They are computed here in float64.
_APPROXIMATED: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "pow", "cbrt", "hypot", "atan2")},
    **{name: _scipy(name) for name in ("erfinv", "erfcinv", "erfcx", "j0", "j1", "y0", "y1", "yn")},
    # Python's are right to the last digits, where SciPy's erfc loses two of them in its tail.
    "erf": np.vectorize(math.erf, otypes="d"),
    "erfc": np.vectorize(math.erfc, otypes="d"),
    "jn": _scipy("jv"),
    "tgamma": _scipy("gamma"),
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, _scipy("gammaln")(x)),
    "normcdf": _scipy("ndtr"),
    "normcdfinv": _scipy("ndtri"),
    "exp10": lambda x: 10.0**x,
    "powi": np.pow,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frsqrt_rn": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "sinpi": _sinpi,
    "cospi": _cospi,
}

_EXACT: dict[str, Function] = {
    "fmod": np.fmod,
    "ldexp": np.ldexp,
    "scalbn": np.ldexp,
    "logb": _logb,
    "ilogb": _logb,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "round": _round_half_away,
    "llround": _round_half_away,
    "remainder": lambda x, y: _remainder(x.astype("f8"), y.astype("f8")),
    "remquo_quotient": _remquo_quotient,
    **dict.fromkeys(("isnan", "isnand"), np.isnan),
    **dict.fromkeys(("isinf", "isinfd"), np.isinf),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbit", "signbitd"), np.signbit),
    **dict.fromkeys(("ffs", "ffsll"), _first_set_bit),
    "copysign": np.copysign,
    "nextafter": np.nextafter,
    "frexp_fraction": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1] * np.isfinite(x),
    "modf_fraction": lambda x: np.modf(x)[0],
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda hi, lo: (hi.astype("i8") << 32 | lo.view("u4")).view("f8"),
    "hadd": lambda x, y: (x.astype("i8") + y) >> 1,
    "rhadd": lambda x, y: (x.astype("i8") + y + 1) >> 1,
    "uhadd": lambda x, y: (x.view("u4").astype("i8") + y.view("u4")) >> 1,
    "urhadd": lambda x, y: (x.view("u4").astype("i8") + y.view("u4") + 1) >> 1,
}

# About as many floating-point operations as libdevice takes, for a float32 and for a float64.
_FLOPS = {4: 20, 8: 40}


def flops(instruction: Instruction) -> int:
    is_polynomial = _name(instruction) in _APPROXIMATED
    return _FLOPS.get(instruction.types[0].itemsize, 0) * is_polynomial


def _name(instruction: Instruction) -> str:
    """A fast variant, which may be less accurate, is computed as the ordinary one is."""
    return "".join(instruction.modifiers[:1]).removeprefix("fast_")


def _converted(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f" or value.dtype.kind != "f":
        return value.astype(dtype, copy=False)
    # As in libdevice, a float beyond an integer's range gives its limit, and NaN the lowest.
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = np.where(value > lowest, value, lowest).astype(dtype)
    return np.where(value >= highest, highest, whole)


def translate(instruction: Instruction, program: Program) -> Step:
    name, types = _name(instruction), instruction.types
    if len(types) < 2 or (name not in _APPROXIMATED and name not in _EXACT):
        raise unknown(instruction)

    def compute(*sources: np.ndarray) -> np.ndarray:
        if name in _EXACT:
            return _converted(_EXACT[name](*sources), types[0])
        wide = (x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x for x in sources)
        return _converted(_APPROXIMATED[name](*wide), types[0])

    return bind(Operation(compute, types[0], tuple(types[1:])), Registers(instruction, program))
