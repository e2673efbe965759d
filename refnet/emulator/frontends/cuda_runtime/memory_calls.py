"""The calls that allocate, copy and fill memory."""

from ctypes import c_uint64
from enum import Enum, auto

import numpy as np

from refnet.emulator.frontends.cuda_runtime import modules
from refnet.emulator.frontends.cuda_runtime.arguments import Int, stream_of
from refnet.emulator.frontends.cuda_runtime.errors import Mistake, Refusal
from refnet.emulator.frontends.cuda_runtime.state import process
from refnet.emulator.frontends.device import memory, operations
from refnet.emulator.frontends.device.memory import Allocation, Kind
from refnet.emulator.frontends.device.ranges import Strided
from refnet.emulator.frontends.device.streams import Stream
from refnet.emulator.machine.state import Verb

PITCH_ALIGNMENT = 512


class Side(Enum):
    HOST = auto()
    DEVICE = auto()
    EITHER = auto()


# For each cudaMemcpyKind in order: its name, and where it says that the source and the target are.
_DIRECTIONS = (
    ("cudaMemcpyHostToHost", Side.HOST, Side.HOST),
    ("cudaMemcpyHostToDevice", Side.HOST, Side.DEVICE),
    ("cudaMemcpyDeviceToHost", Side.DEVICE, Side.HOST),
    ("cudaMemcpyDeviceToDevice", Side.DEVICE, Side.DEVICE),
    ("cudaMemcpyDefault", Side.EITHER, Side.EITHER),
)
_MEMORY_TYPES = {Kind.PINNED: 1, Kind.REGISTERED: 1, Kind.DEVICE: 2, Kind.MANAGED: 3}
_FREED_BY = {
    Kind.DEVICE: "cudaFree",
    Kind.MANAGED: "cudaFree",
    Kind.PINNED: "cudaFreeHost",
    Kind.REGISTERED: "cudaHostUnregister",
}

# Allocating


def _allocate(size: int, kind: Kind) -> int:
    """An extension's memory is not isolated, since PyTorch's operators may have to read it."""
    try:
        return memory.allocate(size, kind, isolated=process.is_program).address if size else 0
    except MemoryError:
        raise Refusal("MemoryAllocation") from None


def cudaMalloc(pointer: c_uint64, size: int) -> None:
    pointer.value = _allocate(size, Kind.DEVICE)


def cudaMallocManaged(pointer: c_uint64, size: int) -> None:
    pointer.value = _allocate(size, Kind.MANAGED)


def cudaMallocHost(pointer: c_uint64, size: int) -> None:
    pointer.value = _allocate(size, Kind.PINNED)


def cudaMallocPitch(pointer: c_uint64, pitch: c_uint64, width: int, height: int) -> None:
    pitch.value = width + -width % PITCH_ALIGNMENT
    cudaMalloc(pointer, pitch.value * height)


def cudaMallocAsync(pointer: c_uint64, size: int, stream: Stream) -> None:
    """Until the stream gets here, no other stream may use the memory."""
    cudaMalloc(pointer, size)
    if size:
        _use_all_of(memory.require(pointer.value), "cudaMallocAsync", stream)


def cudaMallocFromPoolAsync(pointer: c_uint64, size: int, pool: int, stream: Stream) -> None:
    cudaMallocAsync(pointer, size, stream)


def _use_all_of(allocation: Allocation, name: str, stream: Stream) -> None:
    operations.enqueue(name, stream, [("", Verb.WRITES, Strided.of(allocation.data))])


cudaHostAlloc = cudaMallocHost


def cudaDeviceGetDefaultMemPool(pool: c_uint64) -> None:
    pool.value = 1


cudaDeviceGetMemPool = cudaDeviceGetDefaultMemPool


def cudaHostRegister(address: int, size: int) -> None:
    if not address or not size:
        raise Refusal("InvalidValue")
    if memory.find(address) or memory.find(address + size - 1):
        raise Refusal("HostMemoryAlreadyRegistered")
    memory.adopt(memory.host_bytes(address, size), Kind.REGISTERED)


def cudaHostGetDevicePointer(pointer: c_uint64, address: int) -> None:
    if refnetMemoryType(address) not in (_MEMORY_TYPES[Kind.PINNED], _MEMORY_TYPES[Kind.MANAGED]):
        raise Refusal("InvalidValue")
    pointer.value = address


def refnetMemoryType(address: int) -> int:
    """A cudaMemoryType, which is 0 for memory that the runtime does not know."""
    allocation = memory.find(address)
    if allocation is None or allocation.freed_at:
        return 0
    return _MEMORY_TYPES[allocation.kind] if address - allocation.address < allocation.size else 0


def cudaMemGetInfo(free: c_uint64, total: c_uint64) -> None:
    free.value, total.value = memory.free_bytes(), memory.CAPACITY


# Freeing


def _to_be_freed(address: int, call: str) -> Allocation:
    allocation = memory.find(address)
    if allocation is None:
        raise Mistake(f"is given {address:#x}, which is not memory that CUDA allocated")
    if allocation.freed_at:
        raise Mistake(f"is given {allocation}, which was already freed at {allocation.freed_at}")
    if offset := address - allocation.address:
        raise Mistake(f"is given byte {offset} of {allocation}, and not its start")
    if call != (right_call := _FREED_BY[allocation.kind]):
        raise Mistake(f"is given {allocation}, which needs {right_call}")
    if allocation.name:
        raise Mistake(f"is given {allocation}, which is not the host's to free")
    return allocation


def _free(address: int, call: str) -> None:
    """A GPU finishes all its work first."""
    if address:
        allocation = _to_be_freed(address, call)
        operations.synchronize()
        memory.free(allocation)


def cudaFree(address: int) -> None:
    _free(address, "cudaFree")


def cudaFreeHost(address: int) -> None:
    _free(address, "cudaFreeHost")


def cudaHostUnregister(address: int) -> None:
    _free(address, "cudaHostUnregister")


def cudaFreeAsync(address: int, stream: Stream) -> None:
    """This does not wait, so it races with any other stream that still uses the memory."""
    if address:
        allocation = _to_be_freed(address, "cudaFree")
        with operations.on_device():
            _use_all_of(allocation, "cudaFreeAsync", stream)
            memory.free(allocation)


# Copying and filling. A plain copy is one of a single row.


def _check(role: str, address: int, size: int, side: Side, direction: str) -> None:
    if not address:
        raise Mistake(f"has a null pointer as its {role}")
    allocation = memory.find(address)
    if allocation is None:
        if side is Side.DEVICE:
            raise Mistake(f"has a host pointer as its {role}, where {direction} needs a device's")
        return
    if allocation.freed_at:
        raise Mistake(f"has {allocation} as its {role}, which was freed at {allocation.freed_at}")
    if side is Side.HOST and allocation.kind is Kind.DEVICE:
        raise Mistake(f"has a device pointer as its {role}, where {direction} needs a host's")
    if (offset := address - allocation.address) < 0 or offset + size > allocation.size:
        raise Mistake(
            f"{'reads' if role == 'source' else 'writes'} out of bounds: {size} bytes at offset "
            f"{offset} of {allocation}, which has {allocation.size}"
        )


def _rows(address: int, pitch: int, width: int, height: int) -> np.ndarray:
    if allocation := memory.find(address):
        data, offset = allocation.data, address - allocation.address
    else:
        data, offset = memory.host_bytes(address, _extent(pitch, width, height)), 0
    return np.ndarray((height, width), np.uint8, data, offset, (pitch, 1))


def _extent(pitch: int, width: int, height: int) -> int:
    if pitch < width:
        raise Mistake(
            f"has rows of {width} bytes, and a pitch of only {pitch}", "InvalidPitchValue"
        )
    return pitch * (height - 1) + width


def _copy(
    target: tuple[int, int],
    source: tuple[int, int],
    width: int,
    height: int,
    kind: int,
    stream: Stream | None = None,
) -> None:
    """The target and the source are each an address and a pitch. A stream makes it asynchronous."""
    if kind not in range(len(_DIRECTIONS)):
        raise Mistake(f"is given {kind} as its cudaMemcpyKind", "InvalidMemcpyDirection")
    if not width or not height:
        return
    direction, source_side, target_side = _DIRECTIONS[kind]
    _check("target", target[0], _extent(target[1], width, height), target_side, direction)
    _check("source", source[0], _extent(source[1], width, height), source_side, direction)
    to, from_ = _rows(*target, width, height), _rows(*source, width, height)
    operations.copy(to, from_, stream or stream_of(), is_async=stream is not None)


def cudaMemcpy(target: int, source: int, size: int, kind: Int) -> None:
    _copy((target, size), (source, size), size, 1, kind)


def cudaMemcpyAsync(target: int, source: int, size: int, kind: Int, stream: Stream) -> None:
    _copy((target, size), (source, size), size, 1, kind, stream)


def cudaMemcpy2D(
    target: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int
) -> None:
    _copy((target, to_pitch), (source, pitch), width, height, kind)


def cudaMemcpy2DAsync(
    target: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    height: int,
    kind: Int,
    stream: Stream,
) -> None:
    _copy((target, to_pitch), (source, pitch), width, height, kind, stream)


def _fill(
    target: int, pitch: int, byte: int, width: int, height: int, stream: Stream | None = None
) -> None:
    if width and height:
        _check("target", target, _extent(pitch, width, height), Side.DEVICE, "it")
        rows = _rows(target, pitch, width, height)
        operations.fill(rows, byte % 256, stream or stream_of(), is_async=stream is not None)


def cudaMemset(target: int, byte: Int, size: int) -> None:
    _fill(target, size, byte, size, 1)


def cudaMemsetAsync(target: int, byte: Int, size: int, stream: Stream) -> None:
    _fill(target, size, byte, size, 1, stream)


def cudaMemset2D(target: int, pitch: int, byte: Int, width: int, height: int) -> None:
    _fill(target, pitch, byte, width, height)


def cudaMemset2DAsync(
    target: int, pitch: int, byte: Int, width: int, height: int, stream: Stream
) -> None:
    _fill(target, pitch, byte, width, height, stream)


# A symbol is the address of the host's placeholder for a __device__ or __constant__ variable.


def cudaGetSymbolAddress(pointer: c_uint64, symbol: int) -> None:
    pointer.value = modules.variable_of(symbol).address


def cudaGetSymbolSize(size: c_uint64, symbol: int) -> None:
    size.value = modules.variable_of(symbol).size


def cudaMemcpyToSymbol(symbol: int, source: int, size: int, offset: int, kind: Int) -> None:
    cudaMemcpy(modules.variable_of(symbol).address + offset, source, size, kind)


def cudaMemcpyFromSymbol(target: int, symbol: int, size: int, offset: int, kind: Int) -> None:
    cudaMemcpy(target, modules.variable_of(symbol).address + offset, size, kind)


def cudaMemcpyToSymbolAsync(
    symbol: int, source: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    cudaMemcpyAsync(modules.variable_of(symbol).address + offset, source, size, kind, stream)


def cudaMemcpyFromSymbolAsync(
    target: int, symbol: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    cudaMemcpyAsync(target, modules.variable_of(symbol).address + offset, size, kind, stream)
