"""A stable merge sort of int64 keys, with no atomics and no shared memory.

Each launch merges neighbouring sorted runs into runs of twice the length. A thread finds its key's
new place by itself: its place in its own run, plus the keys of the other run that come before it.
"""

from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.dialect import Buffer, cuda, device_function
from refnet.cuda.runtime.shares import launch_each, thread_index


def sort(keys: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """The keys in order, and the position that each came from."""
    positions = keys  # the first launch does not read them
    for run_bits in range(max(keys.size - 1, 1).bit_length()):
        merged = empty_like(keys), empty_like(keys)
        launch_each(_merge, keys.size, keys, positions, keys.size, 1 << run_bits, *merged)
        keys, positions = merged
    return keys, positions


@cuda.jit
def _merge(
    keys: Buffer, positions: Buffer, count: int, run: int, new_keys: Buffer, new_positions: Buffer
) -> None:
    index = thread_index()
    if index < count:
        key = keys[index]
        own = index & -run  # where this run starts, and where the one that it merges with does
        other = own ^ run
        limit = key + 1 if other < own else key  # of equal keys, the earlier run's come first
        before = first_at_least(limit, keys, other, min(other + run, count)) - other
        place = min(own, other) + (index - own) + before
        new_keys[place] = key
        new_positions[place] = index if run == 1 else positions[index]


@device_function
def first_at_least(limit: int, keys: Buffer, start: int, stop: int) -> int:
    """A binary search of the sorted keys from start up to stop, which it gives if all are less."""
    while start < stop:
        middle = (start + stop) >> 1
        if keys[middle] < limit:
            start = middle + 1
        else:
            stop = middle
    return start
