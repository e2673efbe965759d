"""From a source of an extension, and the flags that PyTorch was given, to an object file."""

import hashlib
import re
import sysconfig
from contextlib import suppress
from pathlib import Path

from torch.utils import cpp_extension

from refnet._util.files import replace_files
from refnet.compiler.cuda_cpp import nvcc
from refnet.compiler.cuda_cpp.nvrtc import HEADERS, CompileError
from refnet.compiler.disk_cache import cached
from refnet.emulator.frontends.cuda_runtime.state import process

# These choose a GPU and the form of its code, which are the emulator's to choose.
_FOR_A_GPU = {
    *("-arch", "--gpu-architecture", "-code", "--gpu-code", "-gencode", "--generate-code"),
    *("-Xptxas", "--ptxas-options", "-Xfatbin", "-rdc", "--relocatable-device-code"),
}


def nvcc_flags(flags: list[str]) -> list[str]:
    """For a .cu file. Each flag of nvcc's has its value after an `=` or in the next word."""
    kept, words = [], iter(flags)
    for word in words:
        if word in _FOR_A_GPU:
            next(words, None)
        elif word.partition("=")[0] not in _FOR_A_GPU:
            kept.append(word)
    has_standard = any(re.match("--?std", word) for word in kept)
    return [*cpp_extension.COMMON_NVCC_FLAGS, *kept, *["-std=c++20"] * (not has_standard)]


def host_flags(flags: list[str]) -> list[str]:
    """For a file of plain C++, which nvcc passes on to g++."""
    return [f if re.match("-[DUI].", f) else f"-Xcompiler={f}" for f in ["-std=c++20", *flags]]


def compile_object(source: Path, flags: list[str], folder: Path) -> bytes:
    """The last -O counts, and is for the host's code alone. tensors.cpp needs no inlining there."""
    includes = [HEADERS / "torch", *cpp_extension.include_paths(), sysconfig.get_path("include")]
    own = [f"-isystem={include}" for include in includes]
    own += ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-O0", "-Xcompiler=-O0,-fno-inline"]
    return nvcc.compile_object(source, [*flags, *own], process.options.arch, folder)


def compile_quickly(source: Path, flags: list[str], folder: Path) -> bytes:
    """Most of the time goes to headers that the source never uses, so first try without them."""
    text = source.read_text(errors="replace")
    abridged = [*flags, "-DAT_PER_OPERATOR_HEADERS", f"-I{_abridged_headers(text, folder)}"]

    def attempt() -> bytes:
        with suppress(CompileError):
            compile_object(source, abridged, folder)
            return b"yes"
        compile_object(source, flags, folder)  # If this fails too, nothing is remembered.
        return b"no"

    if cached(f"nvcc/abridges-{digest(repr((text, abridged)))}", attempt) == b"yes":
        with suppress(CompileError):  # One of the source's own headers may have changed since.
            return compile_object(source, abridged, folder)
    return compile_object(source, flags, folder)


def _abridged_headers(text: str, parent: Path) -> Path:
    """A folder of headers that hide PyTorch's largest, and include only what the text mentions."""
    operators = Path(cpp_extension.include_paths()[0], "ATen", "ops")
    words = sorted(set(re.findall(r"::\s*([a-z_]\w{0,99})", text)))
    bindings = ["torch/csrc/utils/pybind.h", "torch/csrc/Exceptions.h"]
    includes = {
        "ATen/Functions.h": [f"ATen/ops/{w}.h" for w in words if (operators / f"{w}.h").exists()],
        "ATen/NativeFunctions.h": [],
        "torch/all.h": ["torch/types.h", "torch/cuda.h", "torch/version.h"],
        "torch/python.h": bindings if re.search("(?i)pybind|py::", text) else [],
    }
    if "autograd" in text:
        includes["torch/all.h"].append("torch/autograd.h")
    if "library" not in text.lower():
        includes["torch/library.h"] = []
    folder = parent / f"headers_{digest(repr(includes))}"
    for header, names in includes.items():
        write_once(folder / header, "".join(f"#include <{name}>\n" for name in names).encode())
    return folder


def write_once(path: Path, contents: bytes) -> None:
    """For a path that holds a digest of the contents."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_files(path.parent, {path.name: contents})


def digest(text: str | bytes) -> str:
    return hashlib.sha256(repr(text).encode()).hexdigest()[:16]
