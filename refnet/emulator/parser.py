"""From PTX text to a list of instructions. It reads the PTX that NVVM writes, not all of PTX."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from refnet.emulator.errors import KernelError

# PTX types are those of instructions, not of registers, which are only so many bits.
TYPES = {
    f"{prefix}{bits}": np.dtype(f"{kind}{bits // 8}")
    for prefix, kind in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (prefix, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}


@dataclass(frozen=True)
class Instruction:
    """`@!%p1 ld.global.v2.f64 {%fd1, %fd2}, [%rd3+8]` has the opcode ld and two operands."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None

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
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    register_types: dict[str, np.dtype] = field(default_factory=dict)

    def register_type(self, name: str) -> np.dtype | None:
        """The declared type, if this is a register. `%r<9>` declares %r0 to %r8."""
        family = name if name in self.register_types else name.rstrip("0123456789")
        return self.register_types.get(family)


_ENTRY = re.compile(r"\.entry\s+\S+?\((?P<parameters>.*?)\)(?P<bounds>.*?)\{", re.S)
_VARIABLE = re.compile(
    r"\.(?P<space>shared|local|const|global)\s+\.align \d+\s+\.(?P<type>\w+)\s+(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{(?P<initial>[\d,\s]*)\})?\s*;"
)
_LABEL = re.compile(r"([\w$]+):")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def parse(ptx: str) -> Program:
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.M)
    entry = _ENTRY.search(ptx)
    if entry is None:
        raise KernelError("the PTX has no kernel in it")
    bounds = re.search(r"\.maxntid ([\d, ]+)", entry["bounds"])
    program = Program(
        parameters=[
            declared.split()[-1] for declared in entry["parameters"].split(",") if declared.strip()
        ],
        max_threads=math.prod(map(int, bounds[1].split(","))) if bounds else None,
    )
    for match in _VARIABLE.finditer(ptx):
        if "NumbaEnv" not in match["name"]:  # Numba declares one for each function, and uses none
            program.variables[match["name"]] = _variable(match)

    body = ptx[entry.end() : _closing_brace(ptx, entry.end())]
    for statement in body.split(";"):
        _add_statement(program, statement)
    return program


def _variable(match: re.Match[str]) -> Variable:
    dtype = TYPES[match["type"]]
    size = None if match["count"] == "" else int(match["count"] or 1) * dtype.itemsize
    initial = np.array([int(item) for item in re.findall(r"\d+", match["initial"] or "")], dtype)
    return Variable(match["space"], size, initial.tobytes())


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise KernelError("the PTX ends in the middle of the kernel")


def _add_statement(program: Program, statement: str) -> None:
    # Braces before a statement only open or close a scope for temporary registers.
    statement = statement.lstrip("{} \t\n")
    while label := _LABEL.match(statement):
        program.labels[label[1]] = len(program.instructions)
        statement = statement[label.end() :].lstrip("{} \t\n")

    if statement.startswith(".reg"):
        _, type_name, names = statement.replace(".reg.", ".reg .").split(maxsplit=2)
        for name in names.split(","):
            program.register_types[name.split("<")[0].strip()] = TYPES[type_name[1:]]
    elif statement and not statement.startswith("."):
        guard = None
        if statement.startswith("@"):
            guard, statement = statement[1:].split(maxsplit=1)
        name, *rest = statement.split(maxsplit=1)
        opcode, *modifiers = name.split(".")
        operands = tuple(operand.strip() for operand in _OPERAND.findall("".join(rest)))
        program.instructions.append(Instruction(opcode, tuple(modifiers), operands, guard))


def elements(operand: str) -> list[str]:
    """The registers of a vector operand such as `{%f1, %f2}`, or the operand alone."""
    return [element.strip() for element in operand.strip("{}").split(",")]


def constant(operand: str, dtype: np.dtype) -> np.ndarray | None:
    """The value of a literal, as an array of one element; None if the operand is no literal."""
    if operand[:2] in ("0f", "0d"):  # the bits of a float or a double
        bits = bytes.fromhex(operand[2:])[::-1]
        value = np.frombuffer(bits, f"<f{len(bits)}")
        return value.astype(dtype) if dtype.kind == "f" else value.view(dtype)
    if operand[0].isdigit() or operand[0] == "-":
        return np.array([int(operand.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)
    return None
