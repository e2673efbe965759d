"""The lock-step machine: all lanes that are at the same instruction execute it together.

At a branch the lanes may part. The group that is furthest behind always runs next, so that groups
meet again where their paths join. Lanes also wait at barriers, shuffles and votes.
"""

import numpy as np

from refnet.emulator.errors import Fault, KernelError
from refnet.emulator.lanes import Lanes, lane_bits
from refnet.emulator.passages import Passage, divide, reachable
from refnet.emulator.program import Instruction, Program, describe

Groups = dict[int, np.ndarray]  # the lanes that are at each passage, by its position


class Machine:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._passages = divide(program)
        self._beyond: dict[int, list[int]] = {}

    def run(self, lanes: Lanes, max_instructions: int | None = None) -> None:
        ready: Groups = {}
        waiting: Groups = {}
        last_store = np.full(len(lanes.all), -1)  # the passage in which each lane made it

        self._send(lanes.alive, 0, ready, waiting)
        while ready or waiting:
            if not ready:
                ready = self._release(lanes, waiting, last_store)
            position = min(ready)
            mask, passage = ready.pop(position), self._passages[position]
            lanes.run_only(mask, diverged=bool(ready or waiting))

            lanes.instructions += len(passage.instructions)
            if max_instructions and lanes.instructions > max_instructions:
                message = (
                    f"is still running after {max_instructions:,} instructions. If its loop does "
                    "end, raise emulate(kernel, max_instructions=...)"
                )
                raise _error(lanes, passage.instructions[-1], lanes.running[0], message)
            self._execute(passage, lanes)
            if passage.stores and lanes.sanitizer:
                last_store[lanes.running] = position
            self._move_on(passage, lanes, ready, waiting)

    def _execute(self, passage: Passage, lanes: Lanes) -> None:
        for profile in lanes.profiles:
            profile._count_instructions(passage.lines, lanes.mask)
        try:
            for step in passage.steps:
                step(lanes)
        except Fault as fault:
            instruction = passage.instructions[passage.steps.index(step)]
            raise _error(lanes, instruction, fault.lane, str(fault)) from None

    def _move_on(self, passage: Passage, lanes: Lanes, ready: Groups, waiting: Groups) -> None:
        mask = lanes.mask
        if not passage.jumps:
            self._send(mask, passage.following, ready, waiting)
            return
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

    def _release(self, lanes: Lanes, waiting: Groups, last_store: np.ndarray) -> Groups:
        """Every lane is waiting. Take out those whose wait is over, warps before blocks."""
        in_warps = [position for position in sorted(waiting) if self._passages[position].members]
        if in_warps and len(waiting) == 1:
            return dict([waiting.popitem()])
        for position in in_warps:
            mask, members = waiting[position], self._passages[position].members
            assert members is not None
            absent = lane_bits(lanes.alive & ~mask) & members(lanes)
            complete, incomplete = np.where(absent, False, mask), np.where(absent, mask, False)
            if complete.any():
                waiting[position] = incomplete
                if not incomplete.any():
                    del waiting[position]
                return {position: complete}
        if in_warps:
            instruction, mask = self._passages[in_warps[0]].instructions[0], waiting[in_warps[0]]
            message = "waits for lanes in its mask that never come"
            raise _error(lanes, instruction, int(np.argmax(mask)), message)

        released = waiting.copy()
        waiting.clear()
        if lanes.sanitizer:
            for position, mask in released.items():
                self._check_barrier(lanes, position, mask, last_store)
        return released

    def _check_barrier(
        self, lanes: Lanes, position: int, mask: np.ndarray, last_store: np.ndarray
    ) -> None:
        """Threads may return early. They may not wait elsewhere, or go round and work on."""
        if mask.all():
            return
        absent = ~mask & np.isin(lanes.block_of, lanes.block_of[mask])
        skipped = absent & (lanes.alive | np.isin(last_store, self._passages_beyond(position)))
        if skipped.any():
            lane = int(np.argmax(skipped))
            waiter = int(np.argmax(mask & (lanes.block_of == lanes.block_of[lane])))
            message = f"waits at a barrier that {lanes.describe(lane)} never reaches"
            raise _error(lanes, self._passages[position].instructions[0], waiter, message)

    def _passages_beyond(self, barrier: int) -> list[int]:
        """Those that come after a barrier, and from which there is no way back to it."""
        if barrier not in self._beyond:
            after = reachable(self._passages, barrier)
            self._beyond[barrier] = [
                p for p in after if barrier not in reachable(self._passages, p)
            ]
        return self._beyond[barrier]


def _error(lanes: Lanes, instruction: Instruction, lane: int, message: str) -> KernelError:
    return KernelError(f"{describe(instruction.origin)}: {lanes.describe(lane)} {message}")
