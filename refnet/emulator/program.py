"""A kernel as the emulator sees it: one list of instructions, with every call written out."""

import linecache
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

# PTX types are those of instructions, not of registers, which are only so many bits.
TYPES = {
    f"{prefix}{bits}": np.dtype(f"{kind}{bits // 8}")
    for prefix, kind in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (prefix, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


Origin = tuple[Line, ...]  # an instruction's line of Python, then the lines that led there


def describe(origin: Origin) -> str:
    return ", called from ".join(map(_place, origin)) or "an unknown line"


def _place(line: Line) -> str:
    """A notebook's cell has a made-up file name, so its lines are better known by their code."""
    code = "" if Path(line.file).exists() else linecache.getline(*line).strip()
    return f"line {line.number} `{code}`" if code else f"{line.file}:{line.number}"


@dataclass(frozen=True, eq=False)
class Instruction:
    """`@!%p1 ld.global.v2.f64 {%fd1, %fd2}, [%rd3+8]` has the opcode ld and two operands."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None
    origin: Origin = ()

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @property
    def types(self) -> list[np.dtype]:
        return [TYPES[modifier] for modifier in self.modifiers if modifier in TYPES]


@dataclass(frozen=True)
class Variable:
    space: str  # shared, local, const or global
    size: int | None  # in bytes; None for dynamic shared memory, whose size the launch sets
    initial: bytes = b""


@dataclass
class Program:
    parameters: list[str]
    max_threads: int | None  # the kernel's launch bounds
    variables: dict[str, Variable]
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_types: dict[str, np.dtype] = field(default_factory=dict)


def elements(operand: str) -> list[str]:
    """The registers of a vector operand such as `{%f1, %f2}`, or the operand alone."""
    return [element.strip() for element in operand.strip("{}()").split(",") if element.strip()]


def constant(operand: str, dtype: np.dtype) -> np.ndarray | None:
    """The value of a literal, as an array of one element; None if the operand is no literal."""
    if operand[:2].lower() in ("0f", "0d"):  # the bits of a float or a double
        bits = bytes.fromhex(operand[2:])[::-1]
        value = np.frombuffer(bits, f"<f{len(bits)}")
        return value.astype(dtype) if dtype.kind == "f" else value.view(dtype)
    if operand[0].isdigit() or operand[0] == "-":
        return np.array([int(operand.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)
    return None
