"""Timing a call: on the host's clock, and for kernels on the device's."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refnet.compiler.availability import compiler_name
from refnet.cuda.runtime.choice import choose_kernels
from refnet.cuda.runtime.executor import Executor

Call = Callable[[], Any]


@dataclass(frozen=True)
class Timing:
    call_seconds: float  # from the call until its result is ready, allocation and launches included
    kernel_seconds: float  # for which the device was at work


class Timer:
    """NumPy on the host, where a call is all there is to time."""

    place, on_gpu, repeats = "cpu", False, 7
    kernels: str | None = None
    compiler: str | None = None

    def __init__(self) -> None:
        self.hardware = f"{platform.system()} {platform.machine()}"
        self.copy_bandwidth: float | None = None

    @property
    def description(self) -> str:
        return f"NumPy on the CPU ({self.hardware})"

    def time(self, call: Call) -> Timing:
        call()  # compiles, and fills the memory pool
        whole = self._median(lambda: self._whole(call))
        return Timing(whole, whole)

    def _median(self, measure_once: Callable[[], float]) -> float:
        return statistics.median(measure_once() for _ in range(self.repeats))

    def _whole(self, call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


class DeviceTimer(Timer):
    """One way of timing for every executor, so that a run without a GPU exercises it."""

    def __init__(self, executor: Executor, kernels: str | None = None) -> None:
        super().__init__()
        self.kernels, self.compiler = choose_kernels(kernels), compiler_name()
        self._executor, self.place, self.on_gpu = executor, executor.name, executor.is_gpu
        self.hardware = executor.device_name() or self.hardware
        self.repeats, size = (20, 2**26) if self.on_gpu else (2, 2**16)
        self._buffers = [self._executor.upload(np.zeros(size, np.float32)) for _ in range(2)]
        self._copy_seconds = 0.0
        self._copy_seconds = self.time(self._copy).kernel_seconds
        self.copy_bandwidth = 2 * 4 * size / self._copy_seconds  # bytes read and written

    @property
    def description(self) -> str:
        if self.on_gpu:
            bandwidth = (self.copy_bandwidth or 0) / 1e9
            where = f"GPU ({self.hardware}), which copies {bandwidth:,.0f} GB/s"
        else:
            where = f"The {self.place} on the CPU ({self.hardware}): these are not a GPU's times"
        return f"{self.kernels} kernels, compiled by {self.compiler}. {where}"

    def time(self, call: Call) -> Timing:
        whole = super().time(call).call_seconds
        return Timing(whole, self._median(lambda: self._between_events(call, whole)))

    def _copy(self) -> None:
        self._executor.copy(*self._buffers)

    def _whole(self, call: Call) -> float:
        def call_and_wait() -> None:
            call()
            self._executor.synchronize()

        self._executor.synchronize()
        return super()._whole(call_and_wait)

    def _between_events(self, call: Call, whole: float) -> float:
        # Copies keep the device busy while Python queues the call's launches, so that the events
        # do not time Python. They also push the inputs out of the cache.
        for _ in range(min(50, 2 + int(whole / (self._copy_seconds or whole)))):
            self._copy()
        start = self._executor.record_event()
        call()
        return self._executor.seconds_between(start, self._executor.record_event())
