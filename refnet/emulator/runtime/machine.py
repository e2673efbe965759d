"""SIMT execution: all the lanes that are at the same instruction execute it together.

See "SIMT Architecture" in the CUDA C++ Programming Guide. In this file a block is a basic block,
and CUDA's blocks are called thread blocks.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from refnet.emulator.codegen.instructions import translate
from refnet.emulator.codegen.operands import Step
from refnet.emulator.errors import Fault
from refnet.emulator.ptx.basic_blocks import BasicBlock, reachable, split_into_blocks
from refnet.emulator.ptx.program import MATRIX_INSTRUCTIONS, PRED, U32, Instruction, Program
from refnet.emulator.runtime.lanes import Lanes
from refnet.emulator.runtime.scheduler import Groups, Scheduler

Steps = list[tuple[Instruction, Step]]


class Machine:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._blocks = split_into_blocks(program)
        self._beyond: dict[int, list[int]] = {}

    def run(self, lanes: Lanes, max_instructions: int | None = None) -> None:
        scheduler = Scheduler(self._blocks, lanes)
        last_store = np.full(len(lanes.all), -1)  # the pc of each lane's latest block with a store

        while groups := scheduler.take():
            if len(groups) > 1:
                self._execute_together(groups, lanes)
            for pc, mask in groups.items():
                block = self._blocks[pc]
                lanes.run_only(mask, diverged=scheduler.has_others)
                self._count(block, lanes, max_instructions)
                if lanes.sanitizer and block.waits_for == "block":
                    self._check_barrier(lanes, pc, last_store)
                if len(groups) == 1:
                    _execute(block.instructions, block.steps, lanes)
                if lanes.sanitizer and block.stores:
                    last_store[lanes.running] = pc
                if lanes.sanitizer and block.condition:
                    lanes.sanitizer.undefined.check_branch(block.instructions[-1])
                scheduler.advance(block, mask)

    def _count(self, block: BasicBlock, lanes: Lanes, max_instructions: int | None) -> None:
        for profile in lanes.profiles:
            profile._count_instructions(block, lanes.mask)
        lanes.instructions += len(block.instructions)
        if max_instructions and lanes.instructions > max_instructions:
            message = (
                f"is still running after {max_instructions:,} instructions. If its loop does "
                "end, raise the limit: launch(kernel, max_instructions=...), the same for "
                "emulate, or refnet run --max-instructions"
            )
            raise lanes.error(block.instructions[-1], lanes.running[0], message)

    def _execute_together(self, groups: Groups, lanes: Lanes) -> None:
        """Threads at different instructions of one kind act as if they were at the same one.

        Each group copies its operands into registers that all use, and its results out of them.
        """
        instructions = [self._blocks[pc].instructions[0] for pc in groups]
        first, masks = instructions[0], list(groups.values())
        if _must_be_aligned(first) or len({(len(i.operands), i.name) for i in instructions}) > 1:
            other = lanes.describe(int(np.argmax(masks[1] & _beside_first(masks[0], lanes))))
            what = first.opcode if first.opcode in MATRIX_INSTRUCTIONS else "a barrier"
            message = f"waits at {what} that {other} never reaches"
            raise lanes.error(first, int(np.argmax(masks[0])), message)

        program = replace(self.program, register_types=dict(self.program.register_types))

        def run(instruction: Instruction, mask: np.ndarray) -> None:
            lanes.run_only(mask, diverged=True)
            _execute([instruction], [translate(instruction, program)], lanes)

        def copy(like: Instruction, target: str, source: str, own: str, mask: np.ndarray) -> None:
            dtype = program.register_types.get(own.lstrip("!"), U32)
            program.register_types[source if target == own else target] = dtype
            modifier = "pred" if dtype == PRED else f"b{8 * dtype.itemsize}"
            run(replace(like, opcode="mov", modifiers=(modifier,), operands=(target, source)), mask)

        results = ["$result0", "$result1"][: max(len(i.outputs) for i in instructions)]
        program.register_types |= dict.fromkeys(results, U32)
        sources = [f"$source{n}" for n in range(len(first.operands) - bool(results))]
        for instruction, mask in zip(instructions, masks, strict=True):
            for common, own in zip(sources, instruction.operands[bool(results) :], strict=True):
                copy(instruction, common, own, own, mask)
        operands = (*["|".join(results)] * bool(results), *sources)
        run(replace(first, operands=operands), reduce(np.logical_or, masks))
        for instruction, mask in zip(instructions, masks, strict=True):
            for common, own in zip(results, instruction.outputs, strict=False):
                copy(instruction, own, common, own, mask)

    def _check_barrier(self, lanes: Lanes, pc: int, last_store: np.ndarray) -> None:
        """A thread may exit early. It may not skip a barrier and store afterwards."""
        if len(lanes.running) == len(lanes.all):
            return
        exited = ~lanes.alive & (last_store >= 0) & lanes.in_any_of_block(lanes.mask)
        if exited.any() and (skipped := exited & np.isin(last_store, self._beyond_of(pc))).any():
            lane = int(np.argmax(skipped))
            waiter = int(np.argmax(lanes.mask & (lanes.block_of == lanes.block_of[lane])))
            message = f"waits at a barrier that {lanes.describe(lane)} never reaches"
            raise lanes.error(self._blocks[pc].instructions[0], waiter, message)

    def _beyond_of(self, barrier: int) -> list[int]:
        """The blocks that follow a barrier, and from which no path leads back to it."""
        if barrier not in self._beyond:
            after = reachable(barrier, lambda pc: self._blocks[pc].successors)
            before = reachable(barrier, lambda pc: self._blocks[pc].predecessors)
            self._beyond[barrier] = list(after - before)
        return self._beyond[barrier]


def _execute(instructions: list[Instruction], steps: list[Step], lanes: Lanes) -> None:
    undefined = lanes.sanitizer.undefined if lanes.sanitizer else None
    try:
        for instruction, step in zip(instructions, steps, strict=False):
            if undefined and undefined.registers:
                undefined.follow(instruction, step)
            else:
                step(lanes)
    except Fault as fault:
        raise lanes.error(instruction, fault.lane, str(fault)) from None


def _must_be_aligned(instruction: Instruction) -> bool:
    """Whether all threads have to be at this very instruction, as for syncthreads."""
    is_syncthreads = instruction.opcode == "bar" and "warp" not in instruction.modifiers
    return is_syncthreads or "aligned" in instruction.modifiers


def _beside_first(mask: np.ndarray, lanes: Lanes) -> np.ndarray:
    return lanes.block_of == lanes.block_of[np.argmax(mask)]
