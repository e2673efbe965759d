"""PyTorch writes an extension's sources and bindings as ever. This builds and loads them."""

import ctypes
import importlib.util
import inspect
import linecache
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils import cpp_extension

from refnet.compiler.cuda_cpp import nvcc
from refnet.compiler.patching import Function, Patch, apply
from refnet.emulator.frontends.cuda_runtime import dispatch, library
from refnet.emulator.frontends.torch_device.extensions import calls, compiling
from refnet.emulator.frontends.torch_device.patches import When

_loaded: dict[tuple[str, bool, tuple[bytes, ...], tuple[str, ...]], ModuleType | str] = {}


def _jit_compile(original: Function, *args: Any, **options: Any) -> Any:
    given = inspect.signature(original).bind(*args, **options).arguments
    has_cuda = any(map(cpp_extension._is_cuda_file, given["sources"]))
    if not (has_cuda if given["with_cuda"] is None else given["with_cuda"]):
        return original(*args, **options)
    if given["is_standalone"]:
        raise NotImplementedError("the emulator builds no extension with is_standalone=True")
    if reason := nvcc.why_no_nvcc():
        raise RuntimeError(reason)

    name, is_module = given["name"], given["is_python_module"]
    if given["verbose"]:
        print(f"refnet: building the extension {name} for the emulator", file=sys.stderr)
    objects, flags = _objects(given), _linker_flags(_words(given["extra_ldflags"]))
    key = name, is_module, tuple(objects), tuple(flags)
    if key not in _loaded:
        _loaded[key] = _load(name, library.link(objects, flags), is_module)
    return _loaded[key]


def _objects(given: dict[str, Any]) -> list[bytes]:
    folder, here = Path(given["build_directory"]).absolute(), Path(__file__).parent
    common = [f"-DTORCH_EXTENSION_NAME={given['name']}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    common += [f"-I{os.path.abspath(path.strip())}" for path in given["extra_include_paths"] or []]
    for_host = common + compiling.host_flags(_words(given["extra_cflags"]))
    for_cuda = common + compiling.nvcc_flags(_words(given["extra_cuda_cflags"]))
    for_ours = compiling.host_flags(["-g0"])

    with ThreadPoolExecutor(cpp_extension._get_num_workers(False) or os.cpu_count()) as pool:
        jobs = []
        for source in given["sources"]:
            flags = for_cuda if cpp_extension._is_cuda_file(source) else for_host
            path = _lasting(Path(source).absolute(), folder)
            jobs.append(pool.submit(compiling.compile_quickly, path, flags, folder))
        for path in sorted(here.glob("*.cpp")):
            jobs.append(pool.submit(compiling.compile_object, path, for_ours, here))
        return [job.result() for job in jobs]


def _lasting(source: Path, folder: Path) -> Path:
    """Findings quote the source, and `load_inline` overwrites its files when a name is reused."""
    linecache.checkcache(str(source))
    if source not in (folder / "main.cpp", folder / "cuda.cu"):
        return source
    contents = source.read_bytes()
    copy = source.with_stem(f"{source.stem}_{compiling.digest(contents)}")
    compiling.write_once(copy, contents)
    return copy


def _words(flags: list[str] | None) -> list[str]:
    """PyTorch gives its flags to a shell, so one string may hold several."""
    return shlex.split(" ".join(flags or []))


def _linker_flags(flags: list[str]) -> list[str]:
    """The stand-in takes the place of NVIDIA's libraries, and names any call that it lacks."""
    kept = [
        flag
        for flag in flags
        if not re.fullmatch("-l(cuda(rt|devrt)?(_static)?|c10_cuda|torch_cuda)", flag)
        and not (flag.startswith("-l") and nvcc.library_of(flag[2:]))
    ]
    torch_libraries = ["-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    return [*kept, f"-L{cpp_extension.TORCH_LIB_PATH}", *torch_libraries]


def _load(name: str, path: str, is_module: bool) -> ModuleType | str:
    if not is_module:  # Its operators register themselves as it is loaded.
        ctypes.CDLL(path)
        return path
    # pybind11 keeps a module by its full name, of which only the last part has to be as compiled.
    if version := sum(key[0] == name for key in _loaded):
        name = f"v{version}.{name}"
    loader = ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    return module


PATCHES = (
    Patch(
        "torch.utils.cpp_extension:_jit_compile",
        _jit_compile,
        When.INSTALLED,
        "It would need ninja, CUDA's toolkit and a CUDA build of PyTorch.",
    ),
)


def install() -> None:
    dispatch.CALLS.update({name: f for name, f in vars(calls).items() if dispatch.is_a_call(name)})
    apply(PATCHES, When.INSTALLED)
