"""Compiling a kernel to PTX without a GPU. All use of numba-cuda's internals is here."""

import hashlib
import os
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

COMPUTE_CAPABILITY = (7, 5)  # the oldest that CUDA 13 supports: a T4


def prepare_numba() -> None:
    """Let numba-cuda compile under NumPy 2.5, and launch small grids without a warning."""
    from numba import cuda

    vars(np).setdefault("row_stack", np.vstack)  # gone from NumPy, but numba-cuda looks it up
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0


def is_kernel(kernel: Any) -> bool:
    """Whether this is a @cuda.jit function of numba-cuda's compiler, not of the simulator."""
    if type(kernel).__name__ != "CUDADispatcher":
        return False
    return getattr(sys.modules["numba.cuda"], "implementation", None) == "NVIDIA"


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
    from numba import cuda

    prepare_numba()
    options = kernel.targetoptions
    # Device functions are compiled for "the current device", so one has to be made up.
    device = SimpleNamespace(compute_capability=cc)
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        ptx, _ = cuda.compile_ptx(
            kernel.py_func,
            signature,
            cc=cc,
            fastmath=options.get("fastmath", False),
            launch_bounds=options.get("launch_bounds"),
        )
    return ptx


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
