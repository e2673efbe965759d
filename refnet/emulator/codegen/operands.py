"""Functions that fetch an instruction's operands from the lanes, and put its results there."""

from collections.abc import Callable
from operator import methodcaller

import numpy as np

from refnet.emulator.codegen.special_registers import special_register
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.program import Instruction, Program, constant, integer
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.runtime.lanes import Lanes

Step = Callable[[Lanes], None]  # an instruction, ready to be applied to the running lanes
Reader = Callable[[Lanes], np.ndarray]
Writer = Callable[[Lanes, np.ndarray], None]


def unknown(instruction: Instruction) -> LoadError:
    return LoadError(f"the emulator does not know the PTX instruction {instruction.name[:99]!r}")


def operands_of(instruction: Instruction, *counts: int) -> tuple[str, ...]:
    """The instruction's operands, which must be as many as one of the counts."""
    if (found := len(instruction.operands)) not in counts:
        expected = " or ".join(map(str, counts))
        raise LoadError(f"{instruction.name[:99]!r} takes {expected} operands, not {found}")
    return instruction.operands


def reader(operand: str, dtype: np.dtype, program: Program) -> Reader:
    if operand in program.register_types:
        return methodcaller("read", operand, dtype)  # quicker than a lambda
    if operand.startswith("!") and dtype.kind == "b" and operand.count("!") == 1:
        read = reader(operand[1:], dtype, program)
        return lambda lanes: ~read(lanes)
    if compute := special_register(operand):
        return lambda lanes: compute(lanes).astype(f"u{dtype.itemsize}", copy=False).view(dtype)

    name, _, offset = operand.partition("+")
    if name in program.variables:
        operand = str(program.variables[name].address + integer(offset or "0"))
    if (value := constant(operand, dtype)) is None:
        raise LoadError(f"the emulator does not know the PTX operand {quote(operand)}")
    return lambda lanes: value


def writer(register: str, dtype: np.dtype, program: Program) -> Writer:
    """A load or conversion may write a register wider than its type. The value is then extended."""
    declared = program.register_types.get(register, dtype)
    if declared.itemsize <= dtype.itemsize:
        return lambda lanes, value: lanes.write(register, value)
    bits = dtype if dtype.kind != "f" else np.dtype(f"u{dtype.itemsize}")
    wide = np.dtype(f"{bits.kind}{declared.itemsize}")
    return lambda lanes, value: lanes.write(register, value.view(bits).astype(wide))
