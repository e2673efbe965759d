"""Linking object files with the stand-in runtime, into a library that this process can load."""

import atexit
import ctypes
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from refnet.compiler.cuda_cpp import nvcc
from refnet.emulator.frontends.cuda_runtime import dispatch
from refnet.emulator.frontends.cuda_runtime.arguments import MAX_WORDS
from refnet.emulator.frontends.cuda_runtime.state import process
from refnet.emulator.frontends.device import places

_POINTER = "long (*refnet_answer)(const char* name, const long* words);"

# Whatever a call's real parameters are, this C function takes the words in which they are passed,
# and some that it need not have. Once Python has ended, a destructor's calls do nothing.
_WORDS = [f"w{position}" for position in range(MAX_WORDS)]
_FORWARD = f"""
extern {_POINTER}
#define FORWARD(name) long name({", ".join(f"long {word}" for word in _WORDS)}) {{ \\
    long words[] = {{{", ".join(_WORDS)}}}; \\
    return refnet_answer ? refnet_answer(#name, words) : 0; }}
"""


def link(objects: Sequence[bytes], flags: Sequence[str] = ()) -> str:
    """The path of a library, to be loaded. Its kernels register themselves as that happens."""
    _connect()
    structs, arch = Path(__file__).with_name("structs.cpp"), process.options.arch
    objects = [*objects, nvcc.compile_object(structs, ["-Xcompiler=-g0"], arch, structs.parent)]
    calls = filter(dispatch.is_a_call, nvcc.undefined_symbols(objects))
    forwarding = _FORWARD + "".join(f"FORWARD({name})\n" for name in calls)
    path = _as_file(nvcc.link(objects, forwarding, flags))
    places.compiled_files.add(path)
    return path


@cache
def _connect() -> None:
    """The pointer has a library to itself, since it must be set before any other is loaded."""
    library = ctypes.CDLL(_as_file(nvcc.link([], _POINTER)), ctypes.RTLD_GLOBAL)
    pointer = ctypes.c_void_p.in_dll(library, "refnet_answer")
    pointer.value = ctypes.cast(dispatch.answer, ctypes.c_void_p).value
    atexit.register(setattr, pointer, "value", None)


def _as_file(contents: bytes) -> str:
    """A file in memory, which leaves nothing behind if the program crashes."""
    descriptor = os.memfd_create("library")
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    Path(path).write_bytes(contents)
    return path
