"""Which lanes run next.

At a branch the lanes may diverge. The group with the lowest program counter always runs next, which
is known as min-PC scheduling, so groups reconverge where their paths join. Lanes also wait at
barriers and shuffles. Lanes that spin, as on a lock, yield to the others, which is the forward
progress that "Independent Thread Scheduling" in the CUDA C++ Programming Guide promises.

In this file a block is a basic block, and CUDA's blocks are called thread blocks.
"""

from collections import defaultdict
from functools import reduce

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.ptx.basic_blocks import BasicBlock
from refnet.emulator.runtime.lanes import Lanes, lane_bits

Groups = dict[int, np.ndarray]  # the lanes that are at each basic block, by its program counter

_ALWAYS = np.array([True])


class Scheduler:
    def __init__(self, blocks: dict[int, BasicBlock], lanes: Lanes) -> None:
        self._blocks, self._lanes = blocks, lanes
        self._ready: Groups = {}
        self._waiting: Groups = {}
        self._spinning: Groups = {}
        self._last_lap: dict[BasicBlock, int] = {}  # how many lanes last went round each loop
        self._last_spin: tuple[Groups, dict[str, np.ndarray]] = ({}, {})
        self._enqueue(lanes.alive, 0)

    @property
    def has_others(self) -> bool:
        return bool(self._ready or self._waiting or self._spinning)

    def take(self) -> Groups:
        """The next group, or several that must execute one collective instruction together."""
        while not self._ready:
            if released := self._release():
                return released
            if self._spinning:
                self._resume_spinning()
            elif self._waiting:
                raise self._deadlock()
            else:
                return {}
        pc = min(self._ready)
        return {pc: self._ready.pop(pc)}

    def advance(self, block: BasicBlock, mask: np.ndarray) -> None:
        """Send the lanes that have executed a block on to the next ones."""
        if not block.branches:
            return self._enqueue(mask, block.fallthrough)
        holds = _ALWAYS if block.condition is None else block.condition(self._lanes)
        if len(holds) == 1:  # All lanes agree, as they do on a loop over an array's axis.
            taken, count = mask, len(self._lanes.running) if holds[0] else 0
        else:
            taken = mask & holds
            count = int(np.count_nonzero(taken))
        if count < len(self._lanes.running):
            self._enqueue(mask & ~taken if count else mask, block.fallthrough)
        else:
            taken = mask  # the same array, so that its indices need not be found again
        if not count:
            return
        if block.target is None:
            self._lanes.alive = self._lanes.alive & ~taken
        elif block.closes_polling_loop and self._is_spinning(block, count):
            _join(self._spinning, block.target, taken)
        else:
            self._enqueue(taken, block.target)

    def _enqueue(self, mask: np.ndarray, pc: int) -> None:
        _join(self._waiting if self._blocks[pc].waits_for else self._ready, pc, mask)

    def _is_spinning(self, block: BasicBlock, count: int) -> bool:
        """Lanes are spinning if no fewer of them go round the loop than did the last time."""
        previous, self._last_lap[block] = self._last_lap.get(block), count
        return previous is not None and count >= previous

    def _resume_spinning(self) -> None:
        """Only spinning lanes are left. If their last turn changed nothing, none ever will."""
        lanes, (groups, registers) = self._lanes, self._last_spin
        if lanes.is_stalled and _same(groups, self._spinning) and _same(registers, lanes.registers):
            pc, mask = min(self._spinning.items())
            message = "is still running, and waits for a change in memory that no thread makes"
            raise lanes.error(self._blocks[pc].instructions[0], int(np.argmax(mask)), message)
        self._last_spin, lanes.is_stalled = (self._spinning, dict(lanes.registers)), True
        for pc, mask in self._spinning.items():
            self._enqueue(mask, pc)
        self._spinning = {}

    def _release(self) -> Groups:
        """Take out lanes whose wait is over."""
        if len(self._waiting) == 1 and not self._spinning:
            return dict([self._waiting.popitem()])
        # Threads may also meet at two instructions of one kind, as in both arms of a branch.
        by_kind = defaultdict(list)
        for pc in sorted(self._waiting):
            by_kind[self._blocks[pc].instructions[0].name].append(pc)
        alone = ([pc] for pc in sorted(self._waiting))
        for pcs in (*alone, *(pcs for pcs in by_kind.values() if len(pcs) > 1)):
            absent = self._lanes.alive & ~reduce(np.logical_or, (self._waiting[pc] for pc in pcs))
            complete = {pc: self._waiting[pc] & ~self._held_up(pc, absent) for pc in pcs}
            if released := {pc: mask for pc, mask in complete.items() if mask.any()}:
                for pc, mask in released.items():
                    if (rest := self._waiting.pop(pc) & ~mask).any():
                        self._waiting[pc] = rest
                return released
        return {}

    def _held_up(self, pc: int, absent: np.ndarray) -> np.ndarray | np.bool_:
        """For each lane, whether it would have to wait at this block for any absent lane."""
        block = self._blocks[pc]
        if block.members:
            return lane_bits(absent) & block.members(self._lanes) != 0
        return self._lanes.in_any_of_block(absent) if block.waits_for == "block" else absent.any()

    def _deadlock(self) -> KernelError:
        lanes = self._lanes
        pc = min(self._waiting, key=lambda pc: (self._blocks[pc].waits_for != "warp", pc))
        block, lane = self._blocks[pc], int(np.argmax(self._waiting[pc]))
        if block.waits_for == "warp":
            message = "waits for lanes in its mask that never come"
        else:
            absent = lanes.alive & ~self._waiting[pc]
            if block.waits_for == "block":
                absent &= lanes.block_of == lanes.block_of[lane]
            message = (
                f"waits at a barrier that {lanes.describe(int(absent.argmax()))} never reaches"
            )
        return lanes.error(block.instructions[0], lane, message)


def _join(groups: Groups, pc: int, mask: np.ndarray) -> None:
    groups[pc] = groups[pc] | mask if pc in groups else mask


def _same(old: dict, new: dict) -> bool:
    return old.keys() == new.keys() and all(
        old[key] is array or old[key].tobytes() == array.tobytes() for key, array in new.items()
    )
