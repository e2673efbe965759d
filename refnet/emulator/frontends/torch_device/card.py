"""What `torch.cuda` says of the card, apart from its streams and events."""

import traceback
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from refnet._util.tracebacks import package_of
from refnet.emulator.frontends.device import memory, properties
from refnet.emulator.frontends.torch_device.functions import CARD
from refnet.emulator.frontends.torch_device.storages import announce, usage
from refnet.emulator.frontends.torch_device.streams import index_of

_ATTRIBUTES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multi_processor_count": "MULTIPROCESSOR_COUNT",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "max_threads_per_multi_processor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regs_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_memory_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "shared_memory_per_block_optin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_memory_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "warp_size": "WARP_SIZE",
    "L2_cache_size": "L2_CACHE_SIZE",
    "clock_rate": "CLOCK_RATE",
    "memory_clock_rate": "MEMORY_CLOCK_RATE",
    "memory_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
    "is_integrated": "INTEGRATED",
    "is_multi_gpu_board": "MULTI_GPU_BOARD",
    "pci_bus_id": "PCI_BUS_ID",
    "pci_device_id": "PCI_DEVICE_ID",
    "pci_domain_id": "PCI_DOMAIN_ID",
}


def device_count() -> int:
    """PyTorch also asks this for itself, in programs that have no use for a card."""
    callers = (package_of(frame) for frame, _ in traceback.walk_stack(None))
    if next((package for package in callers if package != "refnet"), None) != "torch":
        announce()
    return 1


def device_properties(device: int) -> SimpleNamespace:
    announce()
    name, attributes = properties.name(), properties.attributes()
    numbers = {ours: attributes.get(theirs, 0) for ours, theirs in _ATTRIBUTES.items()}
    return SimpleNamespace(
        name=name, gcnArchName=name, uuid=uuid.UUID(int=0), total_memory=memory.CAPACITY, **numbers
    )


def exchange_device(index: int) -> int:
    """Make a card the current one, and give the one that was. A negative index means none."""
    return -1 if index < 0 else index_of(index)


def memory_stats(device: Any = None) -> dict[str, Any]:
    """Nothing is cached, so the bytes that are reserved are those that are allocated."""
    index_of(device)
    counts = {"all": {"current": usage.current, "peak": usage.peak}}
    kinds = "allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"
    return dict.fromkeys(kinds, counts)


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"{usage.current:,} bytes are allocated, and the peak was {usage.peak:,}"


def reset_peak_memory_stats(device: Any = None) -> None:
    usage.peak = usage.current


def free_and_total_memory(device: Any = None) -> tuple[int, int]:
    index_of(device)
    return max(memory.free_bytes() - usage.current, 0), memory.CAPACITY


def refuse_graphs(*args: Any, **options: Any) -> NoReturn:
    raise NotImplementedError("refnet's emulator has no CUDA graphs. Launch the work directly")


class Generator(torch._C.Generator):
    """One for the card, which draws the CPU's numbers."""

    device = CARD


def for_any_device(theirs: Any, ours: Any, default: str) -> Callable[..., Any]:
    """In place of a class that takes a device, such as `torch.Stream`. The card gets `ours`."""

    class Either(type(theirs)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (theirs, ours))

    def new(cls: type, device: Any = None, *args: Any, **options: Any) -> Any:
        device = default if device is None else device
        if not isinstance(device, int) and torch.device(device).type != "cuda":
            return theirs(device, *args, **options)
        index_of(device)
        return ours(**options)

    return Either(theirs.__name__, (theirs,), {"__new__": new, "__module__": "torch"})
