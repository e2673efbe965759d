"""From a call in C to the Python function of the same name."""

import ctypes
import re
from collections.abc import Callable
from typing import Any

from refnet.compiler.cuda_cpp.nvcc import library_of
from refnet.emulator.errors import KernelError
from refnet.emulator.frontends.cuda_runtime import (
    device_calls,
    kernel_calls,
    memory_calls,
    stream_calls,
)
from refnet.emulator.frontends.cuda_runtime.arguments import MAX_WORDS, arguments_of
from refnet.emulator.frontends.cuda_runtime.errors import Mistake, Refusal, Unsupported, code_of
from refnet.emulator.frontends.cuda_runtime.state import thread
from refnet.emulator.frontends.device import faults
from refnet.emulator.frontends.device.places import here
from refnet.emulator.frontends.device.streams import PER_THREAD_HANDLE
from refnet.emulator.tools.findings import report

# These only give hints about speed, or tidy up what the emulator never set up.
NOTHING_TO_DO = {
    *("__cudaInitModule", "__cudaUnregisterFatBinary", "__cudaRegisterHostVar"),
    *("cudaDeviceSetCacheConfig", "cudaDeviceSetSharedMemConfig", "cudaSetDeviceFlags"),
    *("cudaFuncSetCacheConfig", "cudaFuncSetSharedMemConfig"),
    *("cudaMemAdvise", "cudaMemPrefetchAsync", "cudaStreamAttachMemAsync"),
    *("cudaMemPoolSetAttribute", "cudaMemPoolTrimTo"),
    *("cudaStreamSetAttribute", "cudaCtxResetPersistingL2Cache"),
    *("cudaProfilerStart", "cudaProfilerStop"),
}


def is_a_call(symbol: str) -> bool:
    """Whether a symbol is the stand-in's to answer, if only to say that it lacks the call."""
    return bool(re.match("(cuda|__cuda|refnet)[A-Z]", symbol) or library_of(symbol))


CALLS: dict[str, Callable[..., int | None]] = {
    name: function
    for module in (device_calls, kernel_calls, memory_calls, stream_calls)
    for name, function in vars(module).items()
    if is_a_call(name)
}


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
@faults.called_from_c
def answer(symbol: bytes, words: Any) -> int:
    try:
        return _call(symbol.decode(), words[:MAX_WORDS])
    except BaseException as error:
        faults.stop_with(error)
        return 0  # An extension that saw an error code might exit before Python could raise.


def _call(symbol: str, words: list[int]) -> int:
    # With `--default-stream per-thread`, CUDA's headers add one of these to the names of calls.
    name = re.sub("_pt(sz|ds)$", "", symbol)
    thread().default_stream = PER_THREAD_HANDLE if name != symbol else 0
    if name in NOTHING_TO_DO:
        return 0
    if name not in CALLS:
        owner = f"{library}, which" if (library := library_of(name)) else "a part of CUDA that"
        raise Unsupported(f"{here()}: {name} is in {owner} the emulator lacks")
    try:
        return CALLS[name](*arguments_of(CALLS[name], words)) or 0
    except Refusal as refusal:
        if isinstance(refusal, Mistake):
            place, called = here(), name if name.startswith("cuda") else "the launch"
            report(KernelError(f"{place}: {called} {refusal}"), (name, place.line))
        thread().last_error = code_of(refusal.status)
        return thread().last_error
    finally:
        kernel_calls.show_what_kernels_printed()
