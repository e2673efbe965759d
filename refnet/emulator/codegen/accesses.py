"""Loads and stores."""

import numpy as np

from refnet.emulator.codegen.addressing import (
    SPACES,
    Address,
    flags_of,
    read,
    type_of,
    without_cache_policy,
    write,
)
from refnet.emulator.codegen.operands import Step, operands_of, reader, unknown, writer
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.program import TYPES, U32, Instruction, Program, elements
from refnet.emulator.runtime.lanes import WARP, Lanes

_VECTORS = {"v2": 2, "v4": 4, "v8": 8}


def _registers(instruction: Instruction, operand: str) -> list[str]:
    """The registers that are moved, of which a vector access has several."""
    flags = flags_of(instruction) - TYPES.keys()
    if len(flags) > 1 or flags - _VECTORS.keys():
        raise unknown(instruction)
    count = _VECTORS[flags.pop()] if flags else 1
    if len(registers := elements(operand)) != count or count * type_of(instruction).itemsize > 32:
        raise LoadError(f"{instruction.name!r} cannot move {len(registers)} registers")
    return registers


def load(instruction: Instruction, program: Program) -> Step:
    dtype, (destination, source) = type_of(instruction), without_cache_policy(instruction, 2)
    targets, address = _registers(instruction, destination), Address(source, program)
    writers = [writer(target, dtype, program) for target in targets]

    def from_memory(lanes: Lanes) -> None:
        accesses = address.locate(lanes, "reads", dtype, len(targets))
        values, causes = read(lanes, accesses, instruction)
        for item, write_register in enumerate(writers):
            write_register(lanes, lanes.scatter(values[item]))
        if lanes.sanitizer and causes is not None:
            lanes.sanitizer.undefined.mark(targets, causes)

    def from_parameter(lanes: Lanes) -> None:
        """All threads get the same arguments, so one value serves for all lanes."""
        region = lanes.memory.region_at(variable.address)
        assert region is not None
        values = region.data[address.offset : end].view(dtype)
        for item, write_register in enumerate(writers):
            write_register(lanes, values[item : item + 1])

    end = address.offset + len(targets) * dtype.itemsize
    if address.name in program.variables:
        variable = program.variables[address.name]
        if variable.space == "param" and 0 <= address.offset < end <= (variable.size or 0):
            return from_parameter
    return from_memory


def store(instruction: Instruction, program: Program) -> Step:
    dtype, (destination, source) = type_of(instruction), without_cache_policy(instruction, 2)
    registers, address = _registers(instruction, source), Address(destination, program)
    sources = [reader(register, dtype, program) for register in registers]

    def step(lanes: Lanes) -> None:
        values = np.array([lanes.of_running(source(lanes)) for source in sources])
        causes = lanes.sanitizer.undefined.of_running(registers) if lanes.sanitizer else None
        for access in address.locate(lanes, "writes", dtype, len(sources)):
            own_causes = None if causes is None else causes[:, access.which]
            write(lanes, access, instruction, values[:, access.which], own_causes)

    return step


def load_matrices(instruction: Instruction, program: Program) -> Step:
    """A warp loads one, two or four 8 × 8 matrices of 16-bit elements from shared memory.

    Lane 8m + r gives the address of row r of matrix m. Lane 4r + c receives elements 2c and 2c + 1
    of row r of every matrix, or with .trans of column r. See "ldmatrix" in the PTX ISA.
    """
    destination, source = operands_of(instruction, 2)
    targets, address = elements(destination), Address(source, program)
    required = {"sync", "aligned", "m8n8", "b16", f"x{len(targets)}"}
    if flags_of(instruction) - {"trans"} != required or len(targets) not in (1, 2, 4):
        raise unknown(instruction)
    transposed, rows = "trans" in instruction.modifiers, 8 * len(targets)

    def distribute(halves: np.ndarray) -> np.ndarray:
        """From (rows of all warps, 8 elements) to (matrices, lanes, 2 elements)."""
        by_matrix = halves.reshape(-1, len(targets), 8, 8)  # warp, matrix, row, column
        order = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)
        return np.ascontiguousarray(by_matrix.transpose(order)).reshape(len(targets), -1, 2)

    def step(lanes: Lanes) -> None:
        gives_row = lanes.running % WARP < rows
        addresses, givers = address.of_running(lanes)[gives_row], lanes.running[gives_row]
        accesses = lanes.memory.locate("reads", addresses, givers, U32, 4)
        words, causes = read(lanes, accesses, instruction)
        fragments = distribute(np.ascontiguousarray(words.T).view(np.uint16)).view(U32)
        for target, fragment in zip(targets, fragments, strict=True):
            lanes.write(target, lanes.scatter(fragment[:, 0]))
        if lanes.sanitizer and causes is not None:
            lanes.sanitizer.undefined.mark(targets, distribute(causes.T.repeat(2, 1)).max(axis=2))

    return step


def is_in_space(instruction: Instruction, program: Program) -> Step:
    if len(instruction.modifiers) != 1 or (space := instruction.modifiers[0]) not in SPACES:
        raise unknown(instruction)
    target, source = operands_of(instruction, 2)
    address = reader(source, TYPES["s64"], program)

    def step(lanes: Lanes) -> None:
        addresses, positions = np.unique(address(lanes), return_inverse=True)
        regions = map(lanes.memory.region_at, addresses.tolist())
        inside = [(region.space if region else "global") == space for region in regions]
        lanes.write(target, np.array(inside)[positions])

    return step
