"""Compiling a kernel without a GPU. All use of numba-cuda's internals is here."""

import hashlib
import importlib.util
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

COMPUTE_CAPABILITY = (7, 5)  # the oldest that CUDA 13 supports: a T4


def obstacle() -> str | None:
    """Why kernels cannot be compiled in this process and what to do about it, or None."""
    if not _has_compiler():
        if sys.platform == "darwin":
            return "NVIDIA has no CUDA compiler for macOS. Use Linux or Windows"
        return (
            "the CUDA compiler is not installed. "
            'In a checkout of refnet, run: pip install ".[cu13]" (or ".[cu12]")'
        )
    if simulating():
        return (
            "Numba is in simulator mode. "
            "Start again without REFNET_EXECUTOR=simulator or NUMBA_ENABLE_CUDASIM=1"
        )
    return None


@cache
def _has_compiler() -> bool:
    if importlib.util.find_spec("numba_cuda") is None:
        return False
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib("nvvm")
    except DynamicLibNotFoundError:
        return False
    return True


def simulating() -> bool:
    """Whether numba.cuda is the simulator, or will be when it is imported."""
    if "numba.cuda" in sys.modules:
        return "numba.cuda.simulator_init" in sys.modules
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def prepare_numba() -> None:
    """Let numba-cuda compile under NumPy 2.5, and launch small grids without a warning."""
    from numba import config

    vars(np).setdefault("row_stack", np.vstack)  # gone from NumPy, but numba-cuda looks it up
    config.CUDA_LOW_OCCUPANCY_WARNINGS = 0


def is_kernel(kernel: Any) -> bool:
    return type(kernel).__name__ == "CUDADispatcher"


def is_type(value: Any) -> bool:
    """Whether this is one of Numba's or LLVM's types, such as float32."""
    from llvmlite import ir
    from numba import types as numba_types
    from numba.cuda import types

    return isinstance(value, numba_types.Type | types.Type | ir.Type)


def generator_of(value: Any) -> Any:
    """The function that generates an @intrinsic's code, or None if this is no intrinsic."""
    return getattr(value, "_defn", None)


def type_of(argument: Any) -> Any:
    """The type that Numba gives an argument at a real launch."""
    from numba.cuda.typing.typeof import typeof

    return typeof(argument)


def spell(type_: Any) -> tuple[Any, ...]:
    """A type in full. Its own name leaves out the fields of a named tuple."""
    members = [spell(member) for member in getattr(type_, "types", ())]
    return str(type_), list(getattr(type_, "fields", ())), members


def compile_to_ptx(
    kernel: Any, signature: tuple[Any, ...], cc: tuple[int, int] = COMPUTE_CAPABILITY
) -> str:
    """PTX that says from which line of Python each instruction came."""
    return _compile(kernel, signature, cc, output="ptx", lineinfo=True)


class Resources(NamedTuple):
    registers: int  # a thread
    stack_bytes: int  # a thread: local arrays that left the registers, and spills
    shared_bytes: int  # a block, without what the launch adds


def resources(kernel: Any, signature: tuple[Any, ...], cc: tuple[int, int]) -> Resources:
    """What a kernel needs on a GPU, from building it all the way as a real launch does."""
    from cuda.bindings import nvjitlink

    code = _compile(kernel, signature, cc, output="ltoir", lineinfo=False)
    options = [f"-arch=sm_{cc[0]}{cc[1]}", "-lto", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)

    def figures(pattern: bytes) -> list[int]:
        return [int(number) for number in re.findall(pattern, log)]

    stack, shared = figures(rb"(\d+) bytes stack frame"), figures(rb"(\d+) bytes smem")
    return Resources(max(figures(rb"Used (\d+) registers")), max(stack), max(shared, default=0))


def _compile(
    kernel: Any, signature: tuple[Any, ...], cc: tuple[int, int], output: str, lineinfo: bool
) -> Any:
    prepare_numba()
    from numba import cuda
    from numba.cuda import cudaimpl, dispatcher
    from numba.cuda.core.errors import NumbaDebugInfoWarning
    from numba.cuda.cudadrv import nvvm

    compile_cuda, compile_ir = dispatcher.compile_cuda, nvvm.compile_ir
    options = kernel.targetoptions

    def compile_with_lines(*args: Any, **flags: Any) -> Any:
        return compile_cuda(*args, **flags | {"lineinfo": not flags["debug"]})

    def compile_without_variables(modules: list[str], **flags: Any) -> Any:
        # Along with lines Numba tracks variables, and on some large kernels NVVM then fails.
        tracking = re.compile(r'call void @"llvm\.dbg\..*')
        return compile_ir([tracking.sub("", module) for module in modules], **flags)

    with (
        # A kernel typed at a prompt has no source file, and its line numbers serve all the same.
        warnings.catch_warnings(action="ignore", category=NumbaDebugInfoWarning),
        # Device functions are compiled for "the current device", so one has to be made up.
        mock.patch.object(
            dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=cc)
        ),
        mock.patch.object(dispatcher, "compile_cuda", compile_with_lines),
        mock.patch.object(nvvm, "compile_ir", compile_without_variables),
        mock.patch.object(cudaimpl, "_get_unique_smem_id", _naming(cudaimpl._get_unique_smem_id)),
    ):
        code, _ = cuda.compile(
            kernel.py_func,
            signature,
            device=False,
            abi="numba",
            cc=cc,
            output=output,
            fastmath=options.get("fastmath", False),
            launch_bounds=options.get("launch_bounds"),
            lineinfo=lineinfo,
        )
    return code


def _naming(new_symbol: Callable[[str], str]) -> Callable[[str], str]:
    """Numba only numbers shared arrays. This adds the variable that each is being assigned to."""

    def named_symbol(prefix: str) -> str:
        frame = inspect.currentframe()
        while frame and not hasattr(frame.f_locals.get("inst"), "target"):
            frame = frame.f_back
        variable = frame.f_locals["inst"].target.unversioned_name if frame else ""
        return f"{new_symbol(prefix)}_{variable.encode().hex() if variable.isidentifier() else ''}"

    return named_symbol


def variable_of(symbol: str) -> str:
    """The Python name of a shared array, from its symbol in the PTX; "" if that does not say."""
    named = re.fullmatch(r"_cudapy_smem_\d+_([0-9a-f]*)", symbol)
    return bytes.fromhex(named[1]).decode() if named else ""


def identity() -> tuple[Any, ...]:
    """All but the kernel that has a say in the PTX: versions, settings and this file."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return (*_installed(), settings)


@cache
def _installed() -> tuple[Any, ...]:
    from numba.cuda.cudadrv import nvvm

    packages = [metadata.version(name) for name in ("numba", "numba-cuda", "llvmlite", "numpy")]
    libdevice = hashlib.sha256(nvvm.LibDevice().get()).hexdigest()
    return sys.version, packages, nvvm.NVVM().get_version(), libdevice, Path(__file__).read_bytes()
