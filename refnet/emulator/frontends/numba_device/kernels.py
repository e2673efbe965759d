"""Loading and launching the kernels that Numba's dispatcher has compiled."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from refnet.compiler.architectures import Resources, architecture
from refnet.compiler.availability import has_numba_cuda
from refnet.compiler.numba import linking
from refnet.compiler.patching import Function
from refnet.emulator.errors import prefixed
from refnet.emulator.frontends import numba_kernels
from refnet.emulator.frontends.device import memory as device_memory
from refnet.emulator.frontends.device import operations
from refnet.emulator.frontends.host_arrays import host_array
from refnet.emulator.frontends.numba_device import allocation_counts
from refnet.emulator.frontends.numba_device.driver import stream_of
from refnet.emulator.runtime.launch import Options
from refnet.emulator.runtime.limits import MAX_THREADS
from refnet.emulator.runtime.memory import Memory


def add_overload(original: Function, dispatcher: Any, overload: Any, types: Any) -> None:
    """An overload is a kernel compiled for one signature. Give it its Python function."""
    overload.py_func = dispatcher.py_func
    original(dispatcher, overload, types)


def launch(
    options: Options,
    original: Function,
    overload: Any,
    args: tuple[Any, ...],
    grid: Any,
    block: Any,
    stream: Any,
    shared_bytes: int,
) -> None:
    _require_stream(stream)
    if not has_numba_cuda():  # The built-in target takes NumPy's integers, and uses them itself.
        grid, block = tuple(map(int, grid)), tuple(map(int, block))
    _launch(overload, args, (grid, block, stream, shared_bytes), options)


def _launch(overload: Any, args: tuple[Any, ...], configuration: Any, options: Options) -> None:
    numba_kernels.parameter_names(overload.py_func, len(args))  # checks their number
    kernel = _loaded(overload, options)

    afterwards: list[Callable[[], object]] = []
    arguments = list(zip(kernel.types, args, strict=True))
    for extension in reversed(overload.extensions):
        prepare = partial(extension.prepare_args, stream=configuration[2], retr=afterwards)
        arguments = [prepare(*argument) for argument in arguments]
    memory, handle = operations.DeviceMemory(), _handle_of(configuration[2])
    if has_numba_cuda():
        _share_globals(overload, kernel, memory)
    with operations.launching(kernel.compiled.name, stream_of(handle), memory):
        to_array = partial(_on_device, afterwards, configuration[2] if handle else 0)
        kernel.run(configuration, arguments, to_array, memory, options)
    for action in afterwards:
        action()


def _share_globals(overload: Any, kernel: numba_kernels.NumbaKernel, memory: Memory) -> None:
    """The memory that a kernel of numba-cuda's can reach without being given it."""
    from numba.cuda import config
    from numba.cuda.memory_management import rtsys

    for array in overload.library.referenced_objects.values():  # whose addresses are in the code
        memory.add_argument("a global device array", device_memory.as_numpy(array))
    if config.CUDA_NRT_STATS:
        rtsys.ensure_initialized()
        allocation_counts.share_with(kernel.compiled, rtsys, memory)


def _loaded(overload: Any, options: Options) -> numba_kernels.NumbaKernel:
    variant = options.arch, numba_kernels.wants_checks(options)
    loaded = vars(overload).setdefault("_on_the_emulator", {})
    if variant not in loaded:
        loaded[variant] = numba_kernels.load(overload.py_func, overload, *variant)
    return loaded[variant]


def _on_device(afterwards: list[Callable[[], object]], stream: Any, value: Any) -> np.ndarray:
    """An argument's memory. As in Numba, a NumPy array is copied there and afterwards back."""
    from numba.cuda.args import In, Out, wrap_arg
    from numba.cuda.cudadrv.devicearray import auto_device

    if isinstance(value, int | np.integer):  # a pointer
        return device_memory.device_bytes(int(value))
    hint = wrap_arg(value)
    value = hint.value
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return np.asarray(host_array("array", value))
    array, is_copy = auto_device(value, stream, copy=type(hint) is not Out)
    if is_copy and not isinstance(hint, In) and value.flags.writeable:
        afterwards.append(partial(array.copy_to_host, value, stream))
    else:
        afterwards.append(lambda: array)  # This keeps the device's copy alive during the launch.
    return device_memory.as_numpy(array)


def check_stream(original: Function, stream: Any) -> Any:
    from numba import cuda

    _require_stream(stream)
    return stream or cuda.default_stream()


def _require_stream(stream: Any) -> None:
    from numba.cuda.cudadrv.driver import Stream

    if stream and not (isinstance(stream, Stream) or hasattr(stream, "__cuda_stream__")):
        raise TypeError(f"Expected a Stream object or 0, got {type(stream).__name__}")


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    return (stream.handle.value or 0) if stream else 0


def linked_ptx(original: Function, library: linking.Library, cc: Any = None) -> str:
    """The PTX that the emulator runs, without the sanitizer's checks."""
    with prefixed(f"kernel {library.name}"):
        return linking.ptx_modules(library, cc or architecture().cc, checked=False)[0]


class LoadedFunction:
    """What Numba asks of a kernel that is loaded, for `forall`, `get_regs_per_thread` and so on."""

    handle = None

    def __init__(self, library: linking.Library) -> None:
        self._library = library
        bounds = re.search(r'"maxntidx", i32 (\d+)', library.get_llvm_str())
        self.maxthreads = int(bounds[1]) if bounds else MAX_THREADS
        attributes = SimpleNamespace(max_threads_per_block=self.maxthreads)
        self.kernel = SimpleNamespace(attributes=attributes)

    # Numba reads `attrs.regs` and so on. All but `maxthreads` need NVIDIA's compiler.
    attrs = property(lambda self: self)
    regs = property(lambda self: self._needs.registers)
    local = property(lambda self: self._needs.stack_bytes)
    shared = property(lambda self: self._needs.shared_bytes)

    @cached_property
    def const(self) -> int:
        with prefixed(f"kernel {self._library.name}"):
            return linking.constant_bytes(self._library, architecture().cc)

    @cached_property
    def _needs(self) -> Resources:
        with prefixed(f"kernel {self._library.name}"):
            return linking.resources(self._library, architecture().cc)
