"""The instructions in which threads act together. The machine has gathered them beforehand."""

import numpy as np

from refnet.emulator.arithmetic import PRED, U32
from refnet.emulator.errors import Fault
from refnet.emulator.lanes import WARP, Lanes, lane_bits
from refnet.emulator.operands import Step, reader, unknown
from refnet.emulator.program import TYPES, Instruction, Program


def _mode(instruction: Instruction, *known: str) -> str:
    flags = set(instruction.modifiers) - TYPES.keys()
    if len(flags) != 2 or (mode := (flags - {"sync"}).pop()) not in known or "sync" not in flags:
        raise unknown(instruction)
    return mode


def shuffle(instruction: Instruction, program: Program) -> Step:
    mode = _mode(instruction, "up", "down", "bfly", "idx")
    target, _, found_target = instruction.operands[0].partition("|")
    value, *controls = (reader(o, TYPES["s32"], program) for o in instruction.operands[1:])

    def step(lanes: Lanes) -> None:
        operand, packed, members = (control(lanes) for control in controls)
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
            _check_lanes(lanes, members, lane, source)
        lanes.write(target, lanes.of_all(value(lanes))[lanes.all - lane + source])
        if found_target:
            lanes.write(found_target, found)

    return step


def _check_lanes(lanes: Lanes, members: np.ndarray, lane: np.ndarray, source: np.ndarray) -> None:
    for named, present, problem in (
        (lane, members, "takes part in a shuffle as lane {}, which is outside its mask"),
        (source, members, "shuffles from lane {}, which is outside its mask"),
        (source, lane_bits(lanes.mask), "shuffles from lane {}, which has exited or never ran"),
    ):
        missing = lanes.mask & ((present >> named) & 1 == 0)
        if missing.any():
            raise Fault(problem.format(named[np.argmax(missing)]), int(np.argmax(missing)))


def vote(instruction: Instruction, program: Program) -> Step:
    mode, target = _mode(instruction, "all", "any", "uni", "ballot"), instruction.operands[0]
    opinion = reader(instruction.operands[1], PRED, program)
    members = reader(instruction.operands[2], U32, program)

    def step(lanes: Lanes) -> None:
        voters = lane_bits(lanes.mask) & members(lanes)
        ayes = lane_bits(lanes.of_all(opinion(lanes))) & voters
        everyone, anyone = ayes == voters, ayes != 0
        results = {"ballot": ayes, "all": everyone, "any": anyone, "uni": everyone | ~anyone}
        lanes.write(target, results[mode])

    return step


def match(instruction: Instruction, program: Program) -> Step:
    mode = _mode(instruction, "any", "all")
    target, _, agreed_target = instruction.operands[0].partition("|")
    value = reader(instruction.operands[1], instruction.types[0], program)
    members = reader(instruction.operands[2], U32, program)

    def step(lanes: Lanes) -> None:
        values = lanes.of_all(value(lanes)).reshape(-1, WARP)
        equal = np.packbits(values[:, :, None] == values[:, None, :], bitorder="little").view(U32)
        present = lane_bits(lanes.mask) & members(lanes)
        agreed = equal & present == present
        lanes.write(target, equal & present if mode == "any" else present * agreed)
        if agreed_target:
            lanes.write(agreed_target, agreed)

    return step


def active_mask(instruction: Instruction, program: Program) -> Step:
    return lambda lanes: lanes.write(instruction.operands[0], lane_bits(lanes.mask))


def barrier(instruction: Instruction, program: Program) -> Step:
    """syncthreads, its counting forms, and syncwarp."""
    flags = [modifier for modifier in instruction.modifiers if modifier not in TYPES]
    if flags == ["warp", "sync"]:
        members = reader(instruction.operands[0], U32, program)

        def syncwarp(lanes: Lanes) -> None:
            if lanes.sanitizer:
                lanes.sanitizer.clocks.pass_syncwarp(members(lanes))

        return syncwarp
    if flags not in (["sync"], ["red", "popc"], ["red", "and"], ["red", "or"]):
        raise unknown(instruction)
    opinion = reader(instruction.operands[-1], PRED, program) if flags[0] == "red" else None

    def syncthreads(lanes: Lanes) -> None:
        if lanes.sanitizer:
            lanes.sanitizer.clocks.pass_barrier()
        if opinion:
            ayes, voters = (
                mask.reshape(-1, lanes.per_block).sum(axis=1, dtype=U32).repeat(lanes.per_block)
                for mask in (lanes.mask & opinion(lanes), lanes.mask)
            )
            results = {"popc": ayes, "and": ayes == voters, "or": ayes > 0}
            lanes.write(instruction.operands[0], results[flags[1]])

    return syncthreads


def fence(instruction: Instruction, program: Program) -> Step:
    def step(lanes: Lanes) -> None:
        if lanes.sanitizer:  # to nothing else does it matter: every store is seen at once here
            lanes.sanitizer.clocks.pass_fence()

    return step
