"""The ISA's "Logic and Shift Instructions", and the others that count, pick or move bits.

A NumPy shift by the width of the type or more shifts every bit out, as PTX's does.
"""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic.formats import S32, U32, U64, bits_of
from refnet.emulator.codegen.arithmetic.operations import Form, Function, Operation, uniform

_NOT_FOUND = np.uint32(0xFFFFFFFF)


def _look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """lop3 is any function of three bits: bit 4a + 2b + c of the truth table is its value."""
    choices = [-((table >> row) & 1) for row in range(8)]  # each bit, repeated 32 times
    for bit in (c, b, a):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [if_clear ^ (bit & (if_clear ^ if_set)) for if_clear, if_set in pairs]
    return choices[0]


def _shift(form: Form) -> Operation:
    dtype, shift = form.dtype, np.left_shift if form.opcode == "shl" else np.right_shift
    width = np.uint32(8 * dtype.itemsize)
    return Operation(
        lambda x, by: shift(x, np.minimum(by, width).astype(dtype)), dtype, (dtype, U32)
    )


def _limiter(form: Form) -> Function:
    """What .clamp and .wrap do to a number of bits."""
    return (lambda n: np.minimum(n, 32)) if "clamp" in form.flags else (lambda n: n & 31)


def _funnel_shift(form: Form) -> Operation:
    limit, is_left = _limiter(form), "l" in form.flags

    def funnel_shift(low: np.ndarray, high: np.ndarray, by: np.ndarray) -> np.ndarray:
        from_low = 32 - limit(by) if is_left else limit(by)
        return (low >> from_low) | (high << (32 - from_low))

    return Operation(funnel_shift, U32, (U32,) * 3)


def _count_ones(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(x).astype(U32)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    for step in range((8 * x.itemsize).bit_length() - 1):
        x = x | (x >> (1 << step))
    return _count_ones(~x)


def _counting(function: Function) -> Callable[[Form], Operation]:
    return lambda form: Operation(function, U32, (form.dtype,))


def _find_highest_bit(form: Form) -> Operation:
    """Where the highest bit that is not a sign bit is, or the shift that takes it to the top."""
    top = 8 * form.dtype.itemsize - 1

    def find(x: np.ndarray) -> np.ndarray:
        zeros = _leading_zeros(bits_of(np.where(x < 0, ~x, x)))
        return np.where(zeros > top, _NOT_FOUND, zeros if "shiftamt" in form.flags else top - zeros)

    return Operation(find, U32, (form.dtype,))


def _find_nth_one(mask: np.ndarray, base: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Walk from the base in the direction of the offset's sign, and count ones on the way."""
    steps, offset = np.arange(32), offset[:, None].astype(np.int64)
    positions = base[:, None] + np.sign(offset) * steps
    is_one = (mask[:, None] >> positions.astype(U64)) & 1  # zero beyond either end
    is_wanted = (is_one == 1) & (is_one.cumsum(axis=1) == np.maximum(np.abs(offset), 1))
    return np.where(is_wanted, positions, -1).max(axis=1).astype(U32)


def _reverse(x: np.ndarray) -> np.ndarray:
    return np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little").view(x.dtype)


def _field_mask(start: np.ndarray, length: np.ndarray, dtype: np.dtype = U32) -> np.ndarray:
    return ~(~dtype.type(0) << length.astype(dtype)) << start.astype(dtype)


def _extract_field(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    width, start, length = 8 * x.itemsize, start & 0xFF, length & 0xFF
    end = np.minimum(start + length, width)
    # Shift the field up to the top bit and then down, which extends the sign of a signed type.
    field = (x << (width - end).astype(x.dtype)) >> (width - end + start).astype(x.dtype)
    return field * (length != 0)


def _insert_field(
    field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray
) -> np.ndarray:
    mask = _field_mask(start & 0xFF, length & 0xFF, base.dtype)
    return (base & ~mask) | ((field << (start & 0xFF)) & mask)


def _make_mask(form: Form) -> Operation:
    limit = _limiter(form)
    return Operation(lambda start, n: _field_mask(limit(start), limit(n)), U32, (U32, U32))


def _extend(form: Form) -> Operation:
    limit, dtype = _limiter(form), form.dtype
    return Operation(
        lambda x, n: _extract_field(x, np.zeros(1, U32), limit(n)), dtype, (dtype, U32)
    )


def _permute(a: np.ndarray, b: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    """Each hexadecimal digit picks one of eight bytes. With 8 added, it repeats the byte's sign."""
    both, result = (b.astype(U64) << 32) | a, np.zeros(1, U32)
    spreads_signs = (selectors & 0x8888).any()
    for place in range(4):
        digit = selectors >> 4 * place
        byte = (both >> 8 * (digit & 7)).astype(U32) & 0xFF
        if spreads_signs:
            byte = np.where(digit & 8, 0xFF * (byte >> 7), byte)
        result = result | (byte << 8 * place)
    return result


# The selectors that each of prmt's modes uses, by the last two bits of its third source.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _permute_by_mode(form: Form) -> Operation:
    selectors = np.array(_PERMUTATIONS[form.flags[0]], U32)
    return Operation(lambda a, b, c: _permute(a, b, selectors[c & 3]), U32, (U32,) * 3)


SYNTAX: dict[str, Callable[[Form], Operation]] = {
    "and.pred|bits": uniform(np.bitwise_and, 2),
    "or.pred|bits": uniform(np.bitwise_or, 2),
    "xor.pred|bits": uniform(np.bitwise_xor, 2),
    "not.pred|bits": uniform(np.invert, 1),
    "cnot.bits": uniform(lambda x: (x == 0).astype(x.dtype), 1),
    "lop3.b32": uniform(_look_up, 4),
    "shl.bits": _shift,
    "shr.bits|int": _shift,
    "shf.l|r.clamp|wrap.b32": _funnel_shift,
    "popc.b32|b64": _counting(_count_ones),
    "clz.b32|b64": _counting(_leading_zeros),
    "bfind{.shiftamt}.u32|u64|s32|s64": _find_highest_bit,
    "fns.b32": lambda form: Operation(_find_nth_one, U32, (U32, U32, S32)),
    "brev.b32|b64": uniform(_reverse, 1),
    "bfe.u32|u64|s32|s64": lambda f: Operation(_extract_field, f.dtype, (f.dtype, U32, U32)),
    "bfi.b32|b64": lambda f: Operation(_insert_field, f.dtype, (f.dtype, f.dtype, U32, U32)),
    "bmsk.clamp|wrap.b32": _make_mask,
    "szext.clamp|wrap.u32|s32": _extend,
    "prmt.b32": uniform(_permute, 3),
    "prmt.b32.f4e|b4e|rc8|ecl|ecr|rc16": _permute_by_mode,
}
