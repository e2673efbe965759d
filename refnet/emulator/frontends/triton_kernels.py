"""Triton's kernels: Triton compiles one as it would for a GPU, and the emulator runs the PTX."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from refnet._util.tracebacks import hide_own_frames
from refnet.compiler.architectures import Architecture
from refnet.compiler.availability import emulator_is_installed
from refnet.emulator.errors import KernelError, prefixed
from refnet.emulator.frontends.device import operations, properties
from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.frontends.titles import title_of
from refnet.emulator.frontends.torch_device import streams
from refnet.emulator.frontends.torch_device.current import current_stream
from refnet.emulator.frontends.triton_tuning.checks import Tuning
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.parser import parse
from refnet.emulator.runtime.launch import CompiledKernel, Options, execute
from refnet.emulator.runtime.limits import Dim3
from refnet.emulator.runtime.memory import MAX_ARRAYS, Memory


def is_kernel(kernel: Any) -> bool:
    """Whether this is a @triton.jit function, perhaps under @triton.autotune or its like."""
    triton = sys.modules.get("triton")
    return triton is not None and isinstance(kernel, triton.KernelInterface)


def launch(kernel: Any, options: Options, grid: Any, /, *args: Any, **keywords: Any) -> Any:
    """Gives Triton's compiled kernel, as a real launch does."""
    from triton import OutOfResources

    with emulating(options):
        try:
            return kernel[grid](*args, **keywords)
        except OutOfResources as error:
            while not hasattr(kernel, "__name__"):
                kernel = kernel.fn
            raise KernelError(f"kernel {kernel.__name__}: on {options.arch}, {error}") from None


def emulating(options: Options) -> AbstractContextManager[None]:
    """Inside the block, this thread's launches of Triton kernels go to the emulator."""
    from refnet.compiler.triton import patches

    return patches.active(_driver(options))


def install(options: Options) -> None:
    """From now on every launch of a Triton kernel goes to the emulator, in every thread."""
    from refnet.compiler.triton import patches

    patches.set_active(_driver(options))


def turn_interpreter_off() -> None:
    """A program that finds no GPU may set TRITON_INTERPRET, which is read as Triton is imported."""
    sys.modules["triton.knobs"].runtime.interpret = False


def _driver(options: Options) -> Any:
    from refnet.compiler.triton.driver import Driver

    launch = partial(_execute, options)
    tune = partial(Tuning, options.every_config)
    device = options.arch, properties.MULTIPROCESSORS, streams
    return Driver(*device, _pointer, launch, tune, options.every_config)


@dataclass
class _Pointer:
    """An array as Triton's compiler sees it: a type, and an address whose alignment matters."""

    array: np.ndarray
    dtype: Any

    def data_ptr(self) -> int:
        return Memory().add_argument("", self.array)


def _pointer(name: str, value: Any) -> _Pointer | None:
    array = host_array(name, value)
    return None if array is None else _Pointer(array, array.dtype)


@hide_own_frames
def _execute(options: Options, compiled: Any, grid: Dim3, args: tuple[Any, ...]) -> None:
    from refnet.compiler.triton.arguments import parameters

    memory = _Reachable() if emulator_is_installed.is_set() else Memory()
    values = [_marshal(*parameter, memory) for parameter in parameters(compiled, args)]
    if 0 not in grid:  # Triton skips an empty launch, which CUDA would refuse
        configuration = grid, compiled.metadata.num_warps * WARP, 0, compiled.metadata.shared
        kernel = _parsed(compiled, options.arch)
        with (
            operations.launching(kernel.name, current_stream(), memory)
            if isinstance(memory, _Reachable)
            else nullcontext()
        ):
            execute(kernel, configuration, values, memory, options)


class _Reachable(operations.DeviceMemory):
    """A kernel may be given CPU tensors, and so a table of their addresses too."""

    def add_other_arrays(self) -> None:
        super().add_other_arrays()
        if "torch" in sys.modules:
            from refnet.emulator.frontends.torch_device.storages import addressed_on_the_host

            for array in addressed_on_the_host()[: max(MAX_ARRAYS - len(self.arguments), 0)]:
                self.add_argument("a CPU tensor", array)


@cache
def _parsed(compiled: Any, arch: Architecture) -> CompiledKernel:
    from refnet.compiler.triton.resources import built_for

    function = compiled.src.fn.fn
    with prefixed(f"kernel {function.__name__}"):
        return CompiledKernel(
            parse(compiled.asm["ptx"]),
            name=function.__name__,
            title=title_of(function),
            max_shared_bytes=arch.max_shared_bytes,
            resources=partial(built_for, compiled),
            compiler="Triton",
            replicates_loads=True,
            module=str(function.__module__),
        )


def _marshal(name: str, type_: str, value: Any, memory: Memory) -> bytes:
    """The bytes of one parameter, as Triton's launcher makes them. A type is like *fp32 or i64."""
    array = host_array(name, value)
    if type_.startswith("*"):
        if array is None and value is not None:
            raise TypeError(f"argument {name!r} is a {type(value).__name__}; expected an array")
        address = 0 if array is None else memory.add_argument(repr(name), array)
        return address.to_bytes(8, "little")

    kind = type_.rstrip("0123456789")
    size = max(int(type_.removeprefix(kind)) // 8, 1)
    is_integer = kind in ("i", "u")
    if array is not None or (is_integer and value % 1):
        given = value if array is None else "an array"
        raise TypeError(f"argument {name!r} is {given}, but is declared {type_}")
    if is_integer:
        return (int(value) % 256**size).to_bytes(size, "little")
    with np.errstate(over="ignore"):
        if kind == "bf":  # the upper half of a float32, which Triton does not round
            return np.float32(value).tobytes()[2:]
        return np.array(float(value), f"f{size}").tobytes()
