"""Connects an instruction to its registers, after checking their number, shape and width."""

import numpy as np

from refnet.emulator.codegen.arithmetic.formats import PRED
from refnet.emulator.codegen.arithmetic.operations import Operation
from refnet.emulator.codegen.operands import Reader, Step, Writer, operands_of, reader, writer
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.program import Instruction, Program, elements
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.runtime.lanes import Lanes


class Registers:
    def __init__(self, instruction: Instruction, program: Program) -> None:
        self.instruction, self._program = instruction, program

    def operands(self, count: int) -> tuple[str, ...]:
        return operands_of(self.instruction, count)

    def vector(self, operand: str, count: int) -> list[str]:
        if not operand.startswith("{") or len(elements(operand)) != count:
            raise self.error(f"takes a vector of {count} in place of {quote(operand)}")
        return elements(operand)

    def source(self, operand: str, dtype: np.dtype) -> Reader:
        if (register := operand.lstrip("!")) in self._program.register_types:
            self._check_width(register, dtype)
        return reader(operand, dtype, self._program)

    def target(self, operand: str, dtype: np.dtype) -> Writer:
        if operand == "_":  # the sink
            return lambda lanes, value: None
        if operand not in self._program.register_types:
            raise self.error(f"cannot write to {quote(operand)}, which is not a declared register")
        self._check_width(operand, dtype)
        return writer(operand, dtype, self._program)

    def error(self, message: str) -> LoadError:
        return LoadError(f"the PTX instruction {self.instruction.name!r} {message}")

    def _check_width(self, register: str, dtype: np.dtype) -> None:
        declared = self._program.register_types[register]
        may_be_wider = self.instruction.opcode == "cvt" and declared.itemsize > dtype.itemsize
        if _width(declared) != _width(dtype) and not may_be_wider:
            raise self.error(
                f"takes {_width(dtype)} in place of {quote(register)}, which is {_width(declared)}"
            )


def _width(dtype: np.dtype) -> str:
    return "a predicate" if dtype == PRED else f"a {8 * dtype.itemsize}-bit register"


def bind(operation: Operation, registers: Registers) -> Step:
    """The step that reads an operation's sources, applies it, and writes its result."""
    target, *operands = registers.operands(1 + len(operation.sources))
    sources = [registers.source(*pair) for pair in zip(operands, operation.sources, strict=True)]
    function, second = operation.function, operation.second

    if second and target.count("|") == 1:
        write_p, write_q = (registers.target(name.strip(), PRED) for name in target.split("|"))

        def write_both(lanes: Lanes) -> None:
            values = [source(lanes) for source in sources]
            write_p(lanes, function(*values))
            write_q(lanes, second(*values))

        return write_both

    write = registers.target(target, operation.result)
    # Most instructions have one source or two, and a list would slow them down.
    if len(sources) == 1:
        (a,) = sources
        return lambda lanes: write(lanes, function(a(lanes)))
    if len(sources) == 2:
        a, b = sources
        return lambda lanes: write(lanes, function(a(lanes), b(lanes)))
    return lambda lanes: write(lanes, function(*[source(lanes) for source in sources]))
