"""Arithmetic, comparisons and activations."""

import math
from typing import Any

import numpy as np
from scipy import special

from refnet.testing.numerics.lowering.table import RULES, lowers

_SAME_NAME = """abs exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal sin cos tan sinh cosh
    tanh asin acos atan asinh atanh atan2 hypot sign floor ceil trunc maximum minimum fmax fmin
    logaddexp copysign remainder floor_divide logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not"""
RULES |= {name: getattr(np, name) for name in _SAME_NAME.split()}
RULES |= {"mul": np.multiply, "neg": np.negative, "sgn": np.sign, "round": np.rint}
RULES |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
RULES |= {"gt": np.greater, "ge": np.greater_equal, "max.other": np.maximum}
RULES |= {"min.other": np.minimum, "round.decimals": np.round, "clamp": np.clip}
RULES |= {"sigmoid": special.expit, "log_sigmoid": special.log_expit, "xlogy": special.xlogy}
RULES |= {"erf": special.erf, "erfc": special.erfc, "special_ndtr": special.ndtr}
RULES |= {"clamp_min": np.maximum, "clamp_max": np.minimum, "hardtanh": np.clip}
RULES |= {f"where.{name}": np.where for name in ("self", "Scalar", "ScalarSelf", "ScalarOther")}
RULES |= {
    "add": lambda a, b, alpha=1: a + _times(alpha, b),
    "sub": lambda a, b, alpha=1: a - _times(alpha, b),
    "rsub": lambda a, b, alpha=1: b - _times(alpha, a),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fmod": lambda a, b: np.sign(a) * np.remainder(abs(a), abs(b)),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "nan_to_num": lambda x, nan, high, low: np.nan_to_num(x, True, nan or 0.0, high, low),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "relu": lambda x: np.where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "silu": lambda x: x * special.expit(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def _times(factor: Any, x: Any) -> Any:
    return x if factor == 1 else factor * x


@lowers("div")
def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return np.trunc(a / b) if rounding_mode else a / b


@lowers("pow")
def _power(x: Any, exponent: Any) -> Any:
    return np.square(x) if isinstance(exponent, int | float) and exponent == 2 else x**exponent


@lowers("elu")
def _elu(x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    below = np.expm1(np.where(x > 0, 0, x) * input_scale)
    return np.where(x > 0, x * scale, below * (alpha * scale))


@lowers("softplus")
def _softplus(x: Any, beta: float, threshold: float) -> Any:
    return np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta)


@lowers("gelu")
def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "none":
        return x * special.ndtr(x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u.
    return x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
