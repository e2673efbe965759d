"""The asynchronous copies that have begun, and that their threads have not yet waited for."""

from collections.abc import Iterator

import numpy as np

from refnet.emulator.runtime.memory import Access, Region
from refnet.emulator.tools.sanitizer.ordering import NONE, TIME_MASK


class CopiesInFlight:
    def __init__(self, lanes: int) -> None:
        self._committed = np.zeros(lanes, np.int64)  # how many groups each lane has closed
        self._pending: list[tuple[Access, np.ndarray, int]] = []  # copy, lanes' groups, time
        self._epochs: dict[Region, np.ndarray] = {}  # of the copy to each 4-byte word, or NONE

    def start(self, access: Access, epochs: np.ndarray) -> None:
        if access.region not in self._epochs:
            self._epochs[access.region] = np.full(len(access.region.data) // 4, NONE)
        self._epochs[access.region][access.index] = epochs
        self._pending.append((access, self._committed[access.lanes], int(epochs[0]) & TIME_MASK))

    def commit(self, lanes: np.ndarray) -> None:
        self._committed[lanes] += 1

    def wait(self, mask: np.ndarray, still_pending: int) -> Iterator[tuple[Access, int]]:
        """Finish all but the lanes' last `still_pending` groups. Yield each copy and its time."""
        pending, self._pending = self._pending, []
        for access, groups, time in pending:
            done = mask[access.lanes] & (groups < self._committed[access.lanes] - still_pending)
            if not done.all():
                self._pending.append((access.of(~done), groups[~done], time))
            if done.any():
                self._epochs[access.region][access.index[:, done]] = NONE
                yield access.of(done), time

    def under(self, access: Access) -> np.ndarray | None:
        """For each lane, the epoch of an unfinished copy to the memory that it touches, or NONE."""
        if not self._pending or access.region not in self._epochs:
            return None
        words = (access.starts >> 2) + np.arange(max(access.width // 4, 1))[:, None]
        return self._epochs[access.region].take(words).max(axis=0)
