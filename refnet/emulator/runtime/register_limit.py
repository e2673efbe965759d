"""Refusing a block that needs more registers than a GPU has.

PTX has as many registers as it likes, so only the assembler can tell how many a thread really gets.
The rules of allocation are those of `cudaOccMaxBlocksPerSMRegsLimit` in CUDA's cuda_occupancy.h,
and are the same for all our architectures.
"""

from refnet.compiler.architectures import MAX_REGISTERS, Architecture
from refnet.emulator.errors import KernelError
from refnet.emulator.tools.bound.occupancy import (
    REGISTER_UNIT,
    Assembler,
    known_resources,
    round_up,
)

MAX_REGISTERS_PER_THREAD = 255
THREAD_UNIT = 128  # Warps are counted in fours, one for each partition of a multiprocessor.


def check_registers(
    assembler: Assembler | None, threads: int, launch_bounds: int | None, arch: Architecture
) -> None:
    """Raise a KernelError if a block of `threads` is known to need too many registers."""
    # Given launch bounds, the assembler itself keeps to as many registers as will fit.
    if assembler is None or launch_bounds:
        return
    if _allocated(MAX_REGISTERS_PER_THREAD, threads) <= MAX_REGISTERS:
        return
    needs = known_resources(assembler, arch.cc)
    if needs is None or (needed := _allocated(needs.registers, threads)) <= MAX_REGISTERS:
        return
    registers = needs.registers
    most_registers = _round_down(MAX_REGISTERS // round_up(threads, THREAD_UNIT), REGISTER_UNIT)
    raise KernelError(
        f"a block of {threads} threads with {registers} registers each takes {needed:,} registers "
        f"as {arch} allocates them, which is over the limit of {MAX_REGISTERS:,}. A GPU "
        'refuses it with "too many resources requested for launch". '
        f"Launch at most {most_threads(registers)} threads in a block, or hold the kernel to "
        f"{most_registers} registers: with __launch_bounds__({threads}) in CUDA C++, "
        f"max_registers={most_registers} in Numba, maxnreg={most_registers} in Triton, or "
        f".maxnreg {most_registers} in PTX"
    )


def most_threads(registers: int) -> int:
    """In a block, if each needs so many registers."""
    return _round_down(MAX_REGISTERS // round_up(max(registers, 1), REGISTER_UNIT), THREAD_UNIT)


def _allocated(registers_per_thread: int, threads: int) -> int:
    return round_up(registers_per_thread, REGISTER_UNIT) * round_up(threads, THREAD_UNIT)


def _round_down(count: int, unit: int) -> int:
    return count // unit * unit
