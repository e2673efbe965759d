"""Turns each instruction, once, into a *step*: a function that applies it to the running lanes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refnet.emulator.codegen import (
    accesses,
    arithmetic,
    async_copies,
    atomics,
    calls,
    collectives,
    libdevice,
)
from refnet.emulator.codegen.operands import Reader, Step, reader
from refnet.emulator.errors import Fault, LoadError
from refnet.emulator.ptx.program import MATRIX_INSTRUCTIONS, PRED, Instruction, Program
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.runtime.lanes import Lanes, lane_bits


def translate(instruction: Instruction, program: Program) -> Step:
    if instruction.guard:
        step = translate(replace(instruction, guard=None), program)
        return _guarded(step, reader(instruction.guard, PRED, program))
    step = _TRANSLATORS.get(instruction.opcode, arithmetic.translate)(instruction, program)
    for target in instruction.outputs:
        if target not in program.register_types and target != "_":
            raise LoadError(f"the destination {quote(target)} is not a declared register")
    if instruction.opcode in MATRIX_INSTRUCTIONS:
        return _for_whole_warps(step, instruction.opcode)
    return step


def _guarded(step: Step, guard: Reader) -> Step:
    def guarded(lanes: Lanes) -> None:
        holds = guard(lanes)
        if holds.all():
            return step(lanes)
        before = lanes.mask, lanes.running, lanes.diverged
        lanes.run_only(lanes.mask & holds, diverged=True)
        if len(lanes.running):
            step(lanes)
        lanes.mask, lanes.running, lanes.diverged = before

    return guarded


def _for_whole_warps(step: Step, opcode: str) -> Step:
    def checked(lanes: Lanes) -> None:
        if len(lanes.running) < len(lanes.all):
            partial = lanes.mask & (~lane_bits(lanes.mask) != 0)
            if partial.any():
                message = f"executes {opcode} without all 32 lanes of its warp"
                raise Fault(message, int(np.argmax(partial)))
        step(lanes)

    return checked


def _trap(instruction: Instruction, program: Program) -> Step:
    def trap(lanes: Lanes) -> None:
        raise Fault("aborts the kernel", lanes.running[0])

    return trap


def _no_effect(instruction: Instruction, program: Program) -> Step:
    """These change how long a kernel takes, and not what it computes."""
    return lambda lanes: None


_TRANSLATORS: dict[str, Callable[[Instruction, Program], Step]] = {
    "ld": accesses.load,
    "ldu": accesses.load,
    "ldmatrix": accesses.load_matrices,
    "st": accesses.store,
    "isspacep": accesses.is_in_space,
    "cp": async_copies.translate,
    "atom": atomics.atomic,
    "red": atomics.atomic,
    "membar": atomics.fence,
    "fence": atomics.fence,
    "shfl": collectives.shuffle,
    "vote": collectives.vote,
    "match": collectives.match,
    "redux": collectives.reduce,
    "activemask": collectives.active_mask,
    "bar": collectives.barrier,
    "barrier": collectives.barrier,
    "call": calls.translate,
    "libdevice": libdevice.translate,
    "trap": _trap,
    "brkpt": _trap,
    "nanosleep": _no_effect,
    "prefetch": _no_effect,
    "prefetchu": _no_effect,
    "createpolicy": _no_effect,
    "stacksave": _no_effect,  # there is no alloca, and so nothing to free
    "stackrestore": _no_effect,
}
