"""The memory that a kernel sees, with every access checked against the bounds of its array.

Each array sits alone in the middle of a vast window of addresses. However far an index strays, the
address still tells which array was meant.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from refnet.emulator.errors import Fault

VARIABLE_WINDOW = 2**26  # shared memory is addressed with 32 bits
ARGUMENT_WINDOW = 2**48


@dataclass
class Region:
    name: str
    start: int
    size: int  # in bytes
    data: np.ndarray  # the bytes; for shared and local memory, one copy after another
    copy_starts: np.ndarray | None = None  # where each lane's copy starts in `data`
    _views: dict[np.dtype, np.ndarray] = field(default_factory=dict)

    def view(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._views:
            whole = len(self.data) - len(self.data) % dtype.itemsize
            self._views[dtype] = self.data[:whole].view(dtype)
        return self._views[dtype]


class Memory:
    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}

    def add_argument(self, name: str, array: np.ndarray) -> int:
        """Make a NumPy array's own memory addressable, and give its first element's address."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        lowest_first = array[tuple(slice(None, None, -1 if s < 0 else 1) for s in array.strides)]
        corner = lowest_first[(slice(0, 1),) * array.ndim + (...,)].reshape(-1)
        data = as_strided(corner.view(np.uint8), (high - low,), (1,))

        window = (len(self._regions) + 1) * ARGUMENT_WINDOW
        start = window + ARGUMENT_WINDOW // 2 + low % 16  # a misaligned view stays misaligned
        self._regions[window] = Region(name, start, high - low, data)
        return start + array.ctypes.data - low

    def set_variable(
        self, slot: int, name: str, size: int, copy_of_lane: np.ndarray, initial: bytes | None
    ) -> int:
        """Give each lane's block or thread a fresh copy of a variable, and give its address."""
        pitch = size + -size % 16
        if initial is None:  # all bits set is NaN, so reading what nothing wrote tends to show
            data = np.full((int(copy_of_lane.max()) + 1) * pitch, 0xFF, np.uint8)
        else:
            data = np.frombuffer(bytearray(initial.ljust(pitch, b"\0")), np.uint8)
        window = slot * VARIABLE_WINDOW
        start = window + VARIABLE_WINDOW // 2
        self._regions[window] = Region(name, start, size, data, copy_of_lane * pitch)
        return start

    def locate(
        self, addresses: np.ndarray, lanes: np.ndarray, dtype: np.dtype, count: int, verb: str
    ) -> list[tuple[np.ndarray, np.ndarray, slice | np.ndarray]]:
        """Check an access of `count` items in each lane.

        For each array that it touches: that array as `dtype`, the index of each first item in it,
        and which of the lanes are meant.
        """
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
            if not here.all():  # the lanes chose between arrays
                return [
                    (items, index, np.flatnonzero(part)[which])
                    for part in (here, ~here)
                    for items, index, which in self.locate(
                        addresses[part], lanes[part], dtype, count, verb
                    )
                ]
            culprit = np.argmax((offsets < 0) | (offsets + width > region.size))
            at, length = offsets[culprit] // dtype.itemsize, region.size // dtype.itemsize
            what = f"element {at}" if count == 1 else f"elements {at} to {at + count - 1}"
            message = f"{verb} out of bounds: {what} of {region.name}, which has {length}"
            raise Fault(message, lanes[culprit])
        if np.bitwise_or.reduce(addresses) % width:
            message = f"{verb} {width} bytes of {region.name} at a misaligned address"
            raise Fault(message, lanes[np.argmax(addresses % width != 0)])
        if verb != "reads" and not region.data.flags.writeable:
            raise Fault(f"{verb} {region.name}, which is read-only", lanes[0])

        if region.copy_starts is not None:
            offsets = offsets + region.copy_starts[lanes]
        return [(region.view(dtype), offsets >> (dtype.itemsize.bit_length() - 1), slice(None))]
