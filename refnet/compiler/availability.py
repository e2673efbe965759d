"""Which compiler this process has, and importing Numba so that it can compile."""

import importlib.util
import os
import sys
import threading
from functools import cache
from types import ModuleType

import numpy as np

from refnet._util.first_use import once

# Set by `refnet.emulator.install`, after which the device that Numba sees is no GPU.
emulator_is_installed = threading.Event()

# The modules of Numba's that refnet needs, and where in `numba.cuda` numba-cuda keeps its copies.
_COPIES = {
    "core.cgutils": "cgutils",
    "core.compiler_lock": "core.compiler_lock",
    "core.types": "types",
    "core.typing.typeof": "typing.typeof",
    "np.arrayobj": "np.arrayobj",
}


def why_no_compiler() -> str | None:
    """Why kernels cannot be compiled in this process and what to do about it, or None."""
    if simulating():
        return (
            "Numba is in simulator mode. "
            "Start again without REFNET_EXECUTOR=simulator or NUMBA_ENABLE_CUDASIM=1"
        )
    if "numba.cuda" not in sys.modules and has_numba_cuda() and not _can_load("cudart"):
        return (
            "numba-cuda is installed without NVIDIA's libraries, and so cannot be imported. "
            f"Remove it with `pip uninstall numba-cuda`, or add them. {how_to_install()}"
        )
    return None


def why_no_nvidia_compiler() -> str | None:
    """Why NVIDIA's compiler cannot be used and how to install it, or None if it can."""
    if not has_nvvm():
        return f"NVIDIA's compiler is not installed. {how_to_install()}"
    return None


def require_nvidia_compiler(what: str) -> None:
    """Refuse something that needs NVIDIA's compiler, such as "CUDA C++", unless it is there."""
    if not has_nvvm():
        raise RuntimeError(
            f"{what} needs NVIDIA's compiler, which is not installed. {how_to_install()}"
        )


def compiler_name() -> str:
    """What compiles Numba's kernels to PTX in this process, for reports."""
    return "NVVM" if has_nvvm() else "LLVM"


def how_to_install() -> str:
    """How to get the CUDA compiler. The cases are those of the extras in pyproject.toml."""
    if sys.platform == "darwin":
        return "NVIDIA has no CUDA compiler for macOS. Use Linux or Windows"
    if sys.version_info >= (3, 15):
        return "The cu13 and cu12 extras need Python 3.11 to 3.14. Use one of those"
    return 'In a checkout of refnet, run: pip install ".[cu13]" (or ".[cu12]")'


@once
def has_numba_cuda() -> bool:
    """Whether `numba.cuda` is NVIDIA's package numba-cuda, and not Numba's built-in target."""
    return importlib.util.find_spec("numba_cuda") is not None


@once
def has_nvvm() -> bool:
    """Whether NVIDIA's compiler, NVVM, is there for numba-cuda to use."""
    return has_numba_cuda() and _can_load("nvvm") and _can_load("nvrtc")  # It uses both.


def _can_load(library: str) -> bool:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib(library)
    except DynamicLibNotFoundError:
        return False
    return True


def simulating() -> bool:
    """Whether numba.cuda is the simulator, or will be when it is imported."""
    if "numba.cuda" in sys.modules:
        return "numba.cuda.simulator_init" in sys.modules
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def enable_simulator() -> None:
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    from numba import config

    config.reload_config()  # in case Numba itself was imported earlier


@cache
def numba_module(name: str) -> ModuleType:
    """One of Numba's modules, such as "core.types", or numba-cuda's own copy where that is used."""
    return importlib.import_module(numba_module_name(name))


def numba_module_name(name: str) -> str:
    return f"numba.cuda.{_COPIES[name]}" if has_numba_cuda() else f"numba.{name}"


def restore_row_stack() -> None:
    """numba-cuda looks up `np.row_stack`, which NumPy 2.5 removed.

    The extras ask for an older NumPy, but pip forgets that when a later command upgrades it.
    """
    if has_numba_cuda():
        vars(np).setdefault("row_stack", np.vstack)


@once
def load_numba() -> None:
    """Import numba.cuda, and have it do the set-up that it leaves until the first `@cuda.jit`.

    That set-up breaks if a second thread enters it, or if Ctrl-C interrupts it.
    """
    restore_row_stack()
    from numba import cuda

    cuda.jit(lambda: None)
