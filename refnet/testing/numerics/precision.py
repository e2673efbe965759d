"""The arithmetic that an implementation says it uses, and what one rounding in it costs."""

import contextlib
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from refnet._util.dtypes import FLOAT_TYPES, compute_type, is_float_type

SUMMATIONS = ("sequential", "blocked")
FLOAT8_TYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
TF32_UNIT = 2.0**-11  # TensorFloat-32 keeps 11 significant bits


@dataclass(frozen=True)
class Precision:
    storage: np.dtype
    compute: np.dtype
    tf32: bool = False  # matrix products round their operands to 11 bits
    blocked: bool = False  # row sums are taken in blocks or pairs, not one term after the other

    @property
    def accumulator(self) -> np.dtype:
        """Summing in 16 bits is a fault, whatever the other operations use."""
        return compute_type(self.compute)

    @property
    def compute_name(self) -> str:
        return "tf32" if self.tf32 else self.compute.name

    @property
    def narrower(self) -> "Precision | None":
        """The arithmetic that people use for this storage type without saying so, if any."""
        if self.compute.itemsize == 2 or self.tf32:
            return None
        if self.storage.itemsize == 2:
            return replace(self, compute=self.storage)
        return replace(self, compute=np.dtype("float32"), tf32=self.compute == np.float32)

    @property
    def summation(self) -> str:
        return SUMMATIONS[self.blocked]


def stated_precision(dtype: Any, compute: Any = None, summation: str = "sequential") -> Precision:
    """Parse a user's arguments. By default float64 computes in float64, and others in float32."""
    storage = float_type(dtype)
    if summation not in SUMMATIONS:
        raise ValueError(f"summation is {summation!r}; expected 'sequential' or 'blocked'")
    tf32 = str(compute).lower() == "tf32"
    if compute is None or tf32:
        compute = "float32" if tf32 else compute_type(storage)
    return Precision(storage, float_type(compute, "compute"), tf32, summation == "blocked")


def name_of_type(given: Any) -> str:
    """The name of a NumPy or a PyTorch type. A name stays as it is."""
    with contextlib.suppress(TypeError):
        if given is not None:
            return np.dtype(given).name
    return str(given).removeprefix("torch.")


def float_type(given: Any, name: str = "dtype") -> np.dtype:
    """The type that a name, a NumPy type or a PyTorch one stands for."""
    word = name_of_type(given)
    if word not in FLOAT_TYPES:
        expected = ", ".join([*FLOAT_TYPES, "tf32"] if name == "compute" else FLOAT_TYPES)
        raise TypeError(f"{name} is {given!r}; expected one of {expected}")
    return FLOAT_TYPES[word].dtype


def is_float8(dtype: np.dtype) -> bool:
    """Layers cannot store these, but an Op's inputs and outputs may have them."""
    return dtype.itemsize == 1 and dtype.name in FLOAT8_TYPES


def is_float(x: Any) -> bool:
    dtype = np.asarray(x).dtype
    return is_float_type(dtype) or is_float8(dtype)


def rounded(values: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype, order="C")


@cache
def largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


@cache
def unit_roundoff(dtype: np.dtype) -> float:
    """Half the machine epsilon. It is doubled for float64, in which the reference rounds too."""
    return float(ml_dtypes.finfo(dtype).eps) * (1 if dtype == np.float64 else 0.5)


@cache
def underflow(dtype: np.dtype) -> float:
    """What may be lost near 0: fast code flushes subnormal numbers, unless they are large."""
    limits = ml_dtypes.finfo(dtype)
    if dtype == np.float16 or is_float8(dtype):
        return float(limits.smallest_subnormal) / 2
    return float(limits.smallest_normal)


def rounding(value: Any, dtype: np.dtype, units: Any = 1) -> np.ndarray:
    """How far rounding to `dtype` can move each value, with `units` for a less exact operation."""
    size = np.abs(value)
    return np.maximum(units * unit_roundoff(dtype) * size, np.minimum(size, underflow(dtype)))
