"""Faults that leave the emulator's results unchanged, and would spoil a GPU's now and then."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from refnet.emulator.errors import Fault
from refnet.emulator.lanes import Lanes
from refnet.emulator.memory import POISON, Access, Region, as_items
from refnet.emulator.ordering import TIME_BITS, TIME_MASK, Clocks, History
from refnet.emulator.program import Instruction, describe

# Two reads never conflict, nor do two atomic updates.
_CONFLICTS = {
    "reads": ("writes", "updates"),
    "updates": ("writes", "reads"),
    "writes": ("reads", "updates", "writes"),
}
_PAST = {"reads": "read", "writes": "wrote", "updates": "updated"}

sanitizing = ContextVar("sanitizing", default=False)


@contextmanager
def sanitize() -> Iterator[None]:
    """Turn the checks on for layers that run on the emulator. `emulate` always has them on."""
    token = sanitizing.set(True)
    try:
        yield
    finally:
        sanitizing.reset(token)


@dataclass
class _Shadow:
    """The histories of a stretch of memory, in words as small as its smallest access so far."""

    word: int
    histories: dict[str, History]


class Sanitizer:
    def __init__(self, blocks: int, arguments: list[Region]) -> None:
        self.clocks = Clocks(blocks)
        self._instructions: list[Instruction] = []  # by time
        self._shadows: dict[Region, tuple[_Shadow, int]] = {}
        for group in _overlapping(arguments):
            self._add_shadow(group)

    def begin(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.clocks.begin(lanes)
        self._shadows = {r: shadow for r, shadow in self._shadows.items() if r.space == "global"}

    def _add_shadow(self, regions: list[Region]) -> None:
        addresses = [region.data.ctypes.data for region in regions]
        low = min(addresses)
        size = max(a + len(region.data) for a, region in zip(addresses, regions, strict=True)) - low
        word = math.gcd(16, size, *(address - low for address in addresses))
        histories = {verb: History(size // word, self.clocks) for verb in _CONFLICTS}
        shadow = _Shadow(word, histories)
        for address, region in zip(addresses, regions, strict=True):
            self._shadows[region] = shadow, address - low

    def check(self, access: Access, instruction: Instruction, values: np.ndarray | None) -> None:
        """Called before the access is made. `values` are what a store is about to write."""
        region = access.region
        if region.space not in ("global", "shared") or not region.data.flags.writeable:
            return
        self.clocks.time = len(self._instructions)
        self._instructions.append(instruction)
        if region not in self._shadows:
            self._add_shadow([region])

        # A compare-and-swap loop starts with a plain load, whose value the swap then confirms.
        verb = "updates" if "before_swap" in instruction.modifiers else access.verb
        words, histories = self._words(access)
        for earlier in _CONFLICTS[verb]:
            stamps = histories[earlier].race_with(words, access.lanes)
            if stamps is None:
                continue
            racing = stamps != History.NONE
            if earlier == "writes" and values is not None:  # storing the same again is harmless
                racing &= _differ(region.view(access.dtype)[access.index], values).any(axis=0)
            if racing.any():
                word, at = np.argwhere(racing)[0]
                raise self._race(access, at, earlier, int(stamps[word, at]))
        histories[verb].add(words, self.clocks.stamp(access.lanes))
        if verb == "updates":
            self.clocks.note_atomic(access.lanes)
        if access.verb != "writes" and region.unwritten is not None:
            self._check_written(access, region.unwritten)

    def check_stored(self, access: Access, values: np.ndarray) -> None:
        """Called after a store: a lane whose value is not there lost a race within the store."""
        lost = _differ(access.region.view(access.dtype)[access.index], values).any(axis=0)
        if lost.any():
            at = int(np.argmax(lost))
            winner = access.lanes[(access.index[0] == access.index[0, at]) & ~lost][:1]
            raise self._race(access, at, "writes", int(self.clocks.stamp(winner)[0]))

    def _words(self, access: Access) -> tuple[np.ndarray, dict[str, History]]:
        shadow, shift = self._shadows[access.region]
        width = access.dtype.itemsize * access.count
        starts = access.index[0] * access.dtype.itemsize + shift
        word = math.gcd(shadow.word, width, int(starts[0]))
        if word < shadow.word:
            for history in shadow.histories.values():
                history.split_words(shadow.word // word)
            shadow.word = word
        first = starts >> (word.bit_length() - 1)
        return first + np.arange(width // word)[:, None], shadow.histories

    def _check_written(self, access: Access, unwritten: np.ndarray) -> None:
        bits = np.dtype(f"u{access.dtype.itemsize}")
        marks = as_items(unwritten, bits).take(access.index)
        if not marks.any():
            return
        # The host may have filled the array in the meantime, and then the poison is gone.
        poison = marks * POISON
        fresh = (marks != 0) & (access.region.view(bits).take(access.index) & poison == poison)
        if fresh.any():
            item, at = np.argwhere(fresh)[0]
            offset = access.offsets[at] + item * bits.itemsize
            element = access.region.element(offset, bits.itemsize)
            raise Fault(f"{access.verb} {element}, which nothing has written", access.lanes[at])

    def _race(self, access: Access, at: int, earlier: str, stamp: int) -> Fault:
        element = access.region.element(access.offsets[at], access.dtype.itemsize)
        other = self._lanes.describe((stamp >> TIME_BITS) - self._lanes.first_thread)
        where = describe(self._instructions[stamp & TIME_MASK].origin)
        return Fault(
            f"{access.verb} {element} in a race with {other}, which {_PAST[earlier]} it at {where}",
            access.lanes[at],
        )


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    bits = f"u{a.itemsize}"
    return a.view(bits) != b.view(bits)


def _overlapping(regions: list[Region]) -> Iterator[list[Region]]:
    """Arguments that share memory, as in an in-place call, must share their histories."""
    group: list[Region] = []
    end = 0
    for region in sorted(regions, key=lambda region: region.data.ctypes.data):
        if group and region.data.ctypes.data >= end:
            yield group
            group = []
        group.append(region)
        end = max(end, region.data.ctypes.data + len(region.data))
    if group:
        yield group
