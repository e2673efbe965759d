"""Triton reaches a device through a class that it calls a driver. This one has no GPU behind it.

The emulator makes it, and gives it the functions that find an array and launch a kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from triton import testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp
from triton.runtime.driver import driver

from refnet.compiler.architectures import Architecture
from refnet.compiler.availability import emulator_is_installed

WARP, MAX_THREADS, MAX_REGISTERS = 32, 1024, 65_536  # the last two are for one block


@dataclass(eq=False)
class Driver(DriverBase):
    arch: Architecture
    multiprocessors: int
    interface: Any  # with the `Event`, `current_stream` and `synchronize` of `torch.cuda`
    pointer: Callable[[str, Any], Any]  # an array's dtype and address, or None for another value
    launch: Callable[[Any, tuple[int, int, int], tuple[Any, ...]], None]  # kernel, grid, arguments
    tune: Callable[[dict[str, Any]], Any]  # from a call's arguments, what checks its autotuning
    every_config: bool

    @classmethod
    def is_active(cls) -> bool:
        return False  # so that Triton never chooses it unasked

    def get_current_target(self) -> GPUTarget:
        return target_for(self.arch.cc)

    def get_current_device(self) -> int | str:
        """A kernel keeps its compiled forms by device, so only the installed card is number 0."""
        is_card = isinstance(driver._active, Driver) and driver._active.arch == self.arch
        return 0 if is_card else f"emulated {self.arch}"

    def get_current_stream(self, device: Any = None) -> int:
        return self.interface.current_stream().cuda_stream

    def get_active_torch_device(self) -> Any:
        import torch

        return (
            self.interface.card_device() if emulator_is_installed.is_set() else torch.device("cpu")
        )

    def map_python_to_cpp_type(self, ty: str) -> str:
        return ty_to_cpp(ty)

    @property
    def utils(self) -> Any:
        properties = {
            "max_shared_mem": self.arch.max_shared_bytes,
            "max_num_regs": MAX_REGISTERS,
            "multiprocessor_count": self.multiprocessors,
            "warpSize": WARP,
            "mem_clock_rate": 0,  # like all else that only hardware has
            "mem_bus_width": 0,
        }
        return SimpleNamespace(get_device_properties=lambda device: properties)

    # The rest lets a program call `triton.testing.do_bench`, which then times the host.

    def get_benchmarker(self) -> Any:
        return testing.do_bench

    def get_device_interface(self) -> Any:
        return self.interface

    def get_empty_cache_for_benchmark(self) -> None:
        """There is no L2 cache to clear."""

    def clear_cache(self, cache: None) -> None:
        pass


def target_for(cc: tuple[int, int]) -> GPUTarget:
    return GPUTarget("cuda", 10 * cc[0] + cc[1], WARP)
