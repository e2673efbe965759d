"""Memory and launches on each executor. A buffer is a flat array, aligned to 16 bytes."""

import time
from typing import Any

import numpy as np

from refnet._util.dtypes import as_bits
from refnet._util.first_use import once
from refnet._util.instrumentation import profiles, sanitizing
from refnet.compiler.architectures import architecture
from refnet.cuda.runtime.choice import executor
from refnet.cuda.runtime.pool import Pool

Buffer = Any
Configuration = tuple[tuple[int, int], int, int, int]  # grid, threads, stream, shared bytes


@once
def driver() -> Any:
    """The driver of the executor that was chosen."""
    if executor() == "emulator":
        return EmulatorDriver()
    from numba import cuda

    if executor() == "simulator":
        return NumbaDriver(cuda)
    from refnet.cuda.runtime.gpu_driver import GpuDriver

    return GpuDriver(cuda)


class NumbaDriver:
    """The calls that are the same on a GPU and on Numba's simulator, where they can be tested."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._pool = Pool(cuda.device_array, self._flush)
        self.allocate, self.retrying = self._pool.allocate, self._pool.retrying
        self.upload = self.retrying(cuda.to_device)
        self.empty_cache = self._pool.empty_cache

    def _flush(self) -> None:
        """Free what has been dropped. The simulator's arrays are NumPy's, which need no help."""

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy_to_host()

    def launch(self, kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
        if profiles.get():
            emulate_on_copies(kernel, configuration, args)
        else:
            kernel[configuration](*args)

    def export_host(self, buffer: Buffer, handle: object) -> np.ndarray:
        """The memory of a simulated buffer, which another library may keep for any time."""
        self._pool.detach(handle)
        return np.asarray(buffer)

    # For benchmarks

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
    """Buffers are NumPy arrays. None is reused, so that the sanitizer sees unwritten bytes."""

    def __init__(self) -> None:
        from refnet.emulator import device_array
        from refnet.emulator.frontends.numba_kernels import launch_as_built
        from refnet.emulator.runtime.launch import Options

        self._device_array, self._launch = device_array, launch_as_built
        self._options = {checked: Options(architecture(), checked) for checked in (False, True)}

    def compute_capability(self) -> tuple[int, int]:
        return self._options[False].arch.cc

    def allocate(self, size: int, dtype: np.dtype) -> tuple[Buffer, object]:
        return self._device_array(size, dtype), None

    def empty_cache(self) -> None:
        pass

    def upload(self, host: np.ndarray) -> Buffer:
        return host.copy()

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy()

    def launch(self, kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
        self._launch(kernel, self._options[sanitizing.get()], configuration, *args)

    def export_host(self, buffer: Buffer, handle: object) -> np.ndarray:
        return buffer

    # For benchmarks. A launch has finished when it returns, so the host's clock serves.

    def copy(self, source: Buffer, target: Buffer) -> None:
        target[...] = source

    def synchronize(self) -> None:
        pass

    def record_event(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start


def copy_to_host(buffer: Buffer) -> np.ndarray:
    """Numba finds host memory through Python's buffer protocol, which has no bfloat16."""
    return as_bits(buffer).copy_to_host().view(buffer.dtype)


def copy_to_device(buffer: Buffer, host: np.ndarray) -> None:
    as_bits(buffer).copy_to_device(as_bits(host))


def emulate_on_copies(kernel: Any, configuration: Configuration, args: tuple[Any, ...]) -> None:
    """Run a launch that was meant for a GPU on the emulator, where it can be counted."""
    from refnet.emulator import emulate

    copies: dict[int, tuple[Buffer, np.ndarray]] = {}

    def on_host(arg: Any) -> Any:
        if hasattr(arg, "copy_to_host"):
            return copies.setdefault(id(arg), (arg, copy_to_host(arg)))[1]
        return tuple(map(on_host, arg)) if type(arg) is tuple else arg

    emulate(kernel, max_instructions=None)[configuration](*on_host(args))
    for buffer, host in copies.values():
        copy_to_device(buffer, host)
