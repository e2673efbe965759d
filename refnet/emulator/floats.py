"""Floating-point operations that NumPy lacks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


@cache
def fused_multiply_add() -> Callable[..., np.ndarray]:
    """a * b + c with a single rounding. CUDA's exp and log rely on it to cancel leading digits."""
    import numba
    from llvmlite import ir
    from numba.extending import intrinsic

    @intrinsic
    def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            function_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
            function = builder.module.declare_intrinsic("llvm.fma", [args[0].type], function_type)
            return builder.call(function, args)

        return a(a, a, a), generate

    return numba.vectorize(["f4(f4, f4, f4)", "f8(f8, f8, f8)"])(lambda a, b, c: fma(a, b, c)).ufunc


def round_sum(a: np.ndarray, b: np.ndarray, mode: str) -> np.ndarray:
    """The float64 sum a + b as float32, rounded down (rm), up (rp) or towards zero (rz)."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)  # Knuth's two-sum: what the addition dropped
    nearest = total.astype(np.float32)
    shortfall = (total - nearest) + lost

    direction = -np.sign(total) if mode == "rz" else {"rm": -1.0, "rp": 1.0}[mode]
    towards = np.asarray(direction * np.inf, np.float32)
    return np.where(shortfall * direction > 0, np.nextafter(nearest, towards), nearest)


def flush_subnormal(x: np.ndarray) -> np.ndarray:
    """What .ftz does to a subnormal number: a zero of the same sign."""
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def to_integer(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whole floats as integers. A GPU clamps what is out of range, where a CPU wraps."""
    limits = np.iinfo(dtype)
    x = x.astype(np.float64)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))
