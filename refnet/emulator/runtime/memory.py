"""The memory that a kernel sees, with every access checked against the bounds of its array.

Each array sits alone in the middle of a vast window of addresses. However far an index strays, the
address still tells which array was meant. All state spaces share this one range of addresses.
"""

import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from refnet.emulator.errors import Fault

NARROW_WINDOW = 2**24  # for memory that may be addressed with 32 bits
WIDE_WINDOW = 2**47  # the host's own addresses all lie below the first of these
DYNAMIC_SHARED_ADDRESS = NARROW_WINDOW + NARROW_WINDOW // 2
RESERVED_SHARED_ADDRESS = DYNAMIC_SHARED_ADDRESS + NARROW_WINDOW
_FIRST_ARGUMENT_WINDOW = 2**15 * WIDE_WINDOW  # variables come before it

POISON = 0xFF  # a float with all bits set is NaN, so unwritten memory shows even without checks

# For each living device_array, by its id: a 1 for each byte that no kernel has written.
_unwritten: dict[int, tuple[np.ndarray, weakref.ref[np.ndarray]]] = {}


def device_array(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """As `cuda.device_array`: a kernel that uses an element before it is written is at fault."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(POISON)
    # The entry must go when the array does, since a new array may get the same id. The callback
    # runs no Python code, so Ctrl-C cannot interrupt it.
    reference = weakref.ref(array, partial(_unwritten.pop, id(array)))
    _unwritten[id(array)] = np.ones(array.nbytes, np.uint8), reference
    return array


def _device_array_at(host_address: int) -> np.ndarray | None:
    for _, reference in _unwritten.copy().values():
        array = reference()
        if array is not None and 0 <= host_address - array.ctypes.data < array.nbytes:
            return array
    return None


def narrow_addresses() -> Iterator[int]:
    return iter(range(RESERVED_SHARED_ADDRESS + NARROW_WINDOW, 2**32, NARROW_WINDOW))


def wide_addresses() -> Iterator[int]:
    return itertools.count(2 * WIDE_WINDOW + WIDE_WINDOW // 2, WIDE_WINDOW)


def _window_of(address: int) -> tuple[int, int]:
    span = NARROW_WINDOW if 0 <= address < 2**32 else WIDE_WINDOW
    return address - address % span, span


@dataclass(eq=False)
class Region:
    name: str
    space: str
    start: int
    size: int  # in bytes
    data: np.ndarray  # the bytes; for shared and local memory, one copy after another
    unwritten: np.ndarray | None = None  # byte for byte with `data`
    copy_starts: np.ndarray | None = None  # where each lane's copy starts in `data`
    itemsize: int | None = None  # of the array's elements, where that is known
    _views: dict[np.dtype, np.ndarray] = field(default_factory=dict)

    def view(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._views:
            self._views[dtype] = self.as_items(self.data, dtype)
        return self._views[dtype]

    def as_items(self, data: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """View `self.data` or `self.unwritten` as items, from the first aligned address on."""
        data = data[-self.start % dtype.itemsize :]
        return data[: len(data) - len(data) % dtype.itemsize].view(dtype)

    def element(self, offset: int, itemsize: int) -> str:
        return f"element {offset // (self.itemsize or itemsize)} of {self.name}"


@dataclass(slots=True)
class Access:
    """What one instruction does to one array: `count` items of `dtype` for each of `lanes`."""

    verb: str  # reads, writes or updates
    region: Region
    dtype: np.dtype
    count: int
    lanes: np.ndarray
    which: slice | np.ndarray  # those lanes among the running ones
    offsets: np.ndarray  # in bytes, from the start of the array
    index: np.ndarray  # (count, lanes), into region.view(dtype)

    @property
    def width(self) -> int:
        return self.dtype.itemsize * self.count

    @property
    def starts(self) -> np.ndarray:
        """In bytes, into region.data."""
        return self.index[0] * self.dtype.itemsize + -self.region.start % self.dtype.itemsize

    def of(self, chosen: np.ndarray) -> "Access":
        """The part of the access that some of its lanes make."""
        lanes, offsets, index = self.lanes[chosen], self.offsets[chosen], self.index[:, chosen]
        return replace(self, lanes=lanes, offsets=offsets, index=index)


class Memory:
    def __init__(self) -> None:
        self.arguments: list[Region] = []
        self.free_heap_bytes = 2**23  # for malloc: CUDA's default is 8 MB
        self._regions: dict[int, Region] = {}

    def add_argument(self, name: str, array: np.ndarray) -> int:
        """Make a NumPy array's own memory addressable, and give its first element's address."""
        first = low = array.ctypes.data
        if array.flags.c_contiguous:
            data = np.asarray(array).reshape(-1).view(np.uint8)
        else:
            low, high = byte_bounds(array)
            corner = tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)
            data = as_strided(array[corner].reshape(-1).view(np.uint8), (high - low,), (1,))

        # A GPU's allocations are aligned to 256 bytes, and a view keeps its place in one.
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if owner.base is not None and (allocation := _device_array_at(low)) is not None:
            owner = allocation  # it came by way of another library
        into_owner = low - (owner.ctypes.data if owner.flags.forc else byte_bounds(owner)[0])
        unwritten, _ = _unwritten.get(id(owner), (None, None))
        if unwritten is not None:
            unwritten = unwritten[into_owner:][: len(data)]

        window = _FIRST_ARGUMENT_WINDOW + len(self.arguments) * WIDE_WINDOW
        start = window + WIDE_WINDOW // 2 + into_owner % 256
        region = Region(name, "global", start, len(data), data, unwritten, None, array.itemsize)
        self._regions[window] = region
        self.arguments.append(region)
        return start + first - low

    def add_variable(self, name: str, space: str, address: int, data: np.ndarray) -> None:
        """A variable of which there is one copy for all threads."""
        self._regions[_window_of(address)[0]] = Region(name, space, address, len(data), data)

    def add_copies(
        self, name: str, space: str, address: int, size: int, copy_of_lane: np.ndarray, marked: bool
    ) -> Region:
        """Give each lane's block or thread a fresh copy of a variable, perhaps marked unwritten."""
        stride = 32 * math.ceil(size / 32) if size > 16 else 16
        data = np.full((int(copy_of_lane[-1]) + 1) * stride, POISON, np.uint8)
        unwritten = np.ones_like(data) if marked else None
        region = Region(name, space, address, size, data, unwritten, copy_of_lane * stride)
        self._regions[_window_of(address)[0]] = region
        return region

    def region_at(self, address: int) -> Region | None:
        return self._regions.get(_window_of(address)[0])

    def locate(
        self,
        verb: str,
        addresses: np.ndarray,
        lanes: np.ndarray,
        dtype: np.dtype,
        count: int,
        alignment: int | None = None,
    ) -> list[Access]:
        """Check each lane's address, and group the lanes by array: nearly always there is one."""
        accesses, width = [], dtype.itemsize * count
        which: slice | np.ndarray = slice(None)
        while True:
            own, own_lanes = addresses[which], lanes[which]
            region, origin, low, high = self._find(verb, own.item(0), own_lanes.item(0))
            offsets, rest = own - origin, None
            # One pass usually settles both the bounds and the alignment, since no offset exceeds
            # the OR of them all. Seen as unsigned, a negative offset is too large as well.
            unsigned, limit = offsets.view(np.uint64), region.size - width
            bits = int(np.bitwise_or.reduce(unsigned))
            if bits > limit and int(np.maximum.reduce(unsigned)) > limit:
                here = (own >= low) & (own <= high)
                positions = np.arange(len(lanes))[which]
                which, offsets, rest = positions[here], offsets[here], positions[~here]
                own_lanes = lanes[which]
                _check_bounds(verb, region, offsets, own_lanes, dtype, width)
            if (bits | region.start) % (alignment or width):
                _check_alignment(verb, region, offsets, own_lanes, dtype, alignment or width)
            if verb != "reads" and not region.data.flags.writeable:
                raise Fault(f"{verb} {region.name}, which is read-only", own_lanes[0])

            starts = region.copy_starts
            in_data = offsets if starts is None else offsets + starts[own_lanes]
            first_items = in_data >> (dtype.itemsize.bit_length() - 1)
            index = first_items[None] if count == 1 else first_items + _ITEMS[:count]
            accesses.append(Access(verb, region, dtype, count, own_lanes, which, offsets, index))
            if rest is None or not len(rest):
                return accesses
            which = rest

    def _find(self, verb: str, address: int, lane: int) -> tuple[Region, int, int, int]:
        """The array at an address, its start, and the first and last address of its window."""
        window, span = _window_of(address)
        if region := self._regions.get(window):
            return region, region.start, window, window + span - 1
        # The host may have put one of its own pointers into a struct or a table.
        for region in self.arguments:
            if 0 <= address - (low := region.data.ctypes.data) < region.size:
                return region, low, low, low + region.size - 1
        if (allocation := _device_array_at(address)) is not None:
            self.add_argument("a device array", allocation)
            return self._find(verb, address, lane)
        what = "through a null pointer" if 0 <= address < 2**16 else "which belongs to no array"
        raise Fault(f"{verb} address {address % 2**64:#x}, {what}", lane)

    def bytes_from(self, address: int, lane: int) -> memoryview:
        """All from an address to the end of its array, as one lane sees it."""
        addresses, lanes = np.array([address], np.uint64).view(np.int64), np.array([lane])
        (access,) = self.locate("reads", addresses, lanes, np.dtype(np.uint8), 1)
        region = access.region
        return region.data[access.index[0, 0] :][: region.size - access.offsets[0]].data


_ITEMS = np.arange(16)[:, None]


def _check_bounds(
    verb: str, region: Region, offsets: np.ndarray, lanes: np.ndarray, dtype: np.dtype, width: int
) -> None:
    outside = (offsets < 0) | (offsets + width > region.size)
    if outside.any():
        culprit = np.argmax(outside)
        offset = offsets[culprit] if offsets[culprit] < 0 else max(offsets[culprit], region.size)
        length = region.size // (region.itemsize or dtype.itemsize)
        element = region.element(offset, dtype.itemsize)
        raise Fault(f"{verb} out of bounds: {element}, which has {length}", lanes[culprit])


def _check_alignment(
    verb: str, region: Region, offsets: np.ndarray, lanes: np.ndarray, dtype: np.dtype, width: int
) -> None:
    misaligned = (offsets + region.start) % width != 0
    if misaligned.any():
        culprit = np.argmax(misaligned)
        element = region.element(offsets[culprit], dtype.itemsize)
        raise Fault(f"{verb} {width} bytes at {element}, which is misaligned", lanes[culprit])
