"""Ordering by release and acquire, as in a lock, a flag, or the last block of a reduction.

A thread *releases* what it has done when it passes a fence and then writes a word atomically.
Another *acquires* that when it reads the word atomically and uses the value. See "Release and
Acquire Patterns" in the PTX ISA. The ISA also asks for a fence after the read, but much published
code has none, NVIDIA's own included, so none is asked for here. For the same reason the write may
be another thread's, if a barrier or syncwarp lies between it and the fence.

A release is a set of *bounds*, each of which says "all that this thread, or this block, did before
that time". Each thread and each word has the set that has reached it, as the bits of an integer,
which does the work of a vector clock. Keeping these sets takes a Python loop over lanes. So events
are only logged, and the log is replayed when barriers alone do not explain a pair of accesses.

    time  event                             what changes
    4     thread 7 writes `data`
    5     thread 7 passes a fence           its fence holds the bound (thread 7, time 5)
    6     thread 7 sets `flag` atomically   the word `flag` gets that bound
    7     thread 99 reads `flag` as set     thread 99 gets all that the word has
    8     thread 99 reads `data`            no race, since it has a bound on thread 7, and 4 < 5
"""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from operator import or_
from typing import TYPE_CHECKING

import numpy as np

from refnet.emulator.ptx.program import Instruction
from refnet.emulator.runtime.lanes import WARP, Lanes, lane_bits
from refnet.emulator.runtime.memory import Access

if TYPE_CHECKING:
    from refnet.emulator.tools.sanitizer.ordering import Clocks

EVERYWHERE = -1  # the scope of a release that is not limited to one block


class Handoffs:
    def __init__(self, clocks: "Clocks") -> None:
        self.are_possible = False  # until some thread passes a fence, there is nothing to log
        self._clocks = clocks
        self._log: list[Callable[[], None]] = []
        # Each bound is a pair (who, time), and stands for all that `who` did before that time.
        # Threads and blocks share one numbering: thread t is t, and block b is -1 - b.
        self._bounds: list[tuple[int, int]] = []
        self._bits: dict[tuple[int, int], int] = {}
        self._known: defaultdict[int, int] = defaultdict(int)  # by thread or block
        self._at_word: defaultdict[tuple[int, int], int] = defaultdict(int)  # by address and scope
        # By thread and scope: what it knew at its latest fence, and its own bounds then.
        self._fences: dict[tuple[int, int], tuple[int, list[tuple[int, int]]]] = {}
        # After a barrier or syncwarp, any thread of the block or warp can release what the others
        # fenced before it. The key is that group's size and number, and the scope.
        self._pooled: defaultdict[tuple[int, int, int], int] = defaultdict(int)
        # For each size of group, the threads whose latest fence is not yet in `_pooled`.
        self._not_pooled: defaultdict[int, set[int]] = defaultdict(set)
        self._vector_clock = lru_cache(64)(self._as_vector_clock)

    def begin(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._has_fenced = np.zeros(len(lanes.all), bool)

    def have_fenced(self, lanes: np.ndarray) -> bool:
        return bool(self._has_fenced[lanes].all())

    def pass_fence(self, lanes: np.ndarray, instruction: Instruction) -> None:
        clocks, self.are_possible, self._has_fenced[lanes] = self._clocks, True, True
        in_warp = None if clocks.warp_clocks is None else clocks.warp_clocks[lanes]
        times = clocks.time + 1, clocks.barrier[lanes], in_warp
        is_for_block = "cta" in instruction.modifiers
        self._log.append(partial(self._fence, self._threads(lanes), is_for_block, *times))
        clocks.syncs += 1

    def note(
        self, access: Access, instruction: Instruction, observes: bool, writes: bool | np.ndarray
    ) -> None:
        """Log an atomic access. `observes` says whether its threads use the value they read."""
        if not {"release", "acq_rel"}.isdisjoint(instruction.modifiers):
            self.pass_fence(access.lanes, instruction)
        releases = self._has_fenced[access.lanes] & writes
        if self.are_possible and (observes or releases.any()):
            words = access.starts + access.region.data.ctypes.data
            threads = self._threads(access.lanes)
            self._log.append(partial(self._access, threads, words, observes, releases))

    def pass_barrier(self) -> None:
        if self.are_possible:
            self._has_fenced |= self._lanes.mask & self._lanes.in_any_of_block(self._has_fenced)
            self._log.append(partial(self._barrier, self._threads(self._lanes.running)))

    def pass_syncwarp(self, members: np.ndarray) -> None:
        if self.are_possible:
            self._has_fenced |= self._lanes.mask & (lane_bits(self._has_fenced) != 0)
            self._log.append(partial(self._syncwarp, self._threads(self._lanes.running), members))

    def orders(self, threads: np.ndarray, times: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """For each i, whether lanes[i] has acquired what threads[i] did at times[i]."""
        for event in self._log:
            event()
        self._log.clear()

        per_block, later = self._lanes.per_block, self._threads(lanes)
        holders = np.where(np.isin(later, list(self._known)), later, ~(later // per_block))
        unique, positions = np.unique(holders, return_inverse=True)
        by_set = defaultdict(list)
        for position, who in enumerate(unique.tolist()):
            by_set[self._known_to(who) if who >= 0 else self._known.get(who, 0)].append(position)

        ordered = np.zeros(len(lanes), bool)
        for known, group in by_set.items():
            chosen = np.isin(positions, group)
            owners, bounds = self._vector_clock(known)
            for who in (threads[chosen], ~(threads[chosen] // per_block)):
                at = np.searchsorted(owners, who, side="right") - 1
                ordered[chosen] |= (owners[at] == who) & (times[chosen] < bounds[at])
        return ordered

    def _threads(self, lanes: np.ndarray) -> np.ndarray:
        return lanes + self._lanes.first_thread

    def _known_to(self, thread: int) -> int:
        block = thread // self._lanes.per_block
        return self._known.get(thread, 0) | self._known.get(~block, 0)

    def _as_vector_clock(self, known: int) -> tuple[np.ndarray, np.ndarray]:
        """The bounds in a set, sorted, so that each thread's or block's last is its latest."""
        as_bytes = np.frombuffer(known.to_bytes(known.bit_length() // 8 + 1, "little"), np.uint8)
        numbers = np.flatnonzero(np.unpackbits(as_bytes, bitorder="little")).tolist()
        owners, times = np.array(sorted([(0, 0), *map(self._bounds.__getitem__, numbers)])).T
        return owners, times

    def _bit_of(self, bound: tuple[int, int]) -> int:
        if bound not in self._bits:
            self._bits[bound] = len(self._bounds)
            self._bounds.append(bound)
        return 1 << self._bits[bound]

    # The events of the log

    def _fence(
        self,
        threads: np.ndarray,
        is_for_block: bool,
        now: int,
        barriers: np.ndarray,
        warp_clocks: np.ndarray | None,
    ) -> None:
        for position, thread in enumerate(threads.tolist()):
            block = thread // self._lanes.per_block
            bounds = [(thread, now), (~block, int(barriers[position]))]
            if warp_clocks is not None:
                bounds += enumerate(warp_clocks[position].tolist(), start=thread - thread % WARP)
            scope = block if is_for_block else EVERYWHERE
            self._fences[thread, scope] = self._known_to(thread), bounds
        for size in (WARP, self._lanes.per_block):
            self._not_pooled[size].update(threads.tolist())

    def _access(
        self, threads: np.ndarray, words: np.ndarray, observes: bool, releases: np.ndarray
    ) -> None:
        for thread, word, is_release in zip(
            threads.tolist(), words.tolist(), releases, strict=True
        ):
            for scope in (EVERYWHERE, thread // self._lanes.per_block):
                if observes and (released := self._at_word.get((word, scope))):
                    self._known[thread] |= released
                if is_release and (thread, scope) in self._fences:
                    known, bounds = self._fences[thread, scope]
                    self._at_word[word, scope] |= known | sum(map(self._bit_of, set(bounds)))
                for size in (WARP, self._lanes.per_block) if is_release else ():
                    if pooled := self._pooled.get((size, thread // size, scope)):
                        self._at_word[word, scope] |= pooled

    def _pool(self, threads: np.ndarray, size: int) -> None:
        """Let any thread of a warp or block release what these threads have fenced."""
        per_block, fenced = self._lanes.per_block, self._not_pooled[size] & set(threads.tolist())
        self._not_pooled[size] -= fenced
        groups = defaultdict(list)
        for thread in fenced:
            for scope in (EVERYWHERE, thread // per_block):
                if (thread, scope) in self._fences:
                    groups[size, thread // size, scope].append(self._fences[thread, scope])
        for key, fences in groups.items():
            bounds = {bound for _, own in fences for bound in own}
            if len(fences) == per_block and len(times := {own[0][1] for _, own in fences}) == 1:
                bounds = {(~key[1], times.pop())}  # The whole block fenced at one time.
            known = reduce(or_, {known for known, _ in fences})
            self._pooled[key] |= known | sum(map(self._bit_of, bounds))

    def _barrier(self, threads: np.ndarray) -> None:
        self._pool(threads, self._lanes.per_block)
        for thread in np.intersect1d(threads, list(self._known)).astype(int).tolist():
            self._known[~(thread // self._lanes.per_block)] |= self._known.pop(thread)

    def _syncwarp(self, threads: np.ndarray, members: np.ndarray) -> None:
        self._pool(threads, WARP)
        for position in np.flatnonzero(np.isin(threads, list(self._known))):
            thread = int(threads[position])
            together = (threads // WARP == thread // WARP) & (members == members[position])
            for other in threads[together].tolist():
                self._known[other] |= self._known[thread]
