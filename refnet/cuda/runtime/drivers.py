"""Memory and launches on each executor. A buffer is a flat array, aligned to 16 bytes."""

from functools import cache
from typing import Any

import numpy as np

from refnet.cuda.runtime.choice import executor

Buffer = Any


class NumbaDriver:
    """A GPU, or Numba's simulator: both answer the same calls, so the one tests the other."""

    def __init__(self) -> None:
        from numba import cuda

        self.cuda = cuda

    def allocate(self, size: int, dtype: np.dtype) -> Buffer:
        return self.cuda.device_array(size, dtype)

    def upload(self, host: np.ndarray) -> Buffer:
        return self.cuda.to_device(host)

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy_to_host()

    def borrow(self, interface: dict[str, Any], owner: object) -> Buffer:
        """A view of another library's GPU memory, once that library's stream has finished."""
        return self.cuda.from_cuda_array_interface(interface, owner=owner)

    def prepare(self, kernel: Any) -> Any:
        return kernel


class EmulatorDriver:
    def allocate(self, size: int, dtype: np.dtype) -> Buffer:
        # All bits set is NaN, so an element that no thread writes shows in the result.
        return np.full(size * dtype.itemsize, 0xFF, np.uint8).view(dtype)

    def upload(self, host: np.ndarray) -> Buffer:
        return host.copy()

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy()

    def borrow(self, interface: dict[str, Any], owner: object) -> Buffer:
        raise TypeError("is in a GPU's memory; expected a host array, since this is the emulator")

    def prepare(self, kernel: Any) -> Any:
        from refnet.emulator import emulate

        return emulate(kernel)


@cache
def driver() -> Any:
    return EmulatorDriver() if executor() == "emulator" else NumbaDriver()
