"""The instructions that compute a register from registers, each as one function on NumPy arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refnet.emulator import floats
from refnet.emulator.program import TYPES, Instruction

Function = Callable[..., Any]

U32, PRED = TYPES["u32"], TYPES["pred"]


class Operation(NamedTuple):
    function: Function
    sources: tuple[np.dtype, ...]  # the type as which each source operand is read


def _from_float64(function: Function) -> Function:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards 0


def _count_bits(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(x).astype(U32)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    for step in range((8 * x.itemsize).bit_length() - 1):
        x = x | (x >> (1 << step))
    return _count_bits(~x)


def _reverse_bits(x: np.ndarray) -> np.ndarray:
    return np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(x.dtype)


# Every operand of these has the instruction's type.
_PLAIN: dict[str, Function] = {
    "mov": lambda x: x,
    "cvta": lambda x: x,  # all state spaces share one range of addresses here
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,  # which drop NaN, as PTX does
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": _count_bits,
    "clz": _leading_zeros,
    "brev": _reverse_bits,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    # A GPU approximates these to a few units in the last place. Here they are rounded once.
    "rsqrt": _from_float64(lambda x: 1 / np.sqrt(x)),
    "ex2": _from_float64(np.exp2),
    "lg2": _from_float64(np.log2),
    "sin": _from_float64(np.sin),
    "cos": _from_float64(np.cos),
    "tanh": _from_float64(np.tanh),
}

_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    # A final u means "or unordered": true if either side is NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}

_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_DIRECTED = {"rm", "rp", "rz"}
_WITHOUT_EFFECT = {"rn", "approx", "full", "to", "global", "shared", "local", "const"}


def operation(instruction: Instruction) -> Operation | None:
    """What an instruction computes; None if it, or any one of its modifiers, is unknown."""
    flags = set(instruction.modifiers) - TYPES.keys() - _WITHOUT_EFFECT
    types = instruction.types
    if not types:
        return None
    finish = flags & {"ftz", "sat"} if any(dtype.kind == "f" for dtype in types) else set()
    found = _exact(instruction.opcode, flags - finish, types, len(instruction.operands) - 1)
    return found and Operation(_finished(found.function, finish), found.sources)


def _finished(function: Function, flags: set[str]) -> Function:
    def flushed(x: np.ndarray) -> np.ndarray:
        return floats.flush_subnormal(x) if "ftz" in flags and x.dtype.kind == "f" else x

    def finished(*sources: np.ndarray) -> np.ndarray:
        result = flushed(function(*map(flushed, sources)))
        saturate = "sat" in flags and result.dtype.kind == "f"
        return np.fmin(np.fmax(result, 0), 1) if saturate else result

    return finished if flags else function


def _exact(opcode: str, flags: set[str], types: list[np.dtype], arity: int) -> Operation | None:
    if opcode == "shf" and flags in ({"l", "wrap"}, {"r", "wrap"}):
        return Operation(partial(_funnel_shift, left="l" in flags), (U32,) * 3)
    if len(flags) > 1:
        return None
    flag, dtype = next(iter(flags), None), types[-1]
    same = (dtype,) * arity

    if opcode == "cvt":
        convert = _conversion(types[0], dtype, flag)
        return convert and Operation(convert, same)
    if opcode == "setp" and flag in _COMPARISONS:
        flag = "neu" if flag == "ne" and dtype.kind != "f" else flag  # the same, and quicker
        return Operation(_COMPARISONS[flag], same)
    if opcode in ("mul", "mad") and flag in ("lo", "hi", "wide"):
        return _integer_product(opcode, flag, dtype)
    if flag in _DIRECTED and dtype == np.float32 and opcode in ("add", "sub", "mul", "fma"):
        return Operation(_directed(opcode, flag), same)
    if flag is not None:
        return None

    if opcode == "fma" and dtype.itemsize >= 4:
        return Operation(floats.fused_multiply_add(), same)
    if opcode == "selp":
        return Operation(lambda a, b, choice: np.where(choice, a, b), (dtype, dtype, PRED))
    if opcode in ("shl", "shr"):
        shift, bits = np.left_shift if opcode == "shl" else np.right_shift, 8 * dtype.itemsize
        return Operation(lambda x, by: shift(x, np.minimum(by, bits).astype(dtype)), (dtype, U32))
    if opcode == "prmt":
        return Operation(_permute_bytes, same)
    if opcode == "bfe":
        return Operation(_extract_bits, (dtype, U32, U32))
    if opcode == "bfi":
        return Operation(_insert_bits, (dtype, dtype, U32, U32))
    return Operation(_PLAIN[opcode], same) if opcode in _PLAIN else None


def _conversion(to: np.dtype, source: np.dtype, flag: str | None) -> Function | None:
    if flag is None:
        return lambda x: x.astype(to)
    if flag not in _TO_WHOLE:
        return None
    whole = _TO_WHOLE[flag]
    return whole if to == source else lambda x: floats.to_integer(whole(x), to)


def _directed(opcode: str, mode: str) -> Function:
    def compute(*sources: np.ndarray) -> np.ndarray:
        a, b, *c = (source.astype(np.float64) for source in sources)
        if opcode in ("add", "sub"):
            return floats.round_sum(a, b if opcode == "add" else -b, mode)
        return floats.round_sum(a * b, c[0] if c else np.array(-0.0), mode)  # a * b is exact

    return compute


def _integer_product(opcode: str, part: str, dtype: np.dtype) -> Operation:
    bits = 8 * dtype.itemsize
    wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}" if bits < 64 else object)
    products: dict[str, Function] = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(wide) * b.astype(wide),
        "hi": lambda a, b: ((a.astype(wide) * b.astype(wide)) >> bits).astype(dtype),
    }
    product = products[part]
    if opcode == "mul":
        return Operation(product, (dtype, dtype))
    addend = wide if part == "wide" else dtype
    return Operation(lambda a, b, c: product(a, b) + c, (dtype, dtype, addend))


def _funnel_shift(low: np.ndarray, high: np.ndarray, by: np.ndarray, left: bool) -> np.ndarray:
    both = low.astype(np.uint64) | (high.astype(np.uint64) << 32)
    return ((both << (by & 31)) >> 32 if left else both >> (by & 31)).astype(U32)


def _permute_bytes(a: np.ndarray, b: np.ndarray, choices: np.ndarray) -> np.ndarray:
    both, result = a.astype(np.uint64) | (b.astype(np.uint64) << 32), np.zeros(1, np.uint64)
    for place in range(4):
        choice = choices >> (4 * place)
        byte = (both >> (8 * (choice & 7))) & 0xFF
        result = result | (np.where(choice & 8, (byte >> 7) * 0xFF, byte) << (8 * place))
    return result.astype(U32)


def _extract_bits(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    bits = 8 * x.itemsize
    start = np.minimum(start & 0xFF, bits)
    end = np.minimum(start + (length & 0xFF), bits)
    # Up to the top and down again, which also extends the sign of a signed type.
    field = (x << (bits - end).astype(x.dtype)) >> (bits - end + start).astype(x.dtype)
    return np.where(length & 0xFF == 0, 0, field)


def _insert_bits(
    field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray
) -> np.ndarray:
    start, length = (start & 0xFF).astype(base.dtype), (length & 0xFF).astype(base.dtype)
    mask = ~(~np.zeros_like(base) << length) << start
    return (base & ~mask) | ((field << start) & mask)
