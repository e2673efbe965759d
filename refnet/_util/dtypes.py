"""The floating-point types, in one table. Both back ends read it, so it lies below them."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike


class FloatType(NamedTuple):
    name: str
    compute: str  # 16 bits have too little range and precision to add up in
    safetensors_name: str
    library: str  # imported on first use, since ml_dtypes takes longer than all of refnet

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(import_module(self.library), self.name))


FLOAT_TYPES = {
    row.name: row
    for row in (
        FloatType("float16", "float32", "F16", "numpy"),
        FloatType("bfloat16", "float32", "BF16", "ml_dtypes"),
        FloatType("float32", "float32", "F32", "numpy"),
        FloatType("float64", "float64", "F64", "numpy"),
    )
}


def as_dtype(value: DTypeLike) -> np.dtype:
    """Like `np.dtype`, which knows the name "bfloat16" only once ml_dtypes has been imported."""
    is_name = isinstance(value, str) and value in FLOAT_TYPES
    return FLOAT_TYPES[str(value)].dtype if is_name else np.dtype(value)


def dtype_named(name: str) -> np.dtype:
    """The same for any name, such as a float8's. It imports ml_dtypes only for one of its own."""
    is_numpys = not name.startswith(("bfloat", "float4_", "float6_", "float8_"))
    return np.dtype(name if is_numpys else getattr(import_module("ml_dtypes"), name, name))


@cache
def is_float_type(dtype: np.dtype) -> bool:
    """Ask this, and not `dtype.kind == "f"`, which is false for bfloat16."""
    return dtype.name in FLOAT_TYPES


@cache  # NumPy builds a dtype's name anew each time, which takes microseconds
def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16"


def as_written(dtype: np.dtype) -> str:
    """The type as code, for messages that say what to write. There is no `np.bfloat16`."""
    return '"bfloat16"' if is_bfloat16(dtype) else f"np.{dtype}"


def as_bits(array: Any) -> Any:
    """bfloat16 viewed as uint16, for what knows only NumPy's own types. Others stay as they are."""
    return array.view(np.uint16) if is_bfloat16(array.dtype) else array


@cache
def compute_type(storage: DTypeLike) -> Any:
    """The type in which numbers that are stored as `storage` are computed."""
    return np.dtype(FLOAT_TYPES[as_dtype(storage).name].compute)


@cache
def finfo(dtype: np.dtype) -> np.finfo:
    """Like `np.finfo`, which does not know bfloat16."""
    return import_module(FLOAT_TYPES[dtype.name].library).finfo(dtype)
