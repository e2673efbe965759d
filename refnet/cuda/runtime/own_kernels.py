"""Writing and launching kernels of your own, with one source for every executor."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refnet.cuda.runtime import arrays
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.drivers import Buffer, driver
from refnet.cuda.runtime.launch import DEFAULT_STREAM, Kernel


class KernelTools(NamedTuple):
    cuda: Any
    launch: Callable[..., "Launcher"]


def kernel_tools() -> KernelTools:
    """`cuda, launch = kernel_tools()` chooses the executor, and only then imports Numba.

    `cuda` takes the place of `from numba import cuda`. `launch(kernel)[blocks, threads](*args)`
    runs a `@cuda.jit` kernel on NumPy arrays and device arrays, in place.
    """
    from refnet.cuda.runtime.dialect import cuda

    return KernelTools(cuda, launch)


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """A device array for a kernel to fill."""
    if np.dtype(dtype).kind not in "biuf":
        raise TypeError(f"empty: dtype is {np.dtype(dtype)}; expected real numbers")
    checked_shape = np.empty(shape, []).shape  # NumPy's rules and messages, and no bytes
    return arrays.empty(checked_shape, dtype)


def launch(kernel: Kernel, *, emulated: bool = False) -> "Launcher":
    """The kernel, ready to run as `launch(kernel)[blocks, threads](*args)`.

    The emulator runs it with every check on. On a machine with a GPU that happens inside
    `profile()`, or with `emulated=True`, which is how to try a kernel that may be faulty.
    """
    if not hasattr(kernel, "__getitem__") or isinstance(kernel, np.ndarray):
        raise TypeError(f"launch: got {type(kernel).__name__}; expected a @cuda.jit kernel")
    return Launcher(kernel, emulated)


class Launcher:
    def __init__(self, kernel: Kernel, emulated: bool) -> None:
        self._kernel, self._emulated = kernel, emulated

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or len(configuration) not in (2, 4):
            raise TypeError(
                "launch: expected [blocks, threads] or [blocks, threads, 0, shared_bytes]"
            )
        blocks, threads, stream, shared_bytes = (*configuration, DEFAULT_STREAM, 0)[:4]
        if stream != DEFAULT_STREAM:
            raise ValueError(f"launch: the stream is {stream!r}; expected 0, the default stream")
        return partial(self._run, (blocks, threads, stream, shared_bytes))

    def __call__(self, *args: Any) -> None:
        raise TypeError("launch: give the grid first, as in launch(kernel)[blocks, threads](*args)")

    def _run(self, configuration: tuple[Any, ...], *args: Any) -> None:
        from refnet.emulator.profiler import profiles

        if self._emulated or profiles.get() or executor() == "emulator":
            _run_on_emulator(self._kernel, configuration, args)
        else:
            _run_on_device(self._kernel, configuration, args)


def _run_on_emulator(kernel: Kernel, configuration: tuple[Any, ...], args: tuple[Any, ...]) -> None:
    """The emulator's device arrays are host memory already. A GPU's go out and come back."""
    from refnet.emulator import emulate

    copies: dict[int, tuple[Buffer, np.ndarray]] = {}

    def on_host(arg: Any) -> Any:
        if not isinstance(arg, DeviceArray):
            return arg
        flat = buffer = arg._buffer
        if not isinstance(buffer, np.ndarray):
            _, flat = copies.setdefault(id(buffer), (buffer, buffer.copy_to_host()))
        return _shaped(flat, arg)

    emulate(kernel)[configuration](*_each(on_host, args))
    for buffer, flat in copies.values():
        buffer.copy_to_device(flat)


def _run_on_device(kernel: Kernel, configuration: tuple[Any, ...], args: tuple[Any, ...]) -> None:
    """Numba would copy NumPy arrays itself, but with a warning, and only contiguous ones."""
    copies: dict[int, tuple[np.ndarray, Buffer]] = {}

    def on_device(arg: Any) -> Any:
        if isinstance(arg, DeviceArray):
            return _shaped(arg._buffer, arg)
        if not isinstance(arg, np.ndarray):
            return arg
        return copies.setdefault(id(arg), (arg, driver().upload(arg.copy())))[1]

    kernel[configuration](*_each(on_device, args))
    for array, buffer in copies.values():
        if array.flags.writeable:
            array[...] = driver().download(buffer)


def _each(convert: Callable[[Any], Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_each(convert, arg) if type(arg) is tuple else convert(arg) for arg in args)


def _shaped(flat: Buffer, array: DeviceArray) -> Buffer:
    # The buffer of an empty array has one element, which must not show.
    return flat[: array.size].reshape(array.shape or (1,))
