"""Element-wise kernels. Each thread takes a fragment of neighbouring elements in a vectorised load.

An activation supplies only its formulas, as device functions of single numbers. `apply_forward`
and `apply_backward` compile them into the kernels here, where they are inlined.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import float64, uint64

from refnet._util.dtypes import compute_type
from refnet.cuda.language import (
    DeviceFunction,
    Real,
    Registers,
    cuda,
    device_function,
    load_vector,
    store_vector,
    vec_size_of,
)
from refnet.cuda.runtime.arrays import DeviceArray, empty_like
from refnet.cuda.runtime.executor import Buffer, Kernel
from refnet.cuda.runtime.launch import CACHED_PLANS, Grid, KernelFactory, ceil_div, launch
from refnet.cuda.tuned.device.layout import WARP

MAX_BLOCK_SIZE = 256


def apply_forward(formula: DeviceFunction, x: DeviceArray, *scalars: float) -> DeviceArray:
    """y[i] = formula(x[i], *scalars), evaluated in the compute type."""
    y = empty_like(x)
    real, per_thread, grid, block_size = plan_elementwise(x.shape, x.dtype)
    launch(_forward(real, per_thread, formula), grid, block_size, x, scalars, y, real=real)
    return y


@cache
def _forward(real: Real, per_thread: int, formula: DeviceFunction) -> Kernel:
    def activation_forward_kernel(x: Buffer, scalars: tuple[Real, ...], y: Buffer) -> None:
        my_x = cuda.local.array(per_thread, real)
        load_fragment(my_x, x)
        for k in range(per_thread):
            my_x[k] = formula(my_x[k], *scalars)
        store_fragment(y, my_x)

    return cuda.jit(_named_after(formula, "forward", activation_forward_kernel))


def apply_backward(
    formula: DeviceFunction, dy: DeviceArray, x: DeviceArray, *scalars: float
) -> DeviceArray:
    """dx[i] = formula(dy[i], x[i], *scalars), evaluated in the compute type."""
    dx = empty_like(x)
    real, per_thread, grid, block_size = plan_elementwise(x.shape, x.dtype)
    launch(_backward(real, per_thread, formula), grid, block_size, dy, x, scalars, dx, real=real)
    return dx


@cache
def _backward(real: Real, per_thread: int, formula: DeviceFunction) -> Kernel:
    def activation_backward_kernel(
        dy: Buffer, x: Buffer, scalars: tuple[Real, ...], dx: Buffer
    ) -> None:
        my_dy = cuda.local.array(per_thread, real)
        my_x = cuda.local.array(per_thread, real)
        load_fragment(my_dy, dy)
        load_fragment(my_x, x)
        for k in range(per_thread):
            my_dy[k] = formula(my_dy[k], my_x[k], *scalars)
        store_fragment(dx, my_dy)

    return cuda.jit(_named_after(formula, "backward", activation_backward_kernel))


def _named_after(formula: DeviceFunction, direction: str, function: Any) -> Any:
    """Give each formula's kernel a name of its own, which profiles and error messages show.

    The formulas `tanh` and `tanh_grad` get `tanh_forward_kernel` and `tanh_backward_kernel`.
    """
    operation = formula.__name__.removeprefix("_").removesuffix("_grad")
    function.__name__ = function.__qualname__ = f"{operation}_{direction}_kernel"
    return function


def launch_elementwise(
    factory: KernelFactory, x: DeviceArray, *args: Any, **constants: Any
) -> None:
    """Run `factory(real, per_thread, **constants)` on `(x, *args)`, a thread for each fragment."""
    real, per_thread, grid, block_size = plan_elementwise(x.shape, x.dtype)
    launch(factory(real, per_thread, **constants), grid, block_size, x, *args, real=real)


def launch_each(kernel: Kernel, threads: int, *args: Any, real: type = float64) -> None:
    """Run `kernel` on this many threads, and on the idle ones that fill the last block."""
    launch(kernel, *_grid_for(threads), *args, real=real)


class ElementwisePlan(NamedTuple):
    real: type
    per_thread: int
    grid: Grid
    block_size: int


@lru_cache(CACHED_PLANS)
def plan_elementwise(shape: tuple[int, ...], dtype: np.dtype) -> ElementwisePlan:
    # A fragment fills one 128-bit load. It has at least four elements, because dropout gets its
    # random numbers four at a time.
    per_thread = max(4, 16 // dtype.itemsize)
    threads = ceil_div(math.prod(shape), per_thread)
    return ElementwisePlan(compute_type(dtype).type, per_thread, *_grid_for(threads))


@lru_cache(CACHED_PLANS)
def _grid_for(threads: int) -> tuple[Grid, int]:
    """A grid and a block size, in whole warps, that give at least this many threads."""
    threads = int(threads)
    block_size = min(MAX_BLOCK_SIZE, WARP * ceil_div(max(threads, 1), WARP))
    return (ceil_div(threads, block_size), 1), block_size


@device_function
def thread_index() -> int:
    return cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def fragment_start(values: Registers) -> int:
    """The index in the whole array of this thread's values[0]."""
    return thread_index() * len(values)


@device_function
def load_fragment(values: Registers, x: Buffer) -> None:
    """Vectorised loads, except at the end of the array, where what lies beyond it reads as 0."""
    start = fragment_start(values)
    if start + len(values) <= len(x):
        for k in range(0, len(values), vec_size_of(x)):
            load_vector(values, k, x, start + k, vec_size_of(x))
    else:
        for k in range(len(values)):
            values[k] = 0
            if start + k < len(x):
                values[k] = x[uint64(start + k)]


@device_function
def store_fragment(y: Buffer, values: Registers) -> None:
    start = fragment_start(values)
    if start + len(values) <= len(y):
        for k in range(0, len(values), vec_size_of(y)):
            store_vector(values, k, y, start + k, vec_size_of(y))
    else:
        for k in range(len(values)):
            if start + k < len(y):
                y[uint64(start + k)] = values[k]
