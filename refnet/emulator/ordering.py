"""Which memory accesses are certain to come before which.

Lock step hides races: the emulator runs threads in one order, and a GPU may choose any other. So
order is judged only by what the kernel itself guarantees. An earlier access comes before a later if

- the same thread made both; or
- their block has passed a barrier in between; or
- their two threads have met at a syncwarp in between, directly or through others; or
- the first one's block has since passed a fence, and the second one's has made an atomic update.

An access is recorded as a *stamp*: its thread's number above, and the time below.
"""

from itertools import groupby
from operator import itemgetter

import numpy as np

from refnet.emulator.lanes import WARP, Lanes

TIME_BITS = 28
TIME_MASK = 2**TIME_BITS - 1


class Clocks:
    def __init__(self, blocks: int) -> None:
        self.time = 0
        self.syncs = 0  # accesses made while this stays the same are not ordered among themselves
        self._blocks = blocks
        self._fence: np.ndarray | None = None

    def begin(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._barrier = np.zeros(len(lanes.all), np.int64)
        self._atomic = np.zeros(len(lanes.blocks), np.int64)
        self._met: np.ndarray | None = None  # [lane, other lane of its warp]: when it last heard
        self.syncs += 1

    def stamp(self, lanes: np.ndarray) -> np.ndarray:
        return ((lanes + self._lanes.first_thread) << TIME_BITS) | self.time

    def pass_barrier(self) -> None:
        self._barrier[self._lanes.running] = self.time + 1
        self.syncs += 1

    def pass_syncwarp(self, members: np.ndarray) -> None:
        lanes = self._lanes
        if self._met is None:
            self._met = np.zeros((len(lanes.all), WARP), np.int32)
        self._met[lanes.running, lanes.running % WARP] = self.time + 1
        for group in np.unique(lanes.of_running(members)):
            meeting = (lanes.mask & (members == group)).reshape(-1, WARP, 1)
            met = self._met.reshape(-1, WARP, WARP)
            np.copyto(met, (met * meeting).max(axis=1, keepdims=True), where=meeting)
        self.syncs += 1

    def pass_fence(self) -> None:
        if self._fence is None:
            self._fence = np.zeros(self._blocks, np.int64)
        lanes = self._lanes
        self._fence[lanes.blocks.start + lanes.block_of[lanes.running]] = self.time + 1

    def note_atomic(self, lanes: np.ndarray) -> None:
        self._atomic[self._lanes.block_of[lanes]] = self.time

    def superseded(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Whether each old access came before the new one, which may be of blocks now finished."""
        first, per_block = self._lanes.first_thread, self._lanes.per_block
        lanes = (new >> TIME_BITS) - first
        if lanes[0] < 0:  # to the blocks still to run, any access of a finished block is as good
            return (old >> TIME_BITS) // per_block == (new >> TIME_BITS) // per_block
        return ~self.unordered(old, lanes)

    def unordered(self, stamps: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """For each earlier access, whether nothing puts it before what that lane does now."""
        per_block, first = self._lanes.per_block, self._lanes.first_thread
        other, then = (stamps >> TIME_BITS) - first, stamps & TIME_MASK
        result = other != lanes
        if not result.any():
            return result
        block = self._lanes.block_of[lanes]
        into_block = (other - block * per_block).view(np.uint64)
        result &= (into_block >= per_block) | (then >= self._barrier[lanes])
        if self._met is not None:
            result &= (other // WARP != lanes // WARP) | (then >= self._met[lanes, other % WARP])
        if self._fence is not None:
            fenced = self._fence.take((other + first) // per_block, mode="clip")
            result &= (then >= fenced) | (self._atomic[block] < fenced)
        return result


class History:
    """The accesses of one kind to one array that a later access could still race with.

    For each word it keeps two: those of the lowest and of the highest thread. If many threads read
    a word, any writer is at least as far from one of those two as it is from the others.
    """

    NONE = -1
    MAX_PENDING = 2**22

    def __init__(self, words: int, clocks: Clocks) -> None:
        self._words, self._clocks = words, clocks
        self._ends: np.ndarray | None = None
        # Most arrays are only read, or only written, so filing is put off until someone asks.
        self._pending: list[tuple[int, np.ndarray, np.ndarray]] = []
        self._pending_size = 0

    def add(self, words: np.ndarray, stamps: np.ndarray) -> None:
        self._pending.append((self._clocks.syncs, words, stamps))
        self._pending_size += words.size
        if self._pending_size > self.MAX_PENDING:
            self._file()

    def race_with(self, words: np.ndarray, lanes: np.ndarray) -> np.ndarray | None:
        """For each word, the stamp of an access that races with its lane's, or NONE."""
        if self._pending:
            self._file()
        if self._ends is None:
            return None
        stamps = self._ends.take(words, axis=1)
        racing = stamps != self.NONE
        if racing.any():
            racing &= self._clocks.unordered(stamps, lanes)
        return np.where(racing, stamps, self.NONE).max(axis=0) if racing.any() else None

    def split_words(self, parts: int) -> None:
        self._file()
        self._words *= parts
        self._ends = None if self._ends is None else self._ends.repeat(parts, axis=1)

    def _file(self) -> None:
        for _, group in groupby(self._pending, key=itemgetter(0)):
            if self._ends is None:
                self._ends = np.full((2, self._words), self.NONE)
            entries = list(group)
            words = np.concatenate([words.ravel() for _, words, _ in entries])
            stamps = np.concatenate([np.tile(stamps, len(words)) for _, words, stamps in entries])
            for end in self._ends:
                # An access that comes before a new one has no more to tell.
                end[words[self._clocks.superseded(end.take(words), stamps)]] = self.NONE
            np.minimum.at(self._ends[0].view(np.uint64), words, stamps.view(np.uint64))
            np.maximum.at(self._ends[1], words, stamps)
        self._pending, self._pending_size = [], 0
