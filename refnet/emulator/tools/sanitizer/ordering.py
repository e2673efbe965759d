"""The happens-before relation between memory accesses, by which the sanitizer finds data races.

Running in lock step hides races: the emulator uses one order of threads, and a GPU may choose any
other. So order is judged only by what the kernel itself guarantees (Lamport, "Time, Clocks, and the
Ordering of Events in a Distributed System", 1978). An earlier access happens before a later one if

- the same thread made both; or
- their block, or the whole grid, has passed a barrier in between; or
- their two threads have passed a syncwarp together in between, directly or through others; or
- a fence and atomics have handed the memory from one thread to the other: see handoffs.py.

An access is recorded as an *epoch*, as in Flanagan and Freund's FastTrack (2009): one integer, with
the thread's number in the high bits and the time in the low bits.
"""

import numpy as np

from refnet.emulator.runtime.lanes import WARP, Lanes
from refnet.emulator.tools.sanitizer.handoffs import Handoffs

TIME_BITS = 28
TIME_MASK = 2**TIME_BITS - 1
NONE = -1  # in place of an epoch


class Clocks:
    def __init__(self) -> None:
        self.time = 0
        self.syncs = 0  # accesses made while this stays the same are not ordered among themselves
        self.handoffs = Handoffs(self)
        self._grid_barrier = 0

    def begin(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.handoffs.begin(lanes)
        self.barrier = np.zeros(len(lanes.all), np.int64)  # when each lane last passed one
        # A vector clock for each lane: when it last synchronised with each lane of its warp.
        self.warp_clocks: np.ndarray | None = None
        self.syncs += 1

    def epoch(self, lanes: np.ndarray) -> np.ndarray:
        return ((lanes + self._lanes.first_thread) << TIME_BITS) | self.time

    def pass_barrier(self) -> None:
        self.barrier[self._lanes.running] = self.time + 1
        self.handoffs.pass_barrier()
        self.syncs += 1

    def pass_syncwarp(self, members: np.ndarray) -> None:
        lanes = self._lanes
        if self.warp_clocks is None:
            self.warp_clocks = np.zeros((len(lanes.all), WARP), np.int32)
        self.warp_clocks[lanes.running, lanes.running % WARP] = self.time + 1
        for group in np.unique(lanes.of_running(members)):
            syncing = (lanes.mask & (members == group)).reshape(-1, WARP, 1)
            clocks = self.warp_clocks.reshape(-1, WARP, WARP)
            np.copyto(clocks, (clocks * syncing).max(axis=1, keepdims=True), where=syncing)
        self.handoffs.pass_syncwarp(lanes.of_running(members))
        self.syncs += 1

    def pass_grid_barrier(self) -> None:
        self._grid_barrier = self.time + 1
        self.syncs += 1

    def in_same_block(self, epochs: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Whether each earlier access, if there is one, was made in that lane's block."""
        other = (epochs >> TIME_BITS) - self._lanes.first_thread
        return (epochs == NONE) | (other // self._lanes.per_block == self._lanes.block_of[lanes])

    def superseded(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Whether each old access can be forgotten, because the new one is ordered after it."""
        first, per_block = self._lanes.first_thread, self._lanes.per_block
        lanes = (new >> TIME_BITS) - first
        if lanes[0] < 0:
            # These blocks have finished. A later block races with all of one block's accesses or
            # with none of them, so it is enough to keep one.
            return (old >> TIME_BITS) // per_block == (new >> TIME_BITS) // per_block
        return ~self.concurrent(old, lanes)

    def concurrent(self, epochs: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """For each earlier access, whether it is concurrent with what that lane does now."""
        per_block, first = self._lanes.per_block, self._lanes.first_thread
        other, then = (epochs >> TIME_BITS) - first, epochs & TIME_MASK
        result = other != lanes
        if not result.any():
            return result
        block = self._lanes.block_of[lanes]
        into_block = (other - block * per_block).view(np.uint64)
        result &= (into_block >= per_block) | (then >= self.barrier[lanes])
        if self.warp_clocks is not None:
            result &= (other // WARP != lanes // WARP) | (
                then >= self.warp_clocks[lanes, other % WARP]
            )
        if self._grid_barrier:
            result &= then >= self._grid_barrier
        if self.handoffs.are_possible and (result := result & (epochs != NONE)).any():
            later = np.broadcast_to(lanes, result.shape)[result]
            result[result] = ~self.handoffs.orders(other[result] + first, then[result], later)
        return result
