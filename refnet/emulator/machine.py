"""The lock-step machine: all lanes that are at the same instruction execute it together.

At a branch the lanes may part. The group that is furthest behind always runs next, so that groups
meet again where their paths join. Lanes also wait at barriers, shuffles and votes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from refnet.emulator.arithmetic import PRED, U32
from refnet.emulator.errors import Fault, KernelError
from refnet.emulator.instructions import Reader, Step, lane_bits, reader, translate, unknown
from refnet.emulator.lanes import Lanes
from refnet.emulator.parser import Instruction, Program

Groups = dict[int, np.ndarray]  # the lanes that are at each passage, by its position

JUMPS = ("bra", "ret", "exit")
MEETINGS = ("bar", "barrier", "shfl", "vote")


@dataclass
class Passage:
    """Instructions that are always executed from first to last: a basic block."""

    following: int
    steps: list[Step] = field(default_factory=list)
    # On entry, lanes wait for their whole block, or for the members of their warp that they name.
    is_barrier: bool = False
    members: Reader | None = None
    # At the end, the lanes for which the condition holds go to `target`; None is the way out.
    jumps: bool = False
    condition: Reader | None = None
    target: int | None = None


class Machine:
    def __init__(self, program: Program) -> None:
        self.program = program
        if any(instruction.opcode == "call" for instruction in program.instructions):
            raise unknown(Instruction("call", (), ()))
        self._passages = {start: self._passage(start, end) for start, end in self._divide()}

    def _divide(self) -> Iterator[tuple[int, int]]:
        starts = {0, len(self.program.instructions), *self.program.labels.values()}
        for position, instruction in enumerate(self.program.instructions):
            if instruction.opcode in MEETINGS:
                starts.add(position)
            elif instruction.opcode in JUMPS:
                starts.add(position + 1)
        return pairwise(sorted(starts))

    def _passage(self, start: int, end: int) -> Passage:
        program, passage = self.program, Passage(following=end)
        for instruction in program.instructions[start:end]:
            if instruction.opcode in JUMPS:
                passage.jumps = True
                if instruction.guard:
                    passage.condition = reader(instruction.guard, PRED, program)
                if instruction.opcode == "bra":
                    passage.target = program.labels[instruction.operands[0]]
            elif instruction.opcode in MEETINGS and instruction.guard:
                raise KernelError(f"the emulator cannot run {instruction.name!r} under a guard")
            elif instruction.name in ("bar.sync", "barrier.sync"):
                passage.is_barrier = True
            else:
                if instruction.name != "bar.warp.sync":
                    passage.steps.append(translate(instruction, program))
                if instruction.opcode in MEETINGS:
                    passage.members = reader(instruction.operands[-1], U32, program)
        return passage

    def run(self, lanes: Lanes) -> None:
        ready: Groups = {}
        waiting: Groups = {}
        self._send(lanes.alive, 0, ready, waiting)
        while ready or waiting:
            if not ready:
                ready = self._release(lanes, waiting)
            position = min(ready)
            mask, passage = ready.pop(position), self._passages[position]
            lanes.run_only(mask, diverged=bool(ready or waiting))
            for step in passage.steps:
                step(lanes)

            if not passage.jumps:
                self._send(mask, passage.following, ready, waiting)
                continue
            taken = mask if passage.condition is None else mask & passage.condition(lanes)
            count = np.count_nonzero(taken)
            if count < len(lanes.running):
                self._send(mask & ~taken if count else mask, passage.following, ready, waiting)
            if count and passage.target in self._passages:
                self._send(taken, passage.target, ready, waiting)
            elif count:
                lanes.alive = lanes.alive & ~taken

    def _send(self, mask: np.ndarray, position: int, ready: Groups, waiting: Groups) -> None:
        passage = self._passages[position]
        groups = waiting if passage.is_barrier or passage.members else ready
        groups[position] = groups[position] | mask if position in groups else mask

    def _release(self, lanes: Lanes, waiting: Groups) -> Groups:
        """Every lane is waiting. Take out those whose wait is over, warps before blocks."""
        if len(waiting) == 1:
            return dict([waiting.popitem()])

        absent = {position: lanes.alive & ~mask for position, mask in waiting.items()}
        for position, mask in sorted(waiting.items()):
            if members := self._passages[position].members:
                complete = mask & (lane_bits(absent[position]) & members(lanes) == 0)
                if complete.any():
                    waiting[position] = mask & ~complete
                    if not waiting[position].any():
                        del waiting[position]
                    return {position: complete}

        for position, mask in waiting.items():
            if self._passages[position].members:
                raise Fault("waits for lanes of its warp that never come", int(np.argmax(mask)))
        released = waiting.copy()
        waiting.clear()
        return released
