"""A kernel as the emulator sees it: one list of instructions, with every call inlined."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.source_lines import Origin, quote

# PTX types are those of instructions, not of registers, which are only so many bits.
TYPES = {
    f"{prefix}{bits}": np.dtype(f"{kind}{bits // 8}")
    for prefix, kind in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (prefix, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}
U32, PRED = TYPES["u32"], TYPES["pred"]

NAME = re.compile(r"(?<![\w$.%])[%$A-Za-z_][\w$]*", re.ASCII)

# At these instructions threads wait for one another.
MATRIX_INSTRUCTIONS = ("mma", "ldmatrix", "movmatrix")
CONVERGENCE_POINTS = ("bar", "barrier", "shfl", "vote", "match", "redux", *MATRIX_INSTRUCTIONS)
_WITHOUT_RESULT = ("bra", "bar", "barrier", "call", "cp", "nanosleep", "stackrestore")


@dataclass(frozen=True, eq=False)
class Instruction:
    """`@!%p1 ld.global.v2.f64 {%fd1, %fd2}, [%rd3+8]` has the opcode ld and two operands."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None
    origin: Origin = ()
    ptx_line: int = 0
    is_merged: bool = False  # the compiler made it from several lines of source, and gave it line 0
    starts_cas_loop: bool = False  # a plain load whose value a compare-and-swap then confirms

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @property
    def types(self) -> list[np.dtype]:
        return [TYPES[modifier] for modifier in self.modifiers if modifier in TYPES]

    @cached_property
    def outputs(self) -> list[str]:
        """The registers that it writes, which are those of its first operand."""
        if not self.operands or self.operands[0].startswith("["):
            return []
        if self.opcode in _WITHOUT_RESULT and "red" not in self.modifiers:
            return []
        return elements(self.operands[0].replace("|", ","))

    @cached_property
    def inputs(self) -> list[str]:
        """The registers and other names that it reads."""
        return NAME.findall(" ".join((*self.operands[bool(self.outputs) :], self.guard or "")))


class Parameter(NamedTuple):
    name: str
    size: int  # in bytes
    type: str  # such as u64 or f32; a struct is an array of b8


@dataclass(frozen=True)
class Variable:
    space: str  # shared, local, const, global, or param for a parameter of the kernel
    size: int | None  # in bytes; None for dynamic shared memory, whose size the launch sets
    address: int
    initial: bytes = b""


@dataclass
class Program:
    name: str
    parameters: list[Parameter] = field(default_factory=list)
    max_threads: int | None = None  # the kernel's launch bounds
    required_block: tuple[int, ...] | None = None
    variables: dict[str, Variable] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_types: dict[str, np.dtype] = field(default_factory=dict)

    def bytes_in(self, space: str) -> int:
        return sum(v.size or 0 for v in self.variables.values() if v.space == space)

    @cached_property
    def used_names(self) -> set[str]:
        """Every name that an instruction reads. It is cached, so use it only on a whole program."""
        return {name for instruction in self.instructions for name in instruction.inputs}


def elements(operand: str) -> list[str]:
    """The registers of a vector operand such as `{%f1, %f2}`, or the operand alone."""
    return [element.strip() for element in operand.strip("{}()").split(",") if element.strip()]


_INTEGER = re.compile(
    r"([-+]?)(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|(0[0-7]{0,22})|[1-9]\d{0,19})U?"
)
_FLOAT_BITS = re.compile(r"(-?)(?:0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16}))")
_DECIMAL = re.compile(r"[-+]?(\d++\.\d*+|\.\d++|\d++(?=[eE]))([eE][-+]?\d+)?")


def integer(text: str) -> int:
    """An integer literal, which PTX writes as C does."""
    if not (match := _INTEGER.fullmatch(text)):
        raise LoadError(f"expected an integer, not {quote(text)}")
    return int(match[1] + match[2], 8 if match[3] else 0)


def constant(operand: str, dtype: np.dtype) -> np.ndarray | None:
    """The value of a literal, as an array of one element; None if the operand is no literal."""
    if _INTEGER.fullmatch(operand):
        if dtype.kind != "f":
            return np.array([integer(operand) % 2**64], np.uint64).astype(dtype)
        value = np.array([float(integer(operand))])
    elif match := _FLOAT_BITS.fullmatch(operand):
        bits = bytes.fromhex(match[2] or match[3])[::-1]
        value = np.frombuffer(bits, f"<f{len(bits)}")
        value = -value if match[1] else value
    elif _DECIMAL.fullmatch(operand):
        value = np.array([float(operand)])
    else:
        return None
    if dtype.itemsize < 2:
        raise LoadError(f"expected an integer, not {quote(operand)}")
    with np.errstate(all="ignore"):
        return value.astype(f"f{dtype.itemsize}").view(dtype)
