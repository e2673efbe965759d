"""What Numba's simulator lacks. It runs each CUDA thread as a Python thread."""

import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from math import erfc
from types import SimpleNamespace
from typing import Any

import numpy as np

# During a launch the simulator rebinds this name, in the kernel's module, to an object that knows
# the running thread. Every kernel is wrapped here so that this is that module.
from numba import cuda as simulated
from numba.cuda import jit  # by its own name, since another thread's launch may have rebound that

from refnet._util.first_use import defer_interrupts

WARP = 32

_launch_lock = threading.Lock()  # the simulator keeps the state of a launch in global variables

# NumPy's functions keep float32 and, like a GPU, answer log(0) and exp(1000) without raising.
math = SimpleNamespace(
    inf=np.inf,
    erfc=lambda x: type(x)(erfc(x)),
    exp=np.exp,
    expm1=np.expm1,
    fabs=np.abs,
    floor=np.floor,
    log1p=np.log1p,
    sqrt=np.sqrt,
    tanh=np.tanh,
)
libdevice = SimpleNamespace(
    cospi=lambda x: np.cos(np.pi * x),
    cospif=lambda x: np.float32(np.cos(np.pi * float(x))),
    sinpi=lambda x: np.sin(np.pi * x),
    sinpif=lambda x: np.float32(np.sin(np.pi * float(x))),
)


class _Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        @wraps(function)
        def thread(*args: Any) -> None:
            with np.errstate(all="ignore"):
                function(*args)

        self._kernel = jit(thread)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        grid, threads, stream, shared_bytes = (*configuration, 0, 0)[:4]
        return partial(self._launch, grid, threads, stream, shared_bytes)

    def _launch(self, *args: Any) -> None:
        # An interrupted launch would leave its threads running, and writing into the next one's.
        with _launch_lock, defer_interrupts():
            self._run(*args)

    def _run(self, grid: Any, threads: Any, stream: int, shared_bytes: int, *args: Any) -> None:
        cuda.shared = _Shared(shared_bytes)
        sizes = [min(WARP, left) for left in range(np.prod(threads), 0, -WARP)]
        cuda.warps = [(threading.Barrier(size), [None] * WARP) for size in sizes]
        # The simulator polls its threads in a busy loop, which would otherwise keep the
        # interpreter to itself for 5 ms at each hand-over.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)
        try:
            self._kernel[grid, threads](*args)
        finally:
            sys.setswitchinterval(interval)


class _Shared:
    """Shared arrays, as the simulator's but accepting `alignment`: one for each line that asks."""

    def __init__(self, dynamic_bytes: int) -> None:
        self._dynamic = np.empty(dynamic_bytes, np.uint8)
        self._arrays: dict[tuple[Any, int], np.ndarray] = {}

    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        if shape == 0:
            return self._dynamic.view(dtype)
        caller = sys._getframe(1)
        return self._arrays.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


class _Cuda:
    """The simulator's `cuda`, with shuffles, and ignoring options that only a compiler uses."""

    shared: _Shared
    warps: list[tuple[threading.Barrier, list[Any]]]

    def __getattr__(self, name: str) -> Any:
        return getattr(simulated, name)

    def jit(self, function: Any = None, *, device: bool = False, **compiler_options: Any) -> Any:
        if function is None:
            return partial(self.jit, device=device)
        return function if device else _Kernel(function)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        """The simulator's own rounds the product. float64 holds that of two float32s exactly."""
        return type(a)(float(a) * float(b) + float(c))

    def shfl_xor_sync(self, mask: int, value: Any, offset: int) -> Any:
        return self.shfl_sync(mask, value, _warp_and_lane()[1] ^ offset)

    def shfl_down_sync(self, mask: int, value: Any, offset: int) -> Any:
        lane = _warp_and_lane()[1]
        return self.shfl_sync(mask, value, lane + offset if lane + offset < WARP else lane)

    def shfl_up_sync(self, mask: int, value: Any, offset: int) -> Any:
        lane = _warp_and_lane()[1]
        return self.shfl_sync(mask, value, lane - offset if lane >= offset else lane)

    def shfl_sync(self, mask: int, value: Any, source: int) -> Any:
        warp, lane = _warp_and_lane()
        barrier, exchanged = self.warps[warp]
        exchanged[lane] = value
        barrier.wait()
        value = exchanged[source]
        barrier.wait()
        return value


def _warp_and_lane() -> tuple[int, int]:
    thread, block = simulated.threadIdx, simulated.blockDim
    return divmod(thread.x + block.x * (thread.y + block.y * thread.z), WARP)


cuda = _Cuda()


def vec_size_of(array: Any) -> int:
    return 16 // array[0].itemsize


def load_vector(values: Any, k: int, array: Any, offset: int, count: int) -> None:
    for lane in range(count):
        values[k + lane] = array[offset + lane]


def store_vector(values: Any, k: int, array: Any, offset: int, count: int) -> None:
    for lane in range(count):
        array[offset + lane] = values[k + lane]
