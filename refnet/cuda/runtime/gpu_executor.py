"""A real GPU as an executor. `executor.py` describes the methods."""

from typing import Any

import numpy as np

from refnet._util.dtypes import as_bits
from refnet._util.instrumentation import profiles
from refnet.compiler.architectures import architecture
from refnet.compiler.numba.gpu import configure, flush_deallocations
from refnet.cuda.runtime.executor import Buffer, Configuration, Kernel
from refnet.cuda.runtime.gpu_interop import GpuInterop
from refnet.cuda.runtime.numba_executor import NumbaExecutor, copy_to_host, emulate_on_copies


class GpuExecutor(NumbaExecutor):
    name, is_gpu, compiles = "gpu", True, True

    def __init__(self, cuda: Any) -> None:
        super().__init__(cuda)
        self.upload = self.retrying(self._upload)
        self.interop = GpuInterop(cuda)
        self._capability: tuple[int, int] = cuda.get_current_device().compute_capability

    def device_name(self) -> str:
        name = self._cuda.get_current_device().name
        return name.decode() if isinstance(name, bytes) else name

    def compute_capability(self) -> tuple[int, int]:
        """Inside `profile()` the emulator runs the kernels, so they must suit its target too."""
        return min(self._capability, architecture().cc) if profiles.get() else self._capability

    def launch(self, kernel: Kernel, configuration: Configuration, args: tuple[Any, ...]) -> None:
        if profiles.get():
            return emulate_on_copies(kernel, configuration, args)
        # This is `Pool.retrying` written out, which saves Python calls on every launch.
        try:
            return configure(kernel, configuration)(*args)
        except Exception as error:  # A kernel's code and its local memory need room too.
            self._pool.make_room(error)
        return configure(kernel, configuration)(*args)

    def _upload(self, host: np.ndarray) -> Buffer:
        if host.dtype.kind != "V":  # which is bfloat16's kind; see `copy_to_host`
            return self._cuda.to_device(host)
        return self._cuda.to_device(as_bits(host)).view(host.dtype)

    def download(self, buffer: Buffer) -> np.ndarray:
        host = copy_to_host(buffer)
        self.interop.release_finished()
        return host

    def _flush(self) -> None:
        self.synchronize()
        self.interop.release_finished()
        flush_deallocations(self._cuda.current_context())
