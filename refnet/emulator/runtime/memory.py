"""The arrays that a kernel can address. ptx/addresses.py says where each of them lies."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from refnet.emulator.machine.heap import CACHE_LINE
from refnet.emulator.machine.state import POISON, Region, Space, Verb
from refnet.emulator.ptx.addresses import ALIGNMENT, argument_address, window_of

MAX_ARRAYS = 30_000  # in one launch, since each takes a window of addresses
HEAP_BYTES = 2**23  # for a kernel's own calls of malloc, which is CUDA's default
FROM_MALLOC = "an allocation from malloc"

# For each living device_array, by its id: a 1 for each byte that a kernel has written.
written_bytes: dict[int, tuple[np.ndarray, weakref.ref[np.ndarray]]] = {}


def device_array(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """As `cuda.device_array`: a kernel that uses an element before it is written is at fault."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(POISON)
    # The entry must go when the array does, since a new array may get the same id. The callback
    # runs no Python code, so Ctrl-C cannot interrupt it.
    reference = weakref.ref(array, partial(written_bytes.pop, id(array)))
    written_bytes[id(array)] = np.zeros(array.nbytes, np.uint8), reference
    return array


def _living_device_arrays() -> list[np.ndarray]:
    arrays = (reference() for _, reference in written_bytes.copy().values())
    return [array for array in arrays if array is not None]


def _device_array_at(host_address: int) -> np.ndarray | None:
    return next(
        (a for a in _living_device_arrays() if 0 <= host_address - a.ctypes.data < a.nbytes), None
    )


@dataclass(eq=False)
class NamedRegion:
    name: str
    record: Any  # a Region, which is all that native code sees
    owners: tuple[object, ...]  # of the memory that the record points to
    allocation: Any = None  # of global memory: the whole array, of which this may be a view

    def clear(self) -> None:
        self.name, self.record.size, self.record.touched = "an allocation that was freed", 0, 0
        self.owners, self.allocation = (), np.empty(0, np.uint8)


class Memory:
    def __init__(self) -> None:
        self.regions: list[NamedRegion] = []
        self.arguments: list[NamedRegion] = []
        self.block_bytes = 0  # of shared and local memory
        self.free_heap_bytes = HEAP_BYTES
        # If this is set to a list, a launch adds the ranges of bytes that it uses in each array.
        self.touched: list[tuple[str, Verb, np.ndarray]] | None = None
        self.on_argument: Callable[[NamedRegion], None] | None = None  # told of each later one
        self._by_window: dict[int, NamedRegion] = {}
        self.windows = np.zeros(512, np.uint64)  # the address of each window's Region
        self._old_windows: list[np.ndarray] = []

    def add_argument(self, name: str, array: np.ndarray) -> int:
        """Make a NumPy array's own memory addressable, and give its first element's address."""
        first = array.ctypes.data
        is_dense = array.flags.c_contiguous or not array.size
        low, high = (first, first + array.nbytes) if is_dense else byte_bounds(array)

        # A view keeps its place in the allocation that it is part of, and so its alignment.
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if owner.base is not None and (allocation := _device_array_at(low)) is not None:
            owner = allocation  # it came by way of another library
        into_owner = 0 if owner is array and is_dense else low - byte_bounds(owner)[0]
        written, _ = written_bytes.get(id(owner), (None, None))

        start = argument_address(len(self.arguments)) + into_owner % ALIGNMENT
        region = self._add(name, start, high - low, Space.GLOBAL, (array, written))
        record, region.allocation = region.record, owner
        record.data, record.host_address, record.itemsize = low, low, array.itemsize
        record.is_writable = array.flags.writeable
        if written is not None and 0 <= into_owner <= len(written) - (high - low):
            record.written = written.ctypes.data + into_owner
        self.arguments.append(region)
        if self.on_argument:
            self.on_argument(region)
        return start + first - low

    def add_other_arrays(self) -> None:
        """Called once the kernel uses a pointer that is in none of its arguments."""
        for array in _living_device_arrays()[: max(MAX_ARRAYS - len(self.arguments), 0)]:
            self.add_argument("a device array", array)

    def explain(self, address: int) -> str:
        """The end of the message about an address that is in no array."""
        return "through a null pointer" if 0 <= address < 2**16 else "which belongs to no array"

    def malloc(self, size: int) -> int:
        """For a kernel's own call. The memory lasts until the launch ends, and not until `free`."""
        if size > self.free_heap_bytes:
            return 0
        self.free_heap_bytes -= size
        return self.add_argument(FROM_MALLOC, device_array(size, np.uint8))

    def free(self, address: int) -> bool:
        """Whether this was an address from `malloc`."""
        region = self.region_at(address)
        if region is None or (region.name, region.record.start) != (FROM_MALLOC, address):
            return False
        self.free_heap_bytes += region.record.size
        region.clear()
        return True

    def arrays(self) -> list[tuple[str, Any]]:
        """The name and the array of each argument."""
        return [(region.name, region.owners[0]) for region in self.arguments]

    def add_variable(self, name: str, space: Space, address: int, data: np.ndarray) -> None:
        """A variable of which there is one copy for all threads."""
        region = self._add(name, address, len(data), space, (data,))
        record, region.allocation = region.record, data
        record.data, record.is_writable = data.ctypes.data, space == Space.GLOBAL

    def add_to_blocks(self, name: str, space: Space, address: int, size: int, lanes: int) -> Any:
        """Give each block a copy of a shared variable, or each lane one of a local variable."""
        record = self._add(name, address, size, space, ()).record
        record.place, record.is_writable = self.block_bytes, True
        if space == Space.LOCAL:
            record.stride = max(size + -size % 16, 16)
        total = lanes * record.stride or size
        self.block_bytes += total + -total % CACHE_LINE
        return record

    def _add(self, name: str, start: int, size: int, space: Space, owners: Any) -> NamedRegion:
        record = Region.new(start=start, size=size, space=space, number=len(self.regions), place=-1)
        if (window := window_of(start)) >= len(self.windows):
            self._old_windows.append(self.windows)  # Native code may still have its address.
            self.windows = np.concatenate([self.windows, np.zeros(window, np.uint64)])
        region = NamedRegion(name, record, owners)
        self.windows[window], self._by_window[window] = ctypes.addressof(record), region
        self.regions.append(region)
        return region

    def region_at(self, address: int) -> NamedRegion | None:
        return self._by_window.get(window_of(address % 2**64))

    def locate(self, address: int) -> tuple[Any, int] | None:
        """The record of the array that holds an address of either kind, and the offset in it."""
        if region := self.region_at(address):
            starts = [(region.record, region.record.start)]
        else:
            starts = [(region.record, region.record.host_address) for region in self.arguments]
        offsets = ((record, address - start) for record, start in starts)
        return next((pair for pair in offsets if 0 <= pair[1] < pair[0].size), None)
