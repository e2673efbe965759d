"""The state of many threads at once. Each thread is a lane of a NumPy array."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.ptx.program import Instruction
from refnet.emulator.ptx.source_lines import describe
from refnet.emulator.runtime.memory import Memory

if TYPE_CHECKING:
    from refnet.emulator.tools.profiler import Profile
    from refnet.emulator.tools.sanitizer import Sanitizer

Dim3 = tuple[int, int, int]

WARP = 32


class Lanes:
    """The threads of some blocks, each block padded to whole warps.

    A register holds an array with a value for each lane, or with one value that all lanes share.
    Those arrays are replaced, never changed, so registers may share one.
    """

    def __init__(self, grid: Dim3, block: Dim3, blocks: range, memory: Memory) -> None:
        threads = math.prod(block)
        self.grid, self.block, self.blocks = grid, block, blocks
        self.per_block = padded(threads)
        self.first_thread = blocks.start * self.per_block  # lane 0's number in the whole launch
        self.all = np.arange(len(blocks) * self.per_block)
        self.block_of, self.thread_of = np.divmod(self.all, self.per_block)
        self.alive = self.thread_of < threads
        self.memory = memory
        self.instructions = 0  # executed so far
        self.is_stalled = False  # whether memory is unchanged since all lanes were last spinning
        self.dynamic_shared_bytes = 0
        self.grid_workspace = 0  # the address at which cooperative groups keep the grid's barrier
        self.sanitizer: Sanitizer | None = None
        self.profiles: Sequence[Profile] = ()
        self.registers: dict[str, np.ndarray] = {}

        # Which lanes are running, as a mask and as indices, and whether others wait their turn.
        self.mask, self.running, self.diverged = self.alive, np.flatnonzero(self.alive), False

    def run_only(self, mask: np.ndarray, diverged: bool) -> None:
        if mask is not self.mask:
            self.mask, self.running = mask, np.flatnonzero(mask)
        self.diverged = diverged

    def read(self, register: str, dtype: np.dtype) -> np.ndarray:
        value = self.registers.get(register)
        if value is None:  # compiled code may copy an undefined value, which it then never uses
            return np.zeros(1, dtype)
        if value.dtype is dtype:
            return value
        if value.itemsize == dtype.itemsize:
            return value.view(dtype)
        # A store or a conversion may take the low bits of a wider register.
        return value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, register: str, value: np.ndarray) -> None:
        """Set a register in the running lanes, from a value for every lane or one for all."""
        if self.diverged and register in self.registers:
            value = np.where(self.mask, value, self.read(register, value.dtype))
        self.registers[register] = value

    def of_all(self, value: np.ndarray) -> np.ndarray:
        return value if len(value) == len(self.all) else value.repeat(len(self.all))

    def of_running(self, value: np.ndarray) -> np.ndarray:
        if len(value) == 1:
            return value.repeat(len(self.running))
        return value if len(self.running) == len(value) else value[self.running]

    def scatter(self, value: np.ndarray) -> np.ndarray:
        """The inverse of `of_running`, with zeros for the other lanes."""
        if len(value) == len(self.all):
            return value
        whole = np.zeros(len(self.all), value.dtype)
        whole[self.running] = value
        return whole

    def describe(self, lane: int) -> str:
        """A lane's block and thread. Negative lanes are those of earlier blocks."""
        block, thread = divmod(int(lane) + self.first_thread, self.per_block)
        return f"block {_coordinates(block, self.grid)}, thread {_coordinates(thread, self.block)}"

    def error(self, instruction: Instruction, lane: int, message: str) -> KernelError:
        return KernelError(f"{describe(instruction.origin)}: {self.describe(lane)} {message}")

    def in_any_of_block(self, mask: np.ndarray) -> np.ndarray:
        """For each lane, whether the mask holds for any lane of its thread block."""
        return mask.reshape(-1, self.per_block).any(axis=1).repeat(self.per_block)


def _coordinates(index: int, shape: Dim3) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, shape, order="F")))


def lane_bits(mask: np.ndarray) -> np.ndarray:
    """For each lane, its warp's part of the mask as a 32-bit word."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def padded(threads: int) -> int:
    return threads + -threads % WARP
