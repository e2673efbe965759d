"""What the runtime keeps for the process, and for each thread."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.device.streams import Stream
from refnet.emulator.runtime.launch import Options
from refnet.emulator.runtime.memory import HEAP_BYTES

STACK_SIZE, PRINTF_BUFFER_SIZE, HEAP_SIZE = range(3)  # CUDA's enum cudaLimit
DEFAULT_LIMITS = {STACK_SIZE: 2**10, PRINTF_BUFFER_SIZE: 2**20, HEAP_SIZE: HEAP_BYTES}


@dataclass
class Process:
    options: Options = field(init=False)  # which `install` sets
    is_program: bool = False  # a whole program in C++, and not an extension that Python calls
    limits: dict[int, int] = field(default_factory=DEFAULT_LIMITS.copy)
    heap_bytes: int = 0  # that kernels have from malloc
    # What kernels have printed, each with the stream and the time at which it can be shown.
    printed: list[tuple[Stream, int, str]] = field(default_factory=list)


@dataclass
class Thread:
    last_error: int = 0
    unchecked_launch: KernelError | None = None  # one that was refused, until the program asks
    default_stream: int = 0  # the handle that 0 stands for, in the current call
    configurations: list[Any] = field(default_factory=list)  # from between <<< and >>>


process = Process()

# Python forgets a `threading.local` between the calls of a thread that C++ has started.
threads: defaultdict[int, Thread] = defaultdict(Thread)


def thread() -> Thread:
    return threads[threading.get_native_id()]
