"""A stable bottom-up merge sort of int64 keys, with no atomics and no shared memory.

Each launch merges neighbouring sorted runs into runs of twice the length. It merges by ranking: a
key's new index is its index in its own run plus the number of keys in the other run that come
before it, which its thread finds by binary search (Satish, Harris and Garland, 2009).
"""

from refnet.cuda.language import cuda, device_function
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.tuned.device.elementwise import launch_each, thread_index


def sort(keys: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """The keys in order, and the position that each came from."""
    positions = keys  # This is a placeholder, which the first launch does not read.
    for run_bits in range(max(keys.size - 1, 1).bit_length()):
        merged = empty_like(keys), empty_like(keys)
        launch_each(
            merge_runs_kernel, keys.size, keys, positions, keys.size, 1 << run_bits, *merged
        )
        keys, positions = merged
    return keys, positions


@cuda.jit
def merge_runs_kernel(
    keys: Buffer, positions: Buffer, count: int, run: int, new_keys: Buffer, new_positions: Buffer
) -> None:
    index = thread_index()
    if index < count:
        key = keys[index]
        run_start = index & -run
        other_start = run_start ^ run
        # For a stable sort, equal keys from the earlier run must come first.
        limit = key + 1 if other_start < run_start else key
        rank = lower_bound(limit, keys, other_start, min(other_start + run, count)) - other_start
        new_index = min(run_start, other_start) + (index - run_start) + rank
        new_keys[new_index] = key
        new_positions[new_index] = index if run == 1 else positions[index]


@device_function
def lower_bound(limit: int, keys: Buffer, start: int, stop: int) -> int:
    """The first index in [start, stop) whose key is at least `limit`, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        if keys[middle] < limit:
            start = middle + 1
        else:
            stop = middle
    return start
