"""The read-only registers that tell a thread who it is. See "Special Registers" in the PTX ISA."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from refnet.emulator.runtime.lanes import WARP, Dim3, Lanes
from refnet.emulator.runtime.memory import RESERVED_SHARED_ADDRESS

Compute = Callable[[Lanes], np.ndarray | int]


def _coordinate(index: np.ndarray, shape: Dim3, axis: int) -> np.ndarray | int:
    return index // math.prod(shape[:axis]) % shape[axis] if shape[axis] > 1 else 0


def _of_axis(axis: int) -> dict[str, Compute]:
    letter = "xyz"[axis]
    return {
        f"%tid.{letter}": lambda lanes: _coordinate(lanes.thread_of, lanes.block, axis),
        f"%ntid.{letter}": lambda lanes: lanes.block[axis],
        f"%ctaid.{letter}": lambda lanes: _coordinate(
            lanes.block_of + lanes.blocks.start, lanes.grid, axis
        ),
        f"%nctaid.{letter}": lambda lanes: lanes.grid[axis],
    }


def _own_bit(lanes: Lanes) -> np.ndarray:
    return 1 << lanes.all % WARP


_FIXED: dict[str, Compute] = _of_axis(0) | _of_axis(1) | _of_axis(2)
_FIXED |= {
    "WARP_SZ": lambda lanes: WARP,
    "%laneid": lambda lanes: lanes.all % WARP,
    "%warpid": lambda lanes: lanes.thread_of // WARP,
    "%nwarpid": lambda lanes: 64,
    "%smid": lambda lanes: 0,
    "%nsmid": lambda lanes: 1,
    "%lanemask_eq": _own_bit,
    "%lanemask_lt": lambda lanes: _own_bit(lanes) - 1,
    "%lanemask_le": lambda lanes: 2 * _own_bit(lanes) - 1,
    "%lanemask_ge": lambda lanes: -_own_bit(lanes),
    "%lanemask_gt": lambda lanes: -2 * _own_bit(lanes),
    "%dynamic_smem_size": lambda lanes: lanes.dynamic_shared_bytes,
    # For cooperative groups, the CUDA driver reserves some shared memory, and passes the address
    # of the grid's barrier in two 32-bit registers.
    "%reserved_smem_offset_1": lambda lanes: RESERVED_SHARED_ADDRESS,
    "%envreg1": lambda lanes: lanes.grid_workspace >> 32,
    "%envreg2": lambda lanes: lanes.grid_workspace,
}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def special_register(name: str) -> Callable[[Lanes], np.ndarray] | None:
    if name in _CLOCKS:  # an instruction takes one cycle here, and one nanosecond
        return lambda lanes: np.array([lanes.instructions], np.uint64)
    return partial(_read, name) if name in _FIXED else None


def _read(name: str, lanes: Lanes) -> np.ndarray:
    if name not in lanes.registers:
        lanes.registers[name] = np.atleast_1d(_FIXED[name](lanes)).astype(np.uint32)
    return lanes.registers[name]
