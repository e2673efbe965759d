"""The device's memory. It is the host's, so a device pointer is an ordinary address."""

import bisect
import ctypes
from collections import deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from refnet.emulator.frontends.device import pages
from refnet.emulator.frontends.device.places import Place, here
from refnet.emulator.runtime.memory import device_array, written_bytes

CAPACITY = 8 * 2**30
MARGIN = 2**26  # the unused addresses on either side of an isolated allocation
QUARANTINE = 4096  # how many isolated allocations keep their addresses after they are freed


class Kind(Enum):
    DEVICE = "device memory"
    MANAGED = "managed memory"
    PINNED = "pinned memory"
    REGISTERED = "registered memory"  # the program's own, which it has pinned


@dataclass(eq=False)
class Allocation:
    """An *isolated* allocation is for a program that handles raw pointers, as C++ does.

    Its address has a margin on either side, so a pointer that strays still tells which allocation
    was meant. Its addresses are not used again soon, so a dangling pointer does too. If it is
    device memory, the bytes lie elsewhere, and the host cannot touch them through the pointer.
    """

    kind: Kind
    data: np.ndarray  # its bytes, until it is freed
    address: int  # as the program knows it
    size: int
    margin: int = 0
    name: str = ""  # for messages, if it has a better one than the place that allocated it
    allocated_at: Place = field(default_factory=here)
    freed_at: Place | None = None

    def __str__(self) -> str:
        return self.name or f"the {self.kind.value} from {self.allocated_at}"

    @property
    def reach(self) -> range:
        return range(self.address - self.margin, self.address + self.size + self.margin)


# An allocation is listed under the start of its reach, and under the start of its bytes. Python's
# garbage collector may free one at any moment, so whatever goes through these takes a copy first.
_allocations: dict[int, Allocation] = {}
_starts: list[int] = []  # the same keys, in order
_quarantine: deque[Allocation] = deque()
_used: dict[Allocation, int] = {}  # the bytes that each takes of the device's capacity


def allocate(size: int, kind: Kind = Kind.DEVICE, *, isolated: bool = False) -> Allocation:
    """Only kernels and copies write device memory, so the sanitizer knows what is unwritten."""
    is_on_device = kind in (Kind.DEVICE, Kind.MANAGED)
    if is_on_device and size > (free := free_bytes()):
        raise MemoryError(f"{size:,} bytes were asked for, and the emulator has {free:,} free")
    if kind is Kind.DEVICE:
        allocation = adopt(device_array(size, np.uint8), kind, isolated=isolated)
    elif isolated:
        address = pages.reserve(size + 2 * MARGIN) + MARGIN
        pages.protect(address, size, pages.Protection.READ_WRITE)
        allocation = _add(Allocation(kind, host_bytes(address, size), address, size, MARGIN))
    else:  # It gets whole pages to itself, so that they can be protected.
        room = np.zeros(size + 2 * pages.SIZE, np.uint8)
        start = -room.ctypes.data % pages.SIZE
        allocation = adopt(np.frombuffer(room.data[start : start + size], np.uint8), kind)
    if is_on_device:
        _used[allocation] = size
    return allocation


def adopt(data: np.ndarray, kind: Kind, *, isolated: bool = False) -> Allocation:
    """Make an allocation of bytes that exist already."""
    if isolated:
        address = pages.reserve(len(data) + 2 * MARGIN) + MARGIN
        return _add(Allocation(kind, data, address, len(data), MARGIN))
    return _add(Allocation(kind, data, data.ctypes.data, len(data)))


def _add(allocation: Allocation) -> Allocation:
    for start in {allocation.reach.start, allocation.data.ctypes.data}:
        if start not in _allocations:
            bisect.insort(_starts, start)
        _allocations[start] = allocation
    return allocation


def _unlist(start: int, allocation: Allocation) -> None:
    if _allocations.get(start) is allocation:
        del _allocations[start]
        _starts.remove(start)


def free(allocation: Allocation) -> None:
    """This takes no lock, so a finalizer may call it."""
    _used.pop(allocation, None)
    _unlist(allocation.data.ctypes.data, allocation)
    allocation.freed_at = here()
    if allocation.margin:
        allocation.data = np.empty(0, np.uint8)
        pages.reserve(allocation.size, at=allocation.address)
        _quarantine.append(allocation)
        if len(_quarantine) > QUARANTINE:
            oldest = _quarantine.popleft()
            _unlist(oldest.reach.start, oldest)
            pages.release(oldest.reach.start, len(oldest.reach))


def living() -> list[Allocation]:
    return [a for a in dict.fromkeys(_allocations.copy().values()) if not a.freed_at]


def free_bytes() -> int:
    return CAPACITY - sum(_used.copy().values())


def _listed_before(address: int) -> Allocation | None:
    if address not in _allocations and (starts := _starts.copy()):
        address = starts[bisect.bisect(starts, address) - 1]
    return _allocations.get(address)


def find(address: int) -> Allocation | None:
    """The allocation that a pointer of the program's leads to, or strays from. It may be freed."""
    allocation = _listed_before(address)
    return allocation if allocation and address in allocation.reach else None


def holding(address: int) -> Allocation | None:
    """The allocation whose `data` has the byte at this address."""
    allocation = _listed_before(address)
    is_inside = allocation and 0 <= address - allocation.data.ctypes.data < len(allocation.data)
    return allocation if is_inside else None


def host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address)), np.uint8)


def require(address: int) -> Allocation:
    if (allocation := find(address)) is None:
        raise ValueError(f"the address {address:#x} is not in the memory of the emulated device")
    return allocation


def device_bytes(address: int, size: int | None = None) -> np.ndarray:
    """`size` bytes, or all that are left in the allocation."""
    allocation = require(address)
    offset = address - allocation.address
    if size is not None and offset + size > allocation.size:
        raise ValueError(
            f"{size} bytes at offset {offset} leave an allocation of {allocation.size}"
        )
    return allocation.data[offset:][:size]


def written_marks(part: Any) -> np.ndarray | None:
    """For a view of an allocation's bytes, the like view of the marks of which are written."""
    marks, _ = written_bytes.get(id(part.base), (None, None))
    if marks is None:
        return None
    offset = part.ctypes.data - part.base.ctypes.data
    return np.ndarray(part.shape, np.uint8, marks, offset, part.strides)


def as_numpy(array: Any) -> np.ndarray:
    """The memory of an array that has the CUDA Array Interface."""
    interface = array.__cuda_array_interface__
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    if 0 in shape:
        return np.empty(shape, dtype)
    allocation = require(address := interface["data"][0])
    # Numba's interface takes a stride of 0 to be contiguous, so its arrays are asked directly.
    strides = array.strides if hasattr(array, "gpu_data") else interface.get("strides")
    return np.ndarray(shape, dtype, allocation.data, address - allocation.address, strides)
