"""Turns each instruction, once, into a *step*: a function that applies it to the running lanes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refnet.emulator import accesses, collectives
from refnet.emulator.arithmetic import PRED, U32, operation
from refnet.emulator.errors import Fault
from refnet.emulator.lanes import Lanes
from refnet.emulator.operands import Reader, Step, reader, unknown, writer
from refnet.emulator.program import Instruction, Program, elements


def translate(instruction: Instruction, program: Program) -> Step:
    if instruction.guard:
        step = translate(replace(instruction, guard=None), program)
        return _guarded(step, reader(instruction.guard, PRED, program))
    if instruction.opcode == "mov" and any("{" in operand for operand in instruction.operands):
        return _regroup(instruction, program)
    if "cc" in instruction.modifiers or instruction.opcode in ("addc", "subc", "madc"):
        return _with_carry(instruction, program)
    return _TRANSLATORS.get(instruction.opcode, _compute)(instruction, program)


def _guarded(step: Step, guard: Reader) -> Step:
    def guarded(lanes: Lanes) -> None:
        mask, diverged = lanes.mask, lanes.diverged
        lanes.run_only(mask & guard(lanes), diverged=True)
        if len(lanes.running):
            step(lanes)
        lanes.run_only(mask, diverged)

    return guarded


def _compute(instruction: Instruction, program: Program) -> Step:
    found = operation(instruction)
    if found is None or "|" in instruction.operands[0]:
        raise unknown(instruction)
    function, (target, *operands) = found.function, instruction.operands
    sources = [reader(o, dtype, program) for o, dtype in zip(operands, found.sources, strict=True)]
    if instruction.opcode == "cvt":
        write = writer(target, instruction.types[0], program)
        return lambda lanes: write(lanes, function(sources[0](lanes)))
    return lambda lanes: lanes.write(target, function(*[source(lanes) for source in sources]))


def _regroup(instruction: Instruction, program: Program) -> Step:
    """mov.b64 {low, high}, whole splits a register, and mov.b64 whole, {low, high} joins two."""
    dtype = instruction.types[0]
    targets, operands = map(elements, instruction.operands)
    target_type, source_type = (f"u{dtype.itemsize // len(side)}" for side in (targets, operands))
    sources = [reader(operand, np.dtype(source_type), program) for operand in operands]

    def regroup(lanes: Lanes) -> None:
        whole = np.stack(np.broadcast_arrays(*[source(lanes) for source in sources]), axis=1)
        for target, part in zip(targets, whole.view(target_type).T, strict=True):
            lanes.write(target, part.copy())

    return regroup


def _with_carry(instruction: Instruction, program: Program) -> Step:
    """The 32-bit pieces of a long sum or product, as sin and cos use for large arguments."""
    opcode, takes_carry = instruction.opcode[:3], instruction.opcode[3:] == "c"
    if instruction.types != [U32] or opcode not in ("add", "sub", "mad"):
        raise unknown(instruction)
    is_high = "hi" in instruction.modifiers
    target, *operands = instruction.operands
    sources = [reader(operand, U32, program) for operand in operands]

    def step(lanes: Lanes) -> None:
        a, b, *rest = (source(lanes).astype(np.uint64) for source in sources)
        if opcode == "mad":
            a, b = (a * b >> np.uint64(32 * is_high)) & np.uint64(0xFFFFFFFF), rest[0]
        carry = lanes.read("carry", PRED) & takes_carry
        result = a - b - carry if opcode == "sub" else a + b + carry
        lanes.write(target, result.astype(U32))
        if "cc" in instruction.modifiers:
            lanes.write("carry", result >> 32 != 0)

    return step


def _trap(instruction: Instruction, program: Program) -> Step:
    def trap(lanes: Lanes) -> None:
        raise Fault("aborts the kernel", lanes.running[0])

    return trap


_TRANSLATORS: dict[str, Callable[[Instruction, Program], Step]] = {
    "ld": accesses.load,
    "st": accesses.store,
    "atom": accesses.atomic,
    "red": accesses.atomic,
    "shfl": collectives.shuffle,
    "vote": collectives.vote,
    "match": collectives.match,
    "activemask": collectives.active_mask,
    "bar": collectives.barrier,
    "barrier": collectives.barrier,
    "membar": collectives.fence,
    "trap": _trap,
}
