"""Mapping and protecting pages of memory, and catching an access to one. This needs Linux."""

import ctypes
import mmap
import platform
import signal
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache

from refnet.emulator.frontends.device.faults import called_from_c

SIZE = mmap.PAGESIZE
CAN_PROTECT = sys.platform == "linux"
CAN_STEP = CAN_PROTECT and platform.machine() == "x86_64"

_MAP_FIXED, _SA_SIGINFO = 0x10, 4
_FLAGS_IN_CONTEXT, _TRAP_FLAG = 176, 0x100  # the offset of the flags register in C's ucontext_t


class Protection(IntEnum):
    NONE = 0
    READ = 1
    READ_WRITE = 3


@cache
def libc() -> ctypes.CDLL:
    """The C library of this process."""
    library = ctypes.CDLL(None)
    library.mmap.restype = ctypes.c_ssize_t
    return library


def _span(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(address), ctypes.c_size_t(size)


def reserve(size: int, at: int = 0) -> int:
    """Addresses that nothing else will get and nothing may touch. What was `at` them is dropped."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if at else 0)
    address = libc().mmap(*_span(at, size), Protection.NONE, flags, -1, ctypes.c_long(0))
    if address == -1:
        raise MemoryError(f"the system has no room for {size:,} more bytes of addresses")
    return address


def release(address: int, size: int) -> None:
    libc().munmap(*_span(address, size))


def protect(address: int, size: int, protection: Protection) -> None:
    if libc().mprotect(*_span(address, size), protection):
        raise MemoryError(f"the system cannot change the protection of {size:,} bytes")


class _SignalInfo(ctypes.Structure):
    """The start of C's siginfo_t."""

    _fields_ = (("numbers", ctypes.c_int * 3), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    """C's struct sigaction."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class FaultHandler:
    """Calls a function with the address and the thread's context of each segmentation fault.

    If the function returns true, it has lifted the protection, and the access is made again.
    Otherwise the fault goes to whatever handled such faults before, and usually ends the process.
    Python's own `signal` module will not do, as it runs a handler only after the access.
    """

    def __init__(self, function: Callable[[int, int], bool], number: int = signal.SIGSEGV) -> None:
        @called_from_c
        def handle(_: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
            is_handled = False
            try:
                is_handled = function(info.contents.address, context)
            finally:
                if not is_handled:
                    self.uninstall()

        self._callback, self._number = _Handler(handle), number
        self._previous: _SignalAction | None = None

    def install(self) -> None:
        if self._previous is None:
            ours = _SignalAction(ctypes.cast(self._callback, ctypes.c_void_p), flags=_SA_SIGINFO)
            self._previous = _SignalAction()
            libc().sigaction(self._number, ctypes.byref(ours), ctypes.byref(self._previous))

    def uninstall(self) -> None:
        if self._previous is not None:
            libc().sigaction(self._number, ctypes.byref(self._previous), None)
            self._previous = None


def step(context: int, afterwards: Callable[[], None]) -> None:
    """From a fault's handler: let the thread run one instruction, and then call a function.

    With its trap flag set, an x86 processor raises SIGTRAP after each instruction.
    """
    _trap_handler(afterwards).install()
    ctypes.c_uint64.from_address(context + _FLAGS_IN_CONTEXT).value |= _TRAP_FLAG


@cache
def _trap_handler(afterwards: Callable[[], None]) -> FaultHandler:
    def on_trap(address: int, context: int) -> bool:
        ctypes.c_uint64.from_address(context + _FLAGS_IN_CONTEXT).value &= ~_TRAP_FLAG
        afterwards()
        return True

    return FaultHandler(on_trap, signal.SIGTRAP)
