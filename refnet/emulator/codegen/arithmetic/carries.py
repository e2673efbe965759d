"""The ISA's "Extended-Precision Integer Arithmetic Instructions": long sums, a word at a time.

.cc writes the carry flag, and addc, subc and madc read it.
"""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic.formats import PRED, bits_of
from refnet.emulator.codegen.arithmetic.integers import high_product
from refnet.emulator.codegen.arithmetic.operations import Form
from refnet.emulator.codegen.arithmetic.registers import Registers
from refnet.emulator.codegen.operands import Step
from refnet.emulator.runtime.lanes import Lanes

_CARRY = "CC.CF"  # the ISA's name for the flag, which no declared register can have


def _with_carry(form: Form, registers: Registers) -> Step:
    opcode, reads_carry, writes_carry = form.opcode[:3], form.opcode[3:] == "c", "cc" in form.flags
    product = high_product if "hi" in form.flags else np.multiply
    target, *operands = registers.operands(4 if opcode == "mad" else 3)
    write = registers.target(target, form.dtype)
    sources = [registers.source(operand, form.dtype) for operand in operands]

    def step(lanes: Lanes) -> None:
        *first, last = [source(lanes) for source in sources]
        a, b = bits_of(product(*first) if opcode == "mad" else first[0]), bits_of(last)
        carry = lanes.read(_CARRY, PRED) if reads_carry else np.zeros(1, PRED)
        if opcode == "sub":
            result, carry = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            carry = (result < a) | ((result == a) & carry)
        write(lanes, result)
        if writes_carry:
            lanes.write(_CARRY, carry)

    return step


SYNTAX: dict[str, Callable[[Form, Registers], Step]] = {
    "add|sub.cc.u32|s32|u64|s64": _with_carry,
    "addc|subc{.cc}.u32|s32|u64|s64": _with_carry,
    "mad.lo|hi.cc.u32|s32|u64|s64": _with_carry,
    "madc.lo|hi{.cc}.u32|s32|u64|s64": _with_carry,
}
