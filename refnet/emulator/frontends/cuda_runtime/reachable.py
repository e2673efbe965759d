"""The memory that a launch from C++ can reach. Its pointers go to the kernel as they are."""

import struct
from typing import Any

import numpy as np

from refnet.emulator.frontends.c_arguments import CParameter
from refnet.emulator.frontends.cuda_runtime.state import HEAP_SIZE, process
from refnet.emulator.frontends.device import memory
from refnet.emulator.frontends.device.memory import Allocation
from refnet.emulator.frontends.device.operations import DeviceMemory
from refnet.emulator.machine.state import Space
from refnet.emulator.runtime.memory import FROM_MALLOC

NEAR = 2**12  # bytes. A stray access this close to an array is taken to be meant for it.


class Reachable(DeviceMemory):
    """Any word of an argument may be a pointer. If it only looks like one, no harm is done."""

    def __init__(self, parameters: list[CParameter], values: list[bytes]) -> None:
        super().__init__()
        self._pointers: dict[int, str] = {}  # the names of arguments, by their values
        users: dict[Allocation, list[tuple[CParameter, int]]] = {}
        for parameter, value in zip(parameters, values, strict=True):
            for (word,) in struct.iter_unpack("Q", value[: len(value) // 8 * 8]):
                if parameter.is_pointer:
                    self._pointers.setdefault(word, repr(parameter.name))
                if (allocation := memory.find(word)) and not allocation.freed_at:
                    users.setdefault(allocation, []).append((parameter, word))
        for allocation, pairs in users.items():
            pointee = pairs[0][0].pointee
            itemsize = 0 if pointee is None else pointee.itemsize * pairs[0][0].vector_length
            self.add_allocation(_name_of(allocation, pairs), allocation, itemsize)

    def add_variable(self, name: str, space: Space, address: int, data: np.ndarray) -> None:
        """A __device__ variable has the address of its allocation, as any other pointer does."""
        if space == Space.GLOBAL and (allocation := memory.find(address)):
            self.add_allocation(name, allocation)
            self.arguments[-1].record.is_variable = True
        else:
            super().add_variable(name, space, address, data)

    def explain(self, address: int) -> str:
        if 0 <= address < 2**16:
            return super().explain(address)
        if (allocation := memory.find(address)) and allocation.freed_at:
            return f"in {allocation}, which was freed at {allocation.freed_at}"
        start = max((pointer for pointer in self._pointers if pointer <= address), default=0)
        if start and address - start < memory.MARGIN and not memory.find(start):
            return (
                f"through {self._pointers[start]}, which is a host pointer. A kernel needs memory "
                "from cudaMalloc, cudaMallocManaged or cudaMallocHost, or a tensor on the GPU"
            )
        # PyTorch's tensors have no margins, and may lie close together.
        for region in sorted(self.arguments, key=lambda r: _distance(address, r.record)):
            if _distance(address, record := region.record) <= NEAR:
                itemsize = record.itemsize or 1
                unit = "element" if record.itemsize else "byte"
                return (
                    f"out of bounds: {unit} {(address - record.host_address) // itemsize} of "
                    f"{region.name}, which has {record.size // itemsize}"
                )
        return "which belongs to no allocation. It may be a host pointer, or far out of bounds"

    def leave_open_to_the_host(self) -> None:
        """For a kernel that is written to share pinned or managed memory with a running host."""
        self.touched = [
            (name, verb, ranges)
            for name, verb, ranges in self.touched or ()
            if (owner := memory.holding(int(ranges[0, 0]))) and owner.kind is memory.Kind.DEVICE
        ]

    def malloc(self, size: int) -> int:
        """As on a GPU, the memory outlasts the launch."""
        if process.heap_bytes + size > process.limits[HEAP_SIZE]:
            return 0
        allocation = memory.allocate(max(size, 1), isolated=True)
        allocation.name = FROM_MALLOC
        process.heap_bytes += allocation.size
        self.add_allocation(FROM_MALLOC, allocation)
        return allocation.address

    def free(self, address: int) -> bool:
        allocation = memory.find(address)
        if allocation is None or allocation.freed_at or allocation.address != address:
            return False
        if allocation.name != FROM_MALLOC:
            return False
        process.heap_bytes -= allocation.size
        for region in self.arguments:
            if region.record.host_address == address:
                region.clear()
        memory.free(allocation)
        return True


def _distance(address: int, record: Any) -> int:
    return max(record.host_address - address, address - record.host_address - record.size)


def _name_of(allocation: Allocation, users: list[tuple[CParameter, int]]) -> str:
    """Messages count elements from the allocation's start, where an argument may not point."""
    names = " and ".join(dict.fromkeys(repr(parameter.name) for parameter, _ in users))
    is_whole = all(p.is_pointer and word == allocation.address for p, word in users)
    return names if is_whole else f"the allocation behind {names}"
