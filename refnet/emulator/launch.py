"""`emulate(kernel)[blocks, threads](*args)`: from Python arguments to lanes that run."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from refnet.emulator import toolchain
from refnet.emulator.cache import cached_ptx
from refnet.emulator.errors import KernelError, prefixed
from refnet.emulator.lanes import Dim3, Lanes, padded
from refnet.emulator.machine import Machine
from refnet.emulator.memory import Memory
from refnet.emulator.parser import parse
from refnet.emulator.profiler import profiles
from refnet.emulator.program import Program
from refnet.emulator.sanitizer import Sanitizer

LANES_AT_ONCE = 2**14  # enough to hide NumPy's overhead, few enough to stay in the CPU's cache

MAX_GRID, MAX_BLOCK, MAX_THREADS = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64), 1024
MAX_SHARED_BYTES = 48 * 1024


def emulate(kernel: Any, *, max_instructions: int | None = 1_000_000) -> "EmulatedKernel":
    """A @cuda.jit kernel that runs on the CPU, on NumPy arrays, in place, with every check on.

    `emulate(kernel)[blocks, threads](*args)` compiles it to PTX as for a GPU and executes that. As
    in Numba, the brackets may go on with a stream, which is ignored, and bytes of shared memory.
    Threads that are still running after `max_instructions` are taken to be in an endless loop.
    """
    if reason := toolchain.obstacle():
        raise RuntimeError(f"emulate() runs compiled kernels, but {reason}")
    if not toolchain.is_kernel(kernel):
        raise TypeError(f"emulate: got {type(kernel).__name__}; expected a @cuda.jit kernel")
    return EmulatedKernel(kernel, checked=True, max_instructions=max_instructions)


class EmulatedKernel:
    def __init__(self, kernel: Any, checked: bool, max_instructions: int | None) -> None:
        self._kernel, self._checked, self._max_instructions = kernel, checked, max_instructions

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError("launch a kernel as kernel[blocks, threads](*args)")
        grid = _dimensions("grid", configuration[0], MAX_GRID)
        block = _dimensions("block", configuration[1], MAX_BLOCK)
        return partial(self._launch, grid, block, configuration[3] if configuration[3:] else 0)

    def _launch(self, grid: Dim3, block: Dim3, shared_bytes: int, *args: Any) -> None:
        function = self._kernel.py_func
        names = _parameter_names(function)
        if len(args) != len(names):
            raise TypeError(
                f"{function.__qualname__} takes {len(names)} arguments, not {len(args)}"
            )
        memory = Memory()
        values = [
            v for name, arg in zip(names, args, strict=True) for v in _marshal(name, arg, memory)
        ]

        with prefixed(f"kernel {function.__qualname__}"):
            signature = tuple(map(toolchain.type_of, args))
            machine = _machine(self._kernel, signature)
            _check_resources(machine.program, math.prod(block), shared_bytes)
            for profile in profiles.get():
                profile._count_launch(self._kernel, signature, shared_bytes)

            parameters = dict(zip(machine.program.parameters, values, strict=True))
            blocks, at_once = range(math.prod(grid)), LANES_AT_ONCE // padded(math.prod(block))
            sanitizer = Sanitizer(len(blocks), memory.arguments) if self._checked else None
            for first in blocks[::at_once]:
                lanes = Lanes(grid, block, blocks[first : first + at_once], memory)
                lanes.registers |= parameters
                lanes.sanitizer, lanes.profiles = sanitizer, profiles.get()
                _declare_variables(machine.program, lanes, shared_bytes)
                if sanitizer:
                    sanitizer.begin(lanes)
                with np.errstate(all="ignore"):
                    machine.run(lanes, self._max_instructions)


@cache
def _machine(kernel: Any, signature: tuple[Any, ...]) -> Machine:
    return Machine(parse(cached_ptx(kernel, signature)))


@cache
def _parameter_names(function: Callable[..., None]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _dimensions(what: str, given: Any, limits: Dim3) -> Dim3:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) for size in sizes):
        raise TypeError(f"the {what} is {given!r}; expected one to three Python ints")
    x, y, z = (*sizes, 1, 1)[:3]
    if not all(1 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise KernelError(f"the {what} is {given}; a GPU takes sizes from 1 up to {limits}")
    return x, y, z


def _check_resources(program: Program, threads: int, dynamic_bytes: int) -> None:
    if threads > (limit := program.max_threads or MAX_THREADS):
        raise KernelError(f"a block of {threads} threads is over the limit of {limit}")
    static_bytes = sum(v.size or 0 for v in program.variables.values() if v.space == "shared")
    if (total := static_bytes + dynamic_bytes) > MAX_SHARED_BYTES:
        raise KernelError(
            f"{total} bytes of shared memory are over the limit of {MAX_SHARED_BYTES}"
        )


def _marshal(name: str, arg: Any, memory: Memory) -> Iterator[np.ndarray]:
    """The PTX parameters that stand for one argument, as Numba lays them out."""
    if isinstance(arg, np.ndarray):
        address = memory.add_argument(repr(name), arg)
        fields = (0, 0, arg.size, arg.itemsize, address, *arg.shape, *arg.strides)
        yield from np.array(fields, np.int64)[:, None]
    elif isinstance(arg, tuple):
        for position, item in enumerate(arg):
            yield from _marshal(f"{name}[{position}]", item, memory)
    elif isinstance(arg, complex | np.complexfloating):
        yield from (np.array([arg.real]), np.array([arg.imag]))
    elif isinstance(arg, bool | np.bool_):
        yield np.array([arg], np.uint8)
    elif isinstance(arg, int | float | np.number):
        yield np.array([arg])
    else:
        raise TypeError(
            f"emulate: argument {name!r} is a {type(arg).__name__}; "
            "expected a NumPy array, a number, or a tuple of those"
        )


def _declare_variables(program: Program, lanes: Lanes, dynamic_bytes: int) -> None:
    lanes.registers["%dynamic_smem_size"] = np.array([dynamic_bytes], np.uint32)
    for slot, (name, variable) in enumerate(program.variables.items(), start=2):
        size = variable.size
        if size is None:  # every dynamic shared array is the same memory
            slot, size = 1, dynamic_bytes
        copies = {"shared": lanes.block_of, "local": lanes.all}
        copy_of_lane = copies.get(variable.space, np.zeros_like(lanes.all))
        python_name = toolchain.variable_of(name)
        label = repr(python_name) if python_name else f"a {variable.space} array"
        address = lanes.memory.set_variable(
            slot, label, variable.space, size, copy_of_lane, variable.initial
        )
        lanes.registers[name] = np.array([address], np.uint64)
