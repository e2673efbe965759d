"""PTX's types, and how their values lie in registers."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike


class Format(NamedTuple):
    element: np.dtype
    packed: int  # how many elements share a register, the first in its lowest bits
    register: np.dtype  # the element's own type where NumPy's literals suit it, or else plain bits

    @property
    def is_float(self) -> bool:
        return self.element.kind not in "iub"

    def unpack(self, register: np.ndarray) -> np.ndarray:
        """The elements. Those of a packed type get a second axis."""
        return register.view(self.element) if self.packed == 1 else split(register, self.element)

    def pack(self, elements: np.ndarray) -> np.ndarray:
        return elements.view(self.register) if self.packed == 1 else join(elements)

    def on_registers(self, function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        """Turn a function of elements into a function of the registers that hold them."""
        if self.register == self.element:
            return function
        return lambda *registers: self.pack(function(*map(self.unpack, registers)))


def split(words: np.ndarray, part: DTypeLike) -> np.ndarray:
    """Each word as a row of its parts, the lowest first."""
    return words[:, None].view(part)


def join(parts: np.ndarray) -> np.ndarray:
    """The inverse of `split`."""
    return np.ascontiguousarray(parts).view(f"u{parts.shape[1] * parts.itemsize}")[:, 0]


def side_by_side(*parts: np.ndarray) -> np.ndarray:
    """A row for each lane, from registers that may hold one value for all lanes."""
    rows = np.empty((max(map(len, parts)), len(parts)), parts[0].dtype)
    for column, part in enumerate(parts):
        rows[:, column] = part
    return rows


def bits_of(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _native(dtype: DTypeLike) -> Format:
    return Format(np.dtype(dtype), 1, np.dtype(dtype))


def _in_bits(element: DTypeLike, packed: int = 1) -> Format:
    return Format(np.dtype(element), packed, np.dtype(f"u{packed * np.dtype(element).itemsize}"))


FORMATS = {
    "pred": _native(bool),
    **{f"{kind}{8 * size}": _native(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": _native(f"i{size}") for size in (1, 2, 4, 8)},
    "u16x2": _in_bits(np.uint16, 2),
    "s16x2": _in_bits(np.int16, 2),
    "f64": _native(np.float64),
    "f32": _native(np.float32),
    "tf32": _in_bits(np.float32),  # a float32 whose last 13 bits do not count
    "f16": _in_bits(np.float16),
    "f16x2": _in_bits(np.float16, 2),
    "bf16": _in_bits(ml_dtypes.bfloat16),
    "bf16x2": _in_bits(ml_dtypes.bfloat16, 2),
    "e4m3": _in_bits(ml_dtypes.float8_e4m3fn),
    "e4m3x2": _in_bits(ml_dtypes.float8_e4m3fn, 2),
    "e5m2": _in_bits(ml_dtypes.float8_e5m2),
    "e5m2x2": _in_bits(ml_dtypes.float8_e5m2, 2),
}
PRED, U32, S32, U64, S64, F32, F64 = (
    FORMATS[name].register for name in ("pred", "u32", "s32", "u64", "s64", "f32", "f64")
)
TF32_BITS = 0xFFFFE000  # the sign, the exponent and 10 bits of the fraction
