"""Shadow memory: for each word of shared and global memory, the earlier accesses to it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from refnet.emulator.runtime.memory import Access, Region
from refnet.emulator.tools.sanitizer.ordering import NONE, Clocks

KINDS = ("read", "write", "atomic read", "atomic write", "block's atomic")


class History:
    """The accesses of one kind to one array that a later access could still race with.

    For each word it keeps two: those of the lowest and of the highest thread. If many threads read
    a word, a barrier that orders a writer after those two orders it after the others as well.
    A lock, or a syncwarp of part of a warp, may order it after those two alone. With those, a race
    among three or more threads can be missed.
    """

    MAX_PENDING = 2**22

    def __init__(self, words: int, clocks: Clocks) -> None:
        self._words, self._clocks = words, clocks
        self._ends: np.ndarray | None = None
        # Most arrays are only read, or only written, so accesses are merged only on demand.
        self._pending: list[tuple[int, np.ndarray, np.ndarray]] = []
        self._pending_size = 0

    def add(self, words: np.ndarray, epochs: np.ndarray) -> None:
        self._pending.append((self._clocks.syncs, words, epochs))
        self._pending_size += words.size
        if self._pending_size > self.MAX_PENDING:
            self._merge_pending()

    def race_with(
        self, words: np.ndarray, lanes: np.ndarray, across_blocks: bool = False
    ) -> np.ndarray | None:
        """For each word, the epoch of an access that races with its lane's, or NONE."""
        if self._pending:
            self._merge_pending()
        if self._ends is None:
            return None
        epochs = self._ends.take(words, axis=1)
        racing = ~self._clocks.in_same_block(epochs, lanes) if across_blocks else epochs != NONE
        if racing.any():
            racing &= self._clocks.concurrent(epochs, lanes)
        return np.where(racing, epochs, NONE).max(axis=0) if racing.any() else None

    def lowest(self, words: np.ndarray) -> np.ndarray:
        """After `race_with` has found a race: the epoch of the lowest thread at each word."""
        assert self._ends is not None
        return self._ends[0].take(words)

    def split_words(self, parts: int) -> None:
        self._merge_pending()
        self._words *= parts
        self._ends = None if self._ends is None else self._ends.repeat(parts, axis=1)

    def _merge_pending(self) -> None:
        for _, group in groupby(self._pending, key=itemgetter(0)):
            if self._ends is None:
                self._ends = np.full((2, self._words), NONE)
            entries = list(group)
            words = np.concatenate([words.ravel() for _, words, _ in entries])
            epochs = np.concatenate([np.tile(epochs, len(words)) for _, words, epochs in entries])
            for end in self._ends:
                # An access that happens before a new one can be forgotten.
                end[words[self._clocks.superseded(end.take(words), epochs)]] = NONE
            np.minimum.at(self._ends[0].view(np.uint64), words, epochs.view(np.uint64))
            np.maximum.at(self._ends[1], words, epochs)
        self._pending, self._pending_size = [], 0


@dataclass
class _Range:
    """The histories of a range of memory, in words as small as its smallest access."""

    word: int
    histories: dict[str, History]


class ShadowMemory:
    def __init__(self, arguments: list[Region], clocks: Clocks) -> None:
        self._clocks = clocks
        self._ranges: dict[Region, tuple[_Range, int]] = {}  # with the region's place in the range
        for group in _overlapping(arguments):
            if any(region.data.flags.writeable for region in group):
                self._add(group)

    def forget_shared_memory(self) -> None:
        self._ranges = {r: entry for r, entry in self._ranges.items() if r.space == "global"}

    def covers(self, region: Region) -> bool:
        """Whether a race is possible there, as it is in a read-only view of a writable argument."""
        is_common = region.space in ("global", "shared")
        if region not in self._ranges and is_common and region.data.flags.writeable:
            self._add([region])
        return region in self._ranges

    def words_of(self, access: Access) -> tuple[np.ndarray, dict[str, History]]:
        """The words that each lane touches, as (words, lanes), and the histories of them."""
        range_, shift = self._ranges[access.region]
        starts = access.starts + shift
        word = math.gcd(range_.word, access.width, int(np.bitwise_or.reduce(starts)))
        if word < range_.word:
            for history in range_.histories.values():
                history.split_words(range_.word // word)
            range_.word = word
        first = starts >> (word.bit_length() - 1)
        return first + np.arange(access.width // word)[:, None], range_.histories

    def _add(self, regions: list[Region]) -> None:
        addresses = [region.data.ctypes.data for region in regions]
        low = min(addresses)
        size = max(a + len(region.data) for a, region in zip(addresses, regions, strict=True)) - low
        range_ = _Range(16, {kind: History(math.ceil(size / 16), self._clocks) for kind in KINDS})
        for address, region in zip(addresses, regions, strict=True):
            self._ranges[region] = range_, address - low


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
