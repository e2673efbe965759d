"""What a GPU and Numba's simulator have in common: both are reached through `numba.cuda`.

So the simulator tests these calls on a machine with no GPU. `executor.py` describes the methods.
"""

import threading
import warnings
from typing import Any

import numpy as np

from refnet._util.containers import map_leaves
from refnet._util.dtypes import as_bits
from refnet._util.first_use import defer_interrupts
from refnet._util.instrumentation import profiles
from refnet.cuda.runtime.executor import Buffer, Configuration, Kernel
from refnet.cuda.runtime.pool import Pool

_simulating = threading.Lock()  # The simulator keeps the state of a launch in global variables.


class NumbaExecutor:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._pool = Pool(cuda.device_array, self._flush)
        self.allocate, self.retrying = self._pool.allocate, self._pool.retrying
        self.upload = self.retrying(cuda.to_device)
        self.detach, self.empty_cache = self._pool.detach, self._pool.empty_cache

    def _flush(self) -> None:
        """Free what has been dropped. The simulator's arrays are NumPy's, which need no help."""

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy_to_host()

    def copy(self, source: Buffer, target: Buffer) -> None:
        copy_to_device(target, source)

    def is_emulating(self) -> bool:
        return bool(profiles.get())

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def record_event(self) -> Any:
        event = self._cuda.event()
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000


class SimulatorExecutor(NumbaExecutor):
    name, is_gpu, compiles, interop = "simulator", False, False, None

    def device_name(self) -> None:
        return None

    def compute_capability(self) -> tuple[int, int]:
        """The simulator runs Python, and so it has none of PTX's instructions."""
        return 0, 0

    def launch(self, kernel: Kernel, configuration: Configuration, args: tuple[Any, ...]) -> None:
        if self.is_emulating():
            return emulate_on_copies(kernel, configuration, args)
        # An interrupted launch would leave its threads running, and writing into the next one's.
        with _simulating, defer_interrupts(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NaN and infinity are answers here.
            kernel[configuration](*args)


def copy_to_host(buffer: Buffer) -> np.ndarray:
    """Numba finds host memory through Python's buffer protocol, which has no bfloat16."""
    return as_bits(buffer).copy_to_host().view(buffer.dtype)


def copy_to_device(buffer: Buffer, source: Buffer | np.ndarray) -> None:
    as_bits(buffer).copy_to_device(as_bits(source))


def emulate_on_copies(kernel: Kernel, configuration: Configuration, args: tuple[Any, ...]) -> None:
    """Run a launch that was meant for a GPU on the emulator, where it can be counted."""
    from refnet.emulator import emulate

    copies: dict[int, tuple[Buffer, np.ndarray]] = {}

    def on_host(arg: Any) -> Any:
        if hasattr(arg, "copy_to_host"):
            return copies.setdefault(id(arg), (arg, copy_to_host(arg)))[1]
        return arg

    emulate(kernel, max_instructions=None)[configuration](*map_leaves(on_host, args))
    for buffer, host in copies.values():
        copy_to_device(buffer, host)
