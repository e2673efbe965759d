"""The memory that a kernel sees, with every access checked against the bounds of its array.

Each array sits alone in the middle of a vast window of addresses. However far an index strays, the
address still tells which array was meant.
"""

import math
import weakref
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from refnet.emulator.errors import Fault

VARIABLE_WINDOW = 2**24  # shared memory is addressed with 32 bits
ARGUMENT_WINDOW = 2**48

POISON = 0xFF  # all bits set is NaN, so what nothing wrote shows even with the checks off

_unwritten: dict[int, np.ndarray] = {}  # for each living device_array, by id: 1 for each such byte


def device_array(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """As `cuda.device_array`: a kernel that reads an element before it is written is at fault."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(POISON)
    _unwritten[id(array)] = np.ones(array.nbytes, np.uint8)
    weakref.finalize(array, _unwritten.pop, id(array))
    return array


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
            self._views[dtype] = as_items(self.data, dtype)
        return self._views[dtype]

    def element(self, offset: int, itemsize: int) -> str:
        return f"element {offset // (self.itemsize or itemsize)} of {self.name}"


def as_items(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return data[: len(data) - len(data) % dtype.itemsize].view(dtype)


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


class Memory:
    def __init__(self) -> None:
        self.arguments: list[Region] = []
        self._regions: dict[int, Region] = {}

    def add_argument(self, name: str, array: np.ndarray) -> int:
        """Make a NumPy array's own memory addressable, and give its first element's address."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        corner = tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)
        data = as_strided(array[(*corner, ...)].reshape(-1).view(np.uint8), (high - low,), (1,))

        # A GPU's allocations are aligned to 256 bytes, and a view keeps its place in one.
        owner = array.base if isinstance(array.base, np.ndarray) else array
        into_owner = low - byte_bounds(owner)[0]
        unwritten = _unwritten.get(id(owner))
        if unwritten is not None:
            unwritten = unwritten[into_owner:][: high - low]

        window = (len(self.arguments) + 1) * ARGUMENT_WINDOW
        start = window + ARGUMENT_WINDOW // 2 + into_owner % 256
        region = Region(name, "global", start, high - low, data, unwritten, None, array.itemsize)
        self._regions[window] = region
        self.arguments.append(region)
        return start + array.ctypes.data - low

    def set_variable(
        self, slot: int, name: str, space: str, size: int, copy_of_lane: np.ndarray, initial: bytes
    ) -> int:
        """Give each lane's block or thread a fresh copy of a variable, and give its address."""
        pitch = 16 * math.ceil(size / 16)
        if space in ("shared", "local"):
            data = np.full((int(copy_of_lane[-1]) + 1) * pitch, POISON, np.uint8)
        else:
            data = np.frombuffer(initial.ljust(pitch, b"\0"), np.uint8)
        unwritten = np.ones_like(data) if space == "shared" else None
        window = slot * VARIABLE_WINDOW
        start = window + VARIABLE_WINDOW // 2
        region = Region(name, space, start, size, data, unwritten, copy_of_lane * pitch)
        self._regions[window] = region
        return start

    def locate(
        self, verb: str, addresses: np.ndarray, lanes: np.ndarray, dtype: np.dtype, count: int
    ) -> list[Access]:
        """Check each lane's address, and group the lanes by array: nearly always there is one."""
        first = int(addresses[0])
        span = ARGUMENT_WINDOW if first >= ARGUMENT_WINDOW else VARIABLE_WINDOW
        window = first - first % span
        region = self._regions.get(window)
        if region is None:
            raise Fault(f"{verb} address {first:#x}, which belongs to no array", lanes[0])

        width = dtype.itemsize * count
        offsets = addresses - region.start
        # Seen as unsigned, a negative offset is too large as well.
        if int(offsets.view(np.uint64).max()) + width > region.size:
            here = (addresses >= window) & (addresses < window + span)
            if not here.all():
                return [
                    replace(access, which=np.flatnonzero(part)[access.which])
                    for part in (here, ~here)
                    for access in self.locate(verb, addresses[part], lanes[part], dtype, count)
                ]
            culprit = np.argmax((offsets < 0) | (offsets + width > region.size))
            offset = (
                offsets[culprit] if offsets[culprit] < 0 else max(offsets[culprit], region.size)
            )
            length = region.size // (region.itemsize or dtype.itemsize)
            element = region.element(offset, dtype.itemsize)
            raise Fault(f"{verb} out of bounds: {element}, which has {length}", lanes[culprit])
        if np.bitwise_or.reduce(addresses) % width:
            culprit = np.argmax(addresses % width != 0)
            element = region.element(offsets[culprit], dtype.itemsize)
            raise Fault(f"{verb} {width} bytes at {element}, which is misaligned", lanes[culprit])
        if verb != "reads" and not region.data.flags.writeable:
            raise Fault(f"{verb} {region.name}, which is read-only", lanes[0])

        in_data = offsets if region.copy_starts is None else offsets + region.copy_starts[lanes]
        index = (in_data >> (dtype.itemsize.bit_length() - 1)) + _ITEMS[:count]
        return [Access(verb, region, dtype, count, lanes, slice(None), offsets, index)]


_ITEMS = np.arange(4)[:, None]
