"""Launching a kernel on whichever executor was chosen."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.drivers import driver

Kernel = Any
KernelFactory = Callable[..., Kernel]  # takes compile-time constants, and is cached on them

MAX_GRID = (2**31 - 1, 65_535)
DEFAULT_STREAM = 0


def launch(
    kernel: Kernel,
    grid: tuple[int, int],
    threads: int,
    *args: Any,
    real: type,
    shared_bytes: int = 0,
) -> None:
    """Run `kernel` on a grid of blocks. Arrays arrive flat, and Python floats as `real`."""
    if 0 in grid:
        return  # nothing to do, and a GPU would refuse
    if grid[0] > MAX_GRID[0] or grid[1] > MAX_GRID[1]:
        raise ValueError(f"the input needs a grid of {grid} blocks; CUDA allows {MAX_GRID}")
    with np.errstate(over="ignore"):
        arguments = _as_argument(args, real)
    driver().launch(kernel, (grid, threads, DEFAULT_STREAM, shared_bytes), arguments)


def _as_argument(arg: Any, real: type) -> Any:
    if isinstance(arg, DeviceArray):
        return arg._buffer
    if type(arg) is tuple:
        return tuple(_as_argument(item, real) for item in arg)
    # Numba takes a Python float for float64, which would spread to all that it touches.
    return real(arg) if isinstance(arg, float) else arg


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
