"""Data races and uses of undefined values, like compute-sanitizer's racecheck and initcheck.

Such a fault may leave the results right on the emulator, and spoil them on a GPU only now and then.
So comparing results does not find it.

ordering.py       which accesses barriers put in order
handoffs.py       which accesses fences and atomics put in order
shadow.py         the earlier accesses to each word
copies.py         asynchronous copies that have not been waited for
undefined.py      where undefined values go, until one is used
"""

from collections.abc import Callable

import numpy as np

from refnet.emulator.errors import Fault
from refnet.emulator.ptx.program import Instruction
from refnet.emulator.ptx.source_lines import describe
from refnet.emulator.runtime.lanes import WARP, Lanes
from refnet.emulator.runtime.memory import Access, Region
from refnet.emulator.tools.sanitizer.copies import CopiesInFlight
from refnet.emulator.tools.sanitizer.ordering import NONE, TIME_BITS, TIME_MASK, Clocks
from refnet.emulator.tools.sanitizer.shadow import History, ShadowMemory
from refnet.emulator.tools.sanitizer.undefined import UndefinedValues

# Two reads never conflict, nor do two accesses that are both atomic.
_CONFLICTS = {
    "read": ("write", "atomic write"),
    "atomic read": ("write",),
    "atomic write": ("write", "read"),
    "write": ("read", "atomic read", "atomic write", "write"),
}
_ATOMIC = {"relaxed", "acquire", "release", "volatile"}
_PAST = {"reads": "read", "writes": "wrote", "updates": "updated"}


class Sanitizer:
    def __init__(self, arguments: list[Region], replicates_loads: bool = False) -> None:
        self.clocks = Clocks()
        self.handoffs = self.clocks.handoffs
        self._shadow = ShadowMemory(arguments, self.clocks)
        self._replicates_loads = replicates_loads
        self._accesses: list[tuple[Instruction, str]] = []  # instruction and verb, indexed by time
        # For each word, the epoch of the latest atomic whose result its thread used.
        self._observers: dict[Region, np.ndarray] = {}

    def begin(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.clocks.begin(lanes)
        self._shadow.forget_shared_memory()
        self.undefined, self.copies = UndefinedValues(lanes), CopiesInFlight(len(lanes.all))

    def check_read(self, access: Access, instruction: Instruction) -> np.ndarray | None:
        """Raise if a load races. If any item is undefined, return its cause: see undefined.py."""
        causes = self.undefined.load(access, instruction)
        if not self._shadow.covers(access.region):
            return causes
        is_atomic = not _ATOMIC.isdisjoint(instruction.modifiers)
        kind = "atomic read" if is_atomic or instruction.starts_cas_loop else "read"
        epochs = self._record(access, instruction, kind)
        if is_atomic:
            self.handoffs.note(access, instruction, observes=True, writes=False)
            self._observe(access)
        if epochs is None:
            return causes
        # Triton has a thread with no element of its own load another thread's, and then drop it.
        # So a race within a block is a fault only if the value is used.
        if self._replicates_loads and self.clocks.in_same_block(epochs, access.lanes).all():
            message = self._race_message(access, epochs)
            racy = self.undefined.new_causes(instruction, access.lanes, epochs != NONE, message)
            return np.broadcast_to(racy, access.index.shape)
        raise self._race(access, epochs)

    def check_write(self, access: Access, instruction: Instruction, values: np.ndarray) -> None:
        """Called before the store is made."""
        if not self._shadow.covers(access.region):
            return
        is_atomic = self._is_atomic_store(access, instruction)
        epochs = self._record(access, instruction, "atomic write" if is_atomic else "write", values)
        if epochs is not None:
            raise self._race(access, epochs)
        if is_atomic:
            self.handoffs.note(access, instruction, observes=False, writes=True)

    def check_stored(self, access: Access, instruction: Instruction, values: np.ndarray) -> None:
        """Called after a store. If a lane's value is not in memory, another lane overwrote it."""
        # After a reduction, Triton has many threads store their copies of the result in one word.
        # The copies may differ by a rounding, since each thread fused different multiply-adds.
        if self._replicates_loads and access.region.space == "shared":
            return
        lost = _changes(access, values)
        if lost.any() and not self._is_atomic_store(access, instruction):
            at = int(np.argmax(lost))
            winner = access.lanes[access.index[0] == access.index[0, at]][-1:]
            raise self._race(access, np.where(lost, self.clocks.epoch(winner), NONE))

    def check_update(self, access: Access, instruction: Instruction, is_observed: bool) -> None:
        """An atomic update is observed if the thread uses the old value."""
        if self._shadow.covers(access.region):
            epochs = self._record(access, instruction, "atomic write")
            if epochs is not None:
                raise self._race(access, epochs)
            if access.region.space == "global":
                self._check_scope(access, instruction)
            if is_observed:
                self._observe(access)
        if is_observed or "exch" not in instruction.modifiers:
            self.undefined.check(self.undefined.load(access, instruction), instruction)

    def _observe(self, access: Access) -> None:
        if access.region not in self._observers:
            self._observers[access.region] = np.full(len(access.region.data) // 4 + 1, NONE)
        self._observers[access.region][access.starts >> 2] = self.clocks.epoch(access.lanes)

    def _check_scope(self, access: Access, instruction: Instruction) -> None:
        """atomicAdd_block and its like are atomic only among the threads of one block."""
        words, histories = self._shadow.words_of(access)
        if is_for_block := "cta" in instruction.modifiers:
            histories["block's atomic"].add(words, self.clocks.epoch(access.lanes))
        others = histories["atomic write" if is_for_block else "block's atomic"]
        if (epochs := others.race_with(words, access.lanes, across_blocks=True)) is not None:
            fault = self._race(access, epochs.max(axis=0))
            raise Fault(f"{fault}, and one of the two is atomic only within its block", fault.lane)

    def wait_for_copies(self, still_pending: int) -> None:
        """A cp.async counts as written when its thread waits, so others need a barrier after it."""
        for access, time in self.copies.wait(self._lanes.mask, still_pending):
            self._tick(*self._accesses[time])
            words, histories = self._shadow.words_of(access)
            histories["write"].add(words, self.clocks.epoch(access.lanes))

    def _is_atomic_store(self, access: Access, instruction: Instruction) -> bool:
        """PTX makes volatile accesses atomic.

        But in shared memory and with no fence, they are a sign of old code that counts on a warp
        to run in lock step. No GPU has promised that since Volta, so such stores count as plain.
        """
        if "volatile" in instruction.modifiers and access.region.space == "shared":
            return self.handoffs.have_fenced(access.lanes)
        return not _ATOMIC.isdisjoint(instruction.modifiers)

    def _tick(self, instruction: Instruction, verb: str) -> None:
        self.clocks.time = len(self._accesses)
        self._accesses.append((instruction, verb))

    def _record(
        self, access: Access, instruction: Instruction, kind: str, values: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Record an access. If it races, give for each lane the other access's epoch, or NONE."""
        self._tick(instruction, access.verb)
        self._check_copies(access, instruction, values)
        words, histories = self._shadow.words_of(access)
        found = None
        for earlier in _CONFLICTS[kind]:
            epochs = histories[earlier].race_with(words, access.lanes)
            if epochs is None:
                continue
            if earlier == "write" and values is not None:  # storing the same again is harmless
                epochs = np.where(_changes(access, values), epochs, NONE)
            elif earlier == "atomic write" and access.region in self._observers:
                epochs = self._without_observed(epochs, access)
            elif earlier == "read" and self._replicates_loads:
                epochs = self._without_replicas(epochs, histories["read"], words, access.lanes)
            if (epochs != NONE).any():
                found = epochs.max(axis=0)
                break
        histories[kind].add(words, self.clocks.epoch(access.lanes))
        return found

    def _without_observed(self, epochs: np.ndarray, access: Access) -> np.ndarray:
        """A thread that reads an atomic's result is ordered after earlier atomics on that word.

        That needs no fence. So where blocks count themselves with atomicAdd, the one that learns
        that it is the last may reset the counter with a plain store.
        """
        observer = self._observers[access.region][access.starts >> 2]
        follows = (observer != NONE) & ~self.clocks.concurrent(observer, access.lanes)
        then, seen = epochs & TIME_MASK, observer & TIME_MASK
        came_first = (then < seen) | ((then == seen) & (epochs <= observer))
        return np.where(follows & came_first, NONE, epochs)

    def _without_replicas(
        self, epochs: np.ndarray, reads: History, words: np.ndarray, lanes: np.ndarray
    ) -> np.ndarray:
        """A warp may overwrite what it loaded, although idle threads of its block loaded it too.

        Triton keeps a warp's threads in step, so loads by the storing warp itself are harmless.
        Another warp's load is taken to be a spare copy if no other warp of the block stores, or if
        it came from the same lane as the first load, in a thread that stores nothing.
        """
        first, last = (
            (read >> TIME_BITS) - self._lanes.first_thread for read in (reads.lowest(words), epochs)
        )
        warp, block_of = lanes // WARP, self._lanes.block_of
        stores_alone = np.bincount(block_of[np.unique(warp) * WARP])[block_of[lanes]] == 1
        is_replica = ((last - first) % WARP == 0) & ~np.isin(last, lanes)
        is_idle = (stores_alone | is_replica) & self.clocks.in_same_block(epochs, lanes)
        is_harmless = (first // WARP == warp) & (is_idle | (last // WARP == warp))
        return np.where(is_harmless, NONE, epochs)

    def _check_copies(
        self, access: Access, instruction: Instruction, values: np.ndarray | None
    ) -> None:
        epochs = self.copies.under(access)
        if epochs is not None and instruction.opcode == "cp" and values is not None:
            epochs = np.where(_changes(access, values), epochs, NONE)
        if epochs is not None and (epochs != NONE).any():
            fault = self._race(access, epochs)
            raise Fault(f"{fault}, with a cp.async that it has not yet waited for", fault.lane)

    def _race(self, access: Access, epochs: np.ndarray) -> Fault:
        at = int(np.argmax(epochs != NONE))
        return Fault(self._race_message(access, epochs)(at), access.lanes[at])

    def _race_message(self, access: Access, epochs: np.ndarray) -> Callable[[int], str]:
        def message(at: int) -> str:
            element = access.region.element(access.offsets[at], access.dtype.itemsize)
            other = self._lanes.describe((epochs[at] >> TIME_BITS) - self._lanes.first_thread)
            instruction, verb = self._accesses[epochs[at] & TIME_MASK]
            earlier = f"{_PAST[verb]} it at {describe(instruction.origin)}"
            return f"{access.verb} {element} in a race with {other}, which {earlier}"

        return message


def _changes(access: Access, values: np.ndarray) -> np.ndarray:
    """For each lane, whether memory holds other bits than these."""
    bits = np.dtype(f"u{values.itemsize}")
    return (access.region.view(bits).take(access.index) != values.view(bits)).any(axis=0)
