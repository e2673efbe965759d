"""Shuffles, votes, reductions and barriers. The scheduler has made their threads converge."""

import numpy as np

from refnet.emulator.codegen.operands import Reader, Step, operands_of, reader, unknown
from refnet.emulator.errors import Fault
from refnet.emulator.ptx.program import PRED, TYPES, U32, Instruction, Program
from refnet.emulator.runtime.lanes import WARP, Lanes, lane_bits


def _mode(instruction: Instruction, *known: str) -> str:
    flags = set(instruction.modifiers) - TYPES.keys()
    if len(flags) != 2 or (mode := (flags - {"sync"}).pop()) not in known or "sync" not in flags:
        raise unknown(instruction)
    if len(instruction.types) != 1:
        raise unknown(instruction)
    return mode


def _members(instruction: Instruction, program: Program, what: str) -> Reader:
    """The last operand is a mask of the lanes that take part. Each lane must be in its own mask."""
    read = reader(instruction.operands[-1], U32, program)

    def members(lanes: Lanes) -> np.ndarray:
        mask = read(lanes)
        if lanes.sanitizer and (~mask).any():
            outside = lanes.mask & ((mask >> lanes.all % WARP) & 1 == 0)
            if outside.any():
                lane = int(np.argmax(outside))
                message = f"takes part in {what} as lane {lane % WARP}, which is outside its mask"
                raise Fault(message, lane)
        return mask

    return members


def shuffle(instruction: Instruction, program: Program) -> Step:
    mode = _mode(instruction, "up", "down", "bfly", "idx")
    destination, register, *rest = operands_of(instruction, 5)
    target, _, found_target = destination.partition("|")
    value, *controls = (reader(o, TYPES["s32"], program) for o in (register, *rest[:2]))
    read_members = _members(instruction, program, "a shuffle")

    def step(lanes: Lanes) -> None:
        members, (operand, packed) = read_members(lanes), (control(lanes) for control in controls)
        operand, clamp, segment = operand & 31, packed & 31, (packed >> 8) & 31
        lane = lanes.all & 31
        if mode == "idx":
            source = (lane & segment) | (operand & ~segment)
        elif mode == "bfly":
            source = lane ^ operand
        else:
            source = lane - operand if mode == "up" else lane + operand
        limit = (lane & segment) | (clamp & ~segment)
        found = source >= limit if mode == "up" else source <= limit
        source = np.where(found, source, lane)  # past the end, a lane gets its own value

        if lanes.sanitizer:
            lanes.sanitizer.undefined.shuffle(instruction, members, source)
        lanes.write(target, lanes.of_all(value(lanes))[lanes.all - lane + source])
        if found_target:
            lanes.write(found_target, found)

    return step


def vote(instruction: Instruction, program: Program) -> Step:
    mode = _mode(instruction, "all", "any", "uni", "ballot")
    target, operand, _ = operands_of(instruction, 3)
    predicate, members = reader(operand, PRED, program), _members(instruction, program, "a vote")

    def step(lanes: Lanes) -> None:
        active = lane_bits(lanes.mask) & members(lanes)
        ballot = lane_bits(lanes.of_all(predicate(lanes))) & active
        everyone, anyone = ballot == active, ballot != 0
        results = {"ballot": ballot, "all": everyone, "any": anyone, "uni": everyone | ~anyone}
        lanes.write(target, results[mode])

    return step


def match(instruction: Instruction, program: Program) -> Step:
    mode = _mode(instruction, "any", "all")
    destination, operand, _ = operands_of(instruction, 3)
    target, _, agreed_target = destination.partition("|")
    value = reader(operand, instruction.types[0], program)
    members = _members(instruction, program, "a match")

    def step(lanes: Lanes) -> None:
        values = lanes.of_all(value(lanes)).reshape(-1, WARP)
        equal = np.packbits(values[:, :, None] == values[:, None, :], bitorder="little").view(U32)
        present = lane_bits(lanes.mask) & members(lanes)
        agreed = equal & present == present
        lanes.write(target, equal & present if mode == "any" else present * agreed)
        if agreed_target:
            lanes.write(agreed_target, agreed)

    return step


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reduce(instruction: Instruction, program: Program) -> Step:
    """redux.sync, in which lanes with different masks make separate reductions."""
    reduction, dtype = _REDUCTIONS[_mode(instruction, *_REDUCTIONS)], instruction.types[0]
    if dtype not in (U32, TYPES["s32"]):
        raise unknown(instruction)
    target, operand, _ = operands_of(instruction, 3)
    value, members = reader(operand, dtype, program), _members(instruction, program, "a reduction")

    def step(lanes: Lanes) -> None:
        groups = (lanes.running // WARP << 32) + lanes.of_running(members(lanes))
        order = np.argsort(groups, kind="stable")
        keys, starts = np.unique(groups[order], return_index=True)
        totals = reduction.reduceat(lanes.of_running(value(lanes))[order], starts, dtype=dtype)
        lanes.write(target, lanes.scatter(totals[np.searchsorted(keys, groups)]))

    return step


def active_mask(instruction: Instruction, program: Program) -> Step:
    (target,) = operands_of(instruction, 1)
    return lambda lanes: lanes.write(target, lane_bits(lanes.mask))


def barrier(instruction: Instruction, program: Program) -> Step:
    """syncthreads, its counting forms, and syncwarp."""
    flags = [m for m in instruction.modifiers if m not in (*TYPES, "cta", "aligned")]
    if flags == ["warp", "sync"]:
        operands_of(instruction, 1)
        members = _members(instruction, program, "a syncwarp")

        def syncwarp(lanes: Lanes) -> None:
            if lanes.sanitizer:
                lanes.sanitizer.clocks.pass_syncwarp(members(lanes))

        return syncwarp
    if flags not in (["sync"], ["red", "popc"], ["red", "and"], ["red", "or"]):
        raise unknown(instruction)
    reduces = flags[0] == "red"
    operands = operands_of(instruction, *((3, 4) if reduces else (1, 2)))
    count = reader(operands[1 + reduces], U32, program) if len(operands) % 2 == 0 else None
    predicate = reader(instruction.operands[-1], PRED, program) if reduces else None

    def syncthreads(lanes: Lanes) -> None:
        if count and (count(lanes) != lanes.per_block).any():
            message = f"executes {instruction.name!r} for part of a block, which is not supported"
            raise Fault(message, lanes.running[0])
        if lanes.sanitizer:
            lanes.sanitizer.clocks.pass_barrier()
        if predicate:
            ballot, active = (
                mask.reshape(-1, lanes.per_block).sum(axis=1, dtype=U32).repeat(lanes.per_block)
                for mask in (lanes.mask & predicate(lanes), lanes.mask)
            )
            results = {"popc": ballot, "and": ballot == active, "or": ballot > 0}
            lanes.write(instruction.operands[0], results[flags[1]])

    return syncthreads
