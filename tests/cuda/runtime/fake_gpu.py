"""A GPU in host memory, for the logic of `GpuExecutor`. Its kernels run on the emulator.

cuda.core's handling of DLPack and of the CUDA Array Interface is the real one, as far as that goes
without a CUDA driver.
"""

import ctypes
import functools
import weakref
from types import SimpleNamespace

import numpy as np

from refnet.cuda.runtime.choice import current_executor
from refnet.emulator import emulate


class FakeBuffer(np.ndarray):
    def copy_to_host(self):
        return np.array(self)

    def copy_to_device(self, host):
        self[...] = host

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__


class FakeCuda:
    """What `GpuExecutor` uses of `numba.cuda`. As there, dropped memory waits in a queue."""

    def __init__(self):
        self.capacity, self.used, self._queued = np.inf, 0, []
        self.events, self.device_of_pointers = [], 0

    def device_array(self, size, dtype):
        nbytes = size * dtype.itemsize
        if self.used + nbytes > self.capacity:
            raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")
        self.used += nbytes
        buffer = FakeBuffer(size, dtype)
        weakref.finalize(buffer, self._queued.append, nbytes)
        return buffer

    def to_device(self, host):
        buffer = self.device_array(host.size, host.dtype)
        buffer[...] = host
        return buffer

    def from_cuda_array_interface(self, interface):
        dtype = np.dtype(interface["typestr"])
        raw = ctypes.c_char * (interface["shape"][0] * dtype.itemsize)
        return np.frombuffer(raw.from_address(interface["data"][0]), dtype).view(FakeBuffer)

    def get_current_device(self):
        return SimpleNamespace(id=0, compute_capability=(8, 0))

    def current_context(self):
        queue = SimpleNamespace(clear=self._free_queued)
        return SimpleNamespace(memory_manager=SimpleNamespace(deallocations=queue))

    def _free_queued(self):
        while self._queued:
            self.used -= self._queued.pop()

    def event(self, timing):
        """The kernels count as queued, and events as pending, until `synchronize`."""
        event = SimpleNamespace(passed=False, query=lambda: event.passed)
        event.record = lambda: self.events.append(event)
        return event

    def synchronize(self):
        for event in self.events:
            event.passed = True


class GpuDlpack:
    """A NumPy array that says that it is on a GPU, and notes the streams that ask for it."""

    def __init__(self, array, device=0):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(**options)


class GpuInterface:
    def __init__(self, array, **entries):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__ | entries


VIEWS = {
    "dense": lambda a: a.reshape(4, 6),
    "misaligned": lambda a: a[1:9],
    "transposed": lambda a: a.reshape(4, 6).T,
    "backwards": lambda a: a.reshape(4, 6)[::-1, ::-2],
    "broadcast": lambda a: np.lib.stride_tricks.as_strided(a, (2, 3), (0, a.itemsize)),
    "scalar": lambda a: a[3:4].reshape(()),
    "empty": lambda a: a[:0],
}


def install(monkeypatch):
    """Make refnet believe that it has a GPU, and give that GPU."""
    from cuda.bindings import driver as cuda_driver

    from refnet.cuda.runtime import gpu_executor

    cuda, gpu = FakeCuda(), current_executor()
    # Modules have imported `current_executor` by name, so the object that it returns is changed.
    monkeypatch.setattr(gpu, "__class__", gpu_executor.GpuExecutor)
    monkeypatch.setattr(gpu, "__dict__", {})
    gpu.__init__(cuda)
    emulated = functools.cache(emulate)

    def configure(kernel, grid):
        """It stands for Numba's, so it goes straight into the emulator, with no wrapper of ours."""
        return functools.partial(emulated(kernel)._launch, grid)

    monkeypatch.setattr(gpu_executor, "configure", configure)
    monkeypatch.setattr(
        cuda_driver,
        "cuPointerGetAttribute",
        lambda attribute, address: (cuda_driver.CUresult.CUDA_SUCCESS, cuda.device_of_pointers),
    )
    return cuda
