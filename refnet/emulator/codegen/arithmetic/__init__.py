"""The instructions that compute registers from registers, in files that follow the PTX ISA.

Each file ends with a table of the syntax that it accepts. Most entries give an `Operation`, a
function of NumPy arrays. Those that need more than a list of registers give the step itself.
"""

import math

from refnet.emulator.codegen.arithmetic import (
    bits,
    carries,
    comparisons,
    conversions,
    floats,
    integers,
    moves,
    tensor_cores,
)
from refnet.emulator.codegen.arithmetic.formats import FORMATS
from refnet.emulator.codegen.arithmetic.operations import Form, Table
from refnet.emulator.codegen.arithmetic.registers import Registers, bind
from refnet.emulator.codegen.operands import Step, unknown
from refnet.emulator.ptx.program import Instruction, Program
from refnet.emulator.runtime.lanes import WARP

OPERATIONS = Table(
    {**integers.SYNTAX, **floats.SYNTAX, **comparisons.SYNTAX, **bits.SYNTAX, **conversions.SYNTAX}
)
STEPS = Table({**moves.SYNTAX, **carries.SYNTAX, **tensor_cores.SYNTAX})

_FLOPS = {"add": 1, "sub": 1, "mul": 1, "fma": 2, "mad": 2}


def translate(instruction: Instruction, program: Program) -> Step:
    form, registers = Form.of(instruction), Registers(instruction, program)
    if make_step := STEPS.find(form):
        return make_step(form, registers)
    if (make_operation := OPERATIONS.find(form)) and (operation := make_operation(form)):
        return bind(operation, registers)
    raise unknown(instruction)


def flops(instruction: Instruction) -> int:
    """The floating-point operations that each active lane performs.

    An addition, subtraction or multiplication is one, and a fused multiply-add is two, for each
    element of a packed type. An mma is 2 m n k, shared among the warp. That is what a GPU's peak
    rate counts. Division, square roots, ex2 and the like, min, max, comparisons and conversions
    count as none, and so does everything on integers.
    """
    form = Form.of(instruction)
    if not form.types or not (first := FORMATS[form.types[0]]).is_float:
        return 0
    if form.opcode == "mma" and STEPS.find(form):
        return 2 * math.prod(tensor_cores.shape_of(form)) // WARP
    return _FLOPS.get(form.opcode, 0) * first.packed
