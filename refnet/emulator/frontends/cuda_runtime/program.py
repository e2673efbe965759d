"""Building a whole program in CUDA C++, and running it in this process.

The program is linked as a shared library, whose `main` is then called. The process ends as the
program does, by C's `exit`.
"""

import atexit
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from refnet._util.tables import without_escapes
from refnet.compiler.cuda_cpp import nvcc
from refnet.compiler.cuda_cpp.mangling import demangled
from refnet.compiler.cuda_cpp.nvrtc import CompileError
from refnet.emulator.errors import KernelError, LoadError
from refnet.emulator.frontends.cuda_runtime import library, state
from refnet.emulator.frontends.cuda_runtime.errors import Unsupported
from refnet.emulator.frontends.cuda_runtime.kernel_calls import show_what_kernels_printed
from refnet.emulator.frontends.device import faults, memory, pages
from refnet.emulator.frontends.device.places import here
from refnet.emulator.tools.findings import report

FAULT, CANNOT_RUN = 1, 2  # exit statuses

_flushers: list[Callable[[], object]] = [lambda: pages.libc().fflush(None)]


def run(sources: list[str], flags: list[str], arguments: list[str]) -> NoReturn:
    """`flags` are nvcc's. The emulator has to be installed already."""
    state.process.is_program, faults.stop_with = True, _stop
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):  # Python handles these itself.
        signal.signal(number, signal.SIG_DFL)
    try:
        arch = state.process.options.arch
        objects = [nvcc.compile_object(Path(source), flags, arch) for source in sources]
        path = library.link(objects, ["-fopenmp", "-Wl,--as-needed", "-Wl,--require-defined=main"])
    except CompileError as error:
        _stop(error)

    libc = pages.libc()
    libc.__cxa_atexit(_at_exit, None, None)  # The first to be registered is the last to run.
    _crash_handler.install()
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        symbol = str(error).rpartition(": ")[2]
        _stop(CompileError(f"the program does not link, as no source defines {demangled(symbol)}"))
    _flushers.append(loaded.refnet_flush_cout)
    words = [*map(os.fsencode, [os.path.splitext(sources[0])[0], *arguments])]
    buffers = list(map(ctypes.create_string_buffer, words))  # A program may change its arguments.
    argv = (ctypes.c_void_p * (len(words) + 1))(*map(ctypes.addressof, buffers))
    libc.exit(loaded.main(len(words), argv, ctypes.c_void_p.in_dll(libc, "environ")))
    raise AssertionError("exit has returned")


@ctypes.CFUNCTYPE(None)
def _at_exit() -> None:
    try:
        for thread in state.threads.values():
            if refused := thread.unchecked_launch:
                advice = "The program never asked. Call cudaGetLastError after a launch"
                report(KernelError(f"{refused}. {advice}"), str(refused))
    except KernelError as error:
        _stop(error)
    _finish_output()


def _stop(error: BaseException) -> NoReturn:
    _finish_output()
    if isinstance(error, KernelError | CompileError | Unsupported):
        print(f"error: {without_escapes(str(error))}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
    is_finding = isinstance(error, KernelError) and not isinstance(error, LoadError)
    os._exit(FAULT if is_finding else CANNOT_RUN)


def _finish_output() -> None:
    """The program's own output comes first. Python's exit functions then print the profile."""
    show_what_kernels_printed(everything=True)
    for flush in reversed(_flushers):
        flush()
    atexit._run_exitfuncs()
    sys.stdout.flush()


def _on_crash(address: int, context: int) -> bool:
    """Explain a segmentation fault. If it is not near the device's memory, it goes on as usual."""
    if (allocation := memory.find(address)) is None:
        signal.alarm(10)  # If the crash was inside malloc, the next lines may never finish.
        print(f"error: {here()}: a segmentation fault, at address {address:#x}", file=sys.stderr)
        return False
    offset = address - allocation.address
    if allocation.freed_at:
        problem = f"{allocation}, which was freed at {allocation.freed_at}"
    elif allocation.kind is memory.Kind.DEVICE:
        problem = (
            f"{allocation}, which only a kernel can. "
            "Copy it with cudaMemcpy, or allocate it with cudaMallocManaged"
        )
    else:
        problem = (
            f"memory out of bounds: byte {offset} of {allocation}, which has {allocation.size}"
        )
    error = KernelError(f"{here()}: the host uses {problem}")
    with suppress(KernelError):
        report(error, "a crash")  # for the list of --keep-going
    _stop(error)


_crash_handler = pages.FaultHandler(_on_crash)
