"""Functions that fetch an instruction's operands from the lanes, and put its results there."""

import re
from collections.abc import Callable

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.lanes import Lanes
from refnet.emulator.program import Instruction, Program, constant

Step = Callable[[Lanes], None]  # an instruction, ready to be applied to the running lanes
Reader = Callable[[Lanes], np.ndarray]
Writer = Callable[[Lanes, np.ndarray], None]

_SPECIAL = re.compile(r"%(n?(tid|ctaid)\.[xyz]|laneid|warpid|lanemask_lt|dynamic_smem_size)")


def unknown(instruction: Instruction) -> KernelError:
    return KernelError(f"the emulator does not know the PTX instruction {instruction.name!r}")


def reader(operand: str, dtype: np.dtype, program: Program) -> Reader:
    if operand.startswith("!"):
        read = reader(operand[1:], dtype, program)
        return lambda lanes: ~read(lanes)
    if (value := constant("32" if operand == "WARP_SZ" else operand, dtype)) is not None:
        return lambda lanes: value
    # The launch puts the addresses of variables in registers of their names.
    if not (
        operand in program.register_types
        or operand in program.variables
        or _SPECIAL.fullmatch(operand)
    ):
        raise KernelError(f"the emulator does not know the PTX operand {operand!r}")
    return lambda lanes: lanes.read(operand, dtype)


def writer(register: str, dtype: np.dtype, program: Program) -> Writer:
    """Loads and conversions may write a register that is wider than their type, and extend."""
    declared = program.register_types.get(register, dtype)
    if declared.itemsize <= dtype.itemsize:
        return lambda lanes, value: lanes.write(register, value)
    bits = dtype if dtype.kind != "f" else np.dtype(f"u{dtype.itemsize}")
    wide = np.dtype(f"{bits.kind}{declared.itemsize}")
    return lambda lanes, value: lanes.write(register, value.view(bits).astype(wide))
