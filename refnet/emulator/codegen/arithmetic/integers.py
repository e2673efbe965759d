"""The ISA's "Integer Arithmetic Instructions", but for those on bits, which are in bits.py."""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic.formats import FORMATS, S32, S64, U32, bits_of, join, split
from refnet.emulator.codegen.arithmetic.operations import Form, Function, Operation, uniform


def saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert between integer types, clamping what does not fit."""
    own, limits = np.iinfo(x.dtype), np.iinfo(dtype)
    return np.clip(x, max(own.min, limits.min), min(own.max, limits.max)).astype(dtype)


def _add_saturating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return saturate(a.astype(S64) + b, S32)


def _twice_as_wide(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _wide_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.multiply(a, b, dtype=_twice_as_wide(a.dtype))


def high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    # NumPy has no 128-bit integers, so this is long multiplication with 32-bit digits.
    (a0, a1), (b0, b1) = ((x & 0xFFFFFFFF, x >> 32) for x in (bits_of(a), bits_of(b)))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = a1 * b1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + a0 * b1 >> 32)
    # Read as unsigned, a negative factor is too large by 2**64.
    return (high - (a < 0) * bits_of(b) - (b < 0) * bits_of(a)).view(a.dtype)


def _product_of_24_bits(form: Form) -> Function:
    shift = 16 if "hi" in form.flags else 0
    return lambda a, b: (_wide_product(a << 8 >> 8, b << 8 >> 8) >> shift).astype(a.dtype)


def _multiply(form: Form) -> Operation:
    """The low half, the high half or all of a product. mad adds a third source to that."""
    dtype = form.dtype
    result = _twice_as_wide(dtype) if "wide" in form.flags else dtype
    product = form.choice({"hi": high_product, "wide": _wide_product}) or np.multiply
    if form.opcode.endswith("24"):
        product = _product_of_24_bits(form)
    if form.opcode.startswith("mul"):
        return Operation(product, result, (dtype, dtype))
    add = _add_saturating if "sat" in form.flags else np.add
    return Operation(lambda a, b, c: add(product(a, b), c), result, (dtype, dtype, result))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounds towards zero. The ISA leaves a division by zero unspecified, and NumPy gives 0."""
    return a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b


def _elementwise(form: Form) -> Operation:
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[form.opcode]
    clamped = (lambda a, b: np.maximum(function(a, b), 0)) if "relu" in form.flags else function
    return Operation(FORMATS[form.types[0]].on_registers(clamped), form.dtype, (form.dtype,) * 2)


def _dot_product(form: Form) -> Operation:
    """dp4a multiplies four bytes by four bytes, and dp2a two 16-bit halves by two of the bytes."""
    a_kind, b_kind = (FORMATS[name].element.kind for name in form.types)
    a_part = f"{a_kind}{1 if form.opcode == 'dp4a' else 2}"
    chosen = form.choice({"lo": slice(0, 2), "hi": slice(2, 4)}) or slice(0, 4)

    def dot_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        products = split(a, a_part).astype(S32) * split(b, f"{b_kind}1")[:, chosen]
        return products.sum(axis=1, dtype=S32) + c

    return Operation(dot_product, S32, (U32, U32, S32))


def _absolute_differences(form: Form) -> Operation:
    """Of two halves or four bytes. CUDA's SIMD intrinsics use no other video instruction."""
    size = 4 // int(form.opcode[-1])
    a_part, b_part = (f"{FORMATS[name].element.kind}{size}" for name in form.types[1:])

    def differences(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        parts = np.abs(split(a, a_part).astype(S32) - split(b, b_part))
        if "add" in form.flags:
            return parts.sum(axis=1, dtype=U32) + c
        return join(parts.astype(f"u{size}"))

    return Operation(differences, U32, (U32,) * 3)


SYNTAX: dict[str, Callable[[Form], Operation]] = {
    "add|min|max.int|u16x2|s16x2": _elementwise,
    "min|max.relu.s32|s16x2": _elementwise,
    "sub.int": uniform(np.subtract, 2),
    "add.sat.s32": uniform(_add_saturating, 2),
    "sub.sat.s32": uniform(lambda a, b: saturate(a.astype(S64) - b, S32), 2),
    "mul|mad.lo|hi.int": _multiply,
    "mul|mad.wide.u16|u32|s16|s32": _multiply,
    "mul24|mad24.lo|hi.u32|s32": _multiply,
    "mad|mad24.hi.sat.s32": _multiply,
    "sad.int": uniform(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, 3),
    "div.int": uniform(_divide, 2),
    "rem.int": uniform(np.fmod, 2),
    "abs.signed": uniform(np.abs, 1),
    "neg.signed": uniform(np.negative, 1),
    "dp4a.u32|s32.u32|s32": _dot_product,
    "dp2a.lo|hi.u32|s32.u32|s32": _dot_product,
    "vabsdiff2|vabsdiff4.u32|s32.u32|s32.u32|s32{.add}": _absolute_differences,
}
