import numpy as np
import pytest

from refnet.emulator.codegen.arithmetic import bits
from tests.emulator.codegen.arithmetic.harness import check, evaluate, execute, forms, opcodes
from tests.emulator.codegen.arithmetic.values import decode, width

NOT_FOUND = 0xFFFFFFFF

# The ISA's table: for each value of the selector, the source of each byte from the highest down.
PERMUTATIONS = {
    "f4e": "3210 4321 5432 6543",
    "b4e": "5670 6701 7012 0123",
    "rc8": "0000 1111 2222 3333",
    "ecl": "3210 3211 3222 3333",
    "ecr": "0000 1110 2210 3210",
    "rc16": "1010 3232 1010 3232",
}


def bit(x, i):
    return x >> i & 1


def from_bits(function, count):
    return sum(function(i) << i for i in range(count))


def define(form):
    (name,), flags = form.types, form.flags
    n = width(name)

    def limit(count):
        return min(count, 32) if "clamp" in flags else count % 32

    def shf(a, b, c):
        return (b << 32 | a) << limit(c) >> 32 if "l" in flags else (b << 32 | a) >> limit(c)

    def bfind(a):
        if not (length := (~a if a < 0 else a).bit_length()):
            return NOT_FOUND
        return n - length if "shiftamt" in flags else length - 1

    def fns(mask, base, offset):
        if base > 31:
            return None
        path = range(base, 32) if offset > 0 else range(base, -1, -1) if offset < 0 else [base]
        ones, skipped = [i for i in path if bit(mask, i)], max(abs(offset) - 1, 0)
        return ones[skipped] if skipped < len(ones) else NOT_FOUND

    def bfe(a, start, length):
        start, length = start % 256, length % 256
        sign = bit(a, min(start + length - 1, n - 1)) if name[0] == "s" and length else 0
        return from_bits(lambda i: bit(a, start + i) if i < length and start + i < n else sign, n)

    def bfi(a, b, start, length):
        start, length = start % 256, length % 256
        return from_bits(lambda i: bit(a, i - start) if 0 <= i - start < length else bit(b, i), n)

    def bmsk(a, b):
        return from_bits(lambda i: limit(a) <= i < limit(a) + limit(b), 32)

    def prmt(a, b, c):
        digits = PERMUTATIONS[flags[0]].split()[c % 4] if flags else f"{c % 2**16:04x}"
        source, result = (b << 32 | a).to_bytes(8, "little"), 0
        for digit in digits:
            spreads_sign, index = divmod(int(digit, 16), 8)
            result = result << 8 | (255 * bit(source[index], 7) if spreads_sign else source[index])
        return result

    return {
        "and": (name, [name] * 2, lambda a, b: a & b),
        "or": (name, [name] * 2, lambda a, b: a | b),
        "xor": (name, [name] * 2, lambda a, b: a ^ b),
        "not": (name, [name], lambda a: ~a),
        "cnot": (name, [name], lambda a: a == 0),
        "shl": (name, [name, "u32"], lambda a, b: a << min(b, n)),
        "shr": (name, [name, "u32"], lambda a, b: a >> min(b, n)),
        "shf": (name, [name] * 3, shf),
        "popc": ("u32", [name], int.bit_count),
        "clz": ("u32", [name], lambda a: n - a.bit_length()),
        "bfind": ("u32", [name], bfind),
        "fns": (name, [name, "u32", "s32"], fns),
        "brev": (name, [name], lambda a: from_bits(lambda i: bit(a, n - 1 - i), n)),
        "bfe": (name, [name, "u32", "u32"], bfe),
        "bfi": (name, [name, name, "u32", "u32"], bfi),
        "bmsk": (name, [name] * 2, bmsk),
        "szext": (name, [name, "u32"], lambda a, b: limit(b) and decode(a, f"{name[0]}{limit(b)}")),
        "prmt": (name, [name] * 3, prmt),
    }[form.opcode]


@pytest.mark.parametrize("opcode", sorted(set(opcodes(bits.SYNTAX)) - {"lop3"}))
def test_bit_instruction(opcode):
    check(forms(bits.SYNTAX, opcode), define, count=300)


def test_every_truth_table_of_lop3(rng):
    a, b, c = values = rng.integers(2**32, size=(3, 4)).tolist()
    body = "; ".join(f"lop3.b32 d{table}, s0, s1, s2, {table}" for table in range(256))
    computed = execute(body, ["b32"] * 256, ["b32"] * 3, values)
    for (table, lane), got in np.ndenumerate(computed):
        rows = [4 * bit(a[lane], i) + 2 * bit(b[lane], i) + bit(c[lane], i) for i in range(32)]
        assert got == sum(bit(table, row) << i for i, row in enumerate(rows))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # The ISA's own examples.
        ("fns.b32 d0, 0xaaaaaaaa, 3, 1", 3),
        ("fns.b32 d0, 0xaaaaaaaa, 3, -1", 3),
        ("fns.b32 d0, 0xaaaaaaaa, 2, 1", 3),
        ("fns.b32 d0, 0xaaaaaaaa, 2, -1", 1),
        ("szext.wrap.u32 d0, 0xffffffff, 0", 0),
        ("bmsk.wrap.b32 d0, 1, 2", 6),
        ("lop3.b32 d0, 0xF0, 0xCC, 0xAA, 0x1A", 0x1A),
        # Bytes, and then the signs of bytes.
        ("prmt.b32 d0, 0x33221100, 0x77665544, 0x0572", 0x00557722),
        ("prmt.b32 d0, 0x33228100, 0x77665544, 0xA991", 0x00FFFF81),
    ],
)
def test_with_literals(body, expected):
    assert evaluate(body, "b32") == expected
