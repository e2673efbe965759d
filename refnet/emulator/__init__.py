"""Runs compiled CUDA kernels on the CPU, with checks and counters. It knows nothing of layers."""

from refnet.emulator.errors import KernelError
from refnet.emulator.launch import emulate
from refnet.emulator.memory import device_array
from refnet.emulator.profiler import profile
from refnet.emulator.sanitizer import sanitize

__all__ = ["KernelError", "device_array", "emulate", "profile", "sanitize"]
