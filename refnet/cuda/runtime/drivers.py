"""Memory and launches on each executor. A buffer is a flat array, aligned to 16 bytes."""

import time
from functools import cache
from typing import Any

import numpy as np

from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.pool import Pool

Buffer = Any
Configuration = tuple[tuple[int, int], int, int, int]  # grid, threads, stream, shared bytes


class NumbaDriver:
    """A GPU, or Numba's simulator: both answer the same calls, so the one tests the other."""

    def __init__(self) -> None:
        from numba import cuda

        from refnet.emulator.profiler import profiles

        self._cuda, self._profiles = cuda, profiles
        self._pool = Pool(cuda.device_array)

    def allocate(self, size: int, dtype: np.dtype) -> tuple[Buffer, object]:
        """A buffer, and an object that must live for as long as the buffer is in use."""
        return self._pool.lend(size, dtype)

    def upload(self, host: np.ndarray) -> Buffer:
        return self._cuda.to_device(host)

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy_to_host()

    def borrow(self, interface: dict[str, Any], owner: object) -> Buffer:
        """A view of another library's GPU memory, once that library's stream has finished."""
        return self._cuda.from_cuda_array_interface(interface, owner=owner)

    def launch(self, kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
        if self._profiles.get():
            emulate_on_copies(kernel, configuration, args)
        else:
            kernel[configuration](*args)

    # For benchmarks

    def device_name(self) -> str:
        name = self._cuda.get_current_device().name
        return name.decode() if isinstance(name, bytes) else name

    def copy(self, source: Buffer, target: Buffer) -> None:
        target.copy_to_device(source)

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def record_event(self) -> Any:
        event = self._cuda.event()
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000


class EmulatorDriver:
    def allocate(self, size: int, dtype: np.dtype) -> tuple[Buffer, object]:
        from refnet.emulator import device_array

        return device_array(size, dtype), None

    def upload(self, host: np.ndarray) -> Buffer:
        return host.copy()

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy()

    def borrow(self, interface: dict[str, Any], owner: object) -> Buffer:
        raise TypeError("is in a GPU's memory; expected a host array, since this is the emulator")

    def launch(self, kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
        from refnet.emulator.launch import EmulatedKernel
        from refnet.emulator.sanitizer import sanitizing

        EmulatedKernel(kernel, sanitizing.get(), max_instructions=None)[configuration](*args)

    # For benchmarks. A launch has finished when it returns, so the host's clock serves.

    def copy(self, source: Buffer, target: Buffer) -> None:
        target[...] = source

    def synchronize(self) -> None:
        pass

    def record_event(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start


def emulate_on_copies(kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
    """Run a launch that was meant for a GPU on the emulator, where it can be counted."""
    from refnet.emulator import emulate

    copies: dict[int, tuple[Buffer, np.ndarray]] = {}

    def on_host(arg: Any) -> Any:
        if hasattr(arg, "copy_to_host"):
            return copies.setdefault(id(arg), (arg, arg.copy_to_host()))[1]
        return tuple(map(on_host, arg)) if type(arg) is tuple else arg

    emulate(kernel, max_instructions=None)[configuration](*on_host(args))
    for buffer, host in copies.values():
        buffer.copy_to_device(host)


@cache
def driver() -> Any:
    return EmulatorDriver() if executor() == "emulator" else NumbaDriver()
