"""What the device says of itself."""

from refnet.compiler.architectures import DEFAULT_SHARED_BYTES, architecture
from refnet.emulator.native.types import WARP
from refnet.emulator.runtime.limits import MAX_BLOCK, MAX_GRID, MAX_THREADS

MULTIPROCESSORS = 16  # Programs size their grids by it, and a small grid is quick to emulate.
THREADS_PER_MULTIPROCESSOR, BLOCKS_PER_MULTIPROCESSOR = 1024, 16  # the least of any architecture


def name() -> str:
    return f"refnet's emulator of {architecture()}, on the CPU"


def attributes() -> dict[str, int]:
    """By their names in CUDA's driver API. One that only hardware has, such as a cache, is 0."""
    (major, minor), shared_bytes = architecture()
    return {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MAX_THREADS_PER_BLOCK": MAX_THREADS,
        **{f"MAX_BLOCK_DIM_{axis}": size for axis, size in zip("XYZ", MAX_BLOCK, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": size for axis, size in zip("XYZ", MAX_GRID, strict=True)},
        "WARP_SIZE": WARP,
        "MAX_SHARED_MEMORY_PER_BLOCK": DEFAULT_SHARED_BYTES,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_bytes,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared_bytes,
        "TOTAL_CONSTANT_MEMORY": 2**16,
        "MAX_PITCH": 2**31 - 1,
        "MAX_REGISTERS_PER_BLOCK": 2**16,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 2**16,
        "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
        "MAX_THREADS_PER_MULTIPROCESSOR": THREADS_PER_MULTIPROCESSOR,
        "MAX_THREADS_PER_MULTI_PROCESSOR": THREADS_PER_MULTIPROCESSOR,  # in Numba's built-in target
        "MAX_BLOCKS_PER_MULTIPROCESSOR": BLOCKS_PER_MULTIPROCESSOR,
        "CLOCK_RATE": 10**6,  # in kHz. To a kernel's clock(), an instruction takes a nanosecond.
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 1,
        "ASYNC_ENGINE_COUNT": 2,
        "GPU_OVERLAP": 1,
        "CONCURRENT_KERNELS": 1,
        "STREAM_PRIORITIES_SUPPORTED": 1,
        "CAN_MAP_HOST_MEMORY": 1,
        "HOST_REGISTER_SUPPORTED": 1,
        "UNIFIED_ADDRESSING": 1,
        "MANAGED_MEMORY": 1,
        "CONCURRENT_MANAGED_ACCESS": 1,
        "MEMORY_POOLS_SUPPORTED": 1,
        "COOPERATIVE_LAUNCH": 1,
    }


def resident_blocks(threads: int, shared_bytes: int) -> int:
    """How many blocks fit on one multiprocessor, for programs that ask about occupancy."""
    by_memory = architecture().max_shared_bytes // max(shared_bytes, 1)
    return min(THREADS_PER_MULTIPROCESSOR // threads, by_memory, BLOCKS_PER_MULTIPROCESSOR)
