"""Launching a tuned kernel on whichever executor was chosen.

On a GPU a small layer waits for Python, so this path makes as few calls as it can. Whatever depends
only on shapes is worked out beforehand, in a plan that is cached.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.runtime.executor import Kernel

KernelFactory = Callable[..., Kernel]  # takes compile-time constants, and is cached on them
Grid = tuple[int, int]

MAX_GRID = (2**31 - 1, 65_535)
DEFAULT_STREAM = 0
CACHED_PLANS = 1024  # of each kind. There is a limit because shapes can vary without end.
FLOAT32_MAX = float(np.finfo(np.float32).max)


def launch(
    kernel: Kernel, grid: Grid, threads: int, *args: Any, real: type, shared_bytes: int = 0
) -> None:
    """Run `kernel` on a grid of blocks. Arrays arrive flat, and Python floats as `real`."""
    if 0 in grid:
        return  # There is nothing to do, and a GPU would refuse an empty grid.
    if grid[0] > MAX_GRID[0] or grid[1] > MAX_GRID[1]:
        raise ValueError(f"the input needs a grid of {grid} blocks; CUDA allows {MAX_GRID}")
    configuration = (grid, threads, DEFAULT_STREAM, shared_bytes)
    current_executor().launch(kernel, configuration, _kernel_arguments(args, real))


def _kernel_arguments(args: tuple[Any, ...], real: type) -> tuple[Any, ...]:
    converted = []
    for arg in args:
        if isinstance(arg, DeviceArray):
            arg = arg._buffer
        elif isinstance(arg, float):
            # Numba types a Python float as float64, which would promote all that it touches.
            arg = real(arg) if abs(arg) <= FLOAT32_MAX else _overflow_silently(arg, real)
        elif type(arg) is tuple and arg:
            arg = _kernel_arguments(arg, real)
        converted.append(arg)
    return tuple(converted)


def _overflow_silently(value: float, real: type) -> Any:
    with np.errstate(over="ignore"):
        return real(value)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
