"""The line of the program that made a call, whether the program is in Python or in C++."""

import ctypes
import re
import subprocess
import traceback
from functools import cache
from typing import NamedTuple

from refnet._util.tracebacks import package_of
from refnet.emulator.frontends.device.pages import libc
from refnet.emulator.ptx.source_lines import Line, describe, is_the_compilers

_LIBRARIES = ("refnet", "numba", "numba_cuda", "triton", "torch", "numpy", "contextlib", "ctypes")
_MAX_FRAMES = 100

compiled_files: set[str] = set()  # the paths of the program's own shared libraries


class Place(NamedTuple):
    """Every call to the device notes one, so finding a line of C++ is left until it is shown."""

    in_python: Line | None
    return_addresses: tuple[int, ...]

    @property
    def line(self) -> Line | None:
        lines = (line for address in self.return_addresses for line in _lines_at(address))
        return next((line for line in lines if not is_the_compilers(line.file)), self.in_python)

    def __str__(self) -> str:
        line = self.line
        return describe((line,) if line else ())


def here() -> Place:
    frames = traceback.walk_stack(None)
    own = (
        Line(frame.f_code.co_filename, number)
        for frame, number in frames
        if package_of(frame) not in _LIBRARIES
    )
    return Place(next(own, None), _return_addresses() if compiled_files else ())


def _return_addresses() -> tuple[int, ...]:
    addresses = (ctypes.c_size_t * _MAX_FRAMES)()
    return tuple(addresses[: libc().backtrace(addresses, _MAX_FRAMES)])


class _Library(ctypes.Structure):
    """C's Dl_info."""

    _fields_ = (("path", ctypes.c_char_p), ("start", ctypes.c_size_t), ("_", ctypes.c_size_t * 2))


@cache
def _lines_at(return_address: int) -> list[Line]:
    """The line of a call, and then those at which its function was inlined."""
    library = _Library()
    libc().dladdr(ctypes.c_void_p(return_address), ctypes.byref(library))
    if (path := (library.path or b"").decode(errors="replace")) not in compiled_files:
        return []
    # The address is of the instruction after the call, which may belong to the next line.
    command = ["addr2line", "--inlines", f"--exe={path}", hex(return_address - 1 - library.start)]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    return [Line(file, int(number)) for file, number in re.findall(r"(?m)^(/.*):(\d+)", output)]
