"""Kernels in CUDA C++: compiling one, and learning the names and types of its parameters."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from refnet._util.dtypes import dtype_named
from refnet.compiler.architectures import Architecture, architecture
from refnet.compiler.availability import require_nvidia_compiler
from refnet.compiler.cuda_cpp import nvcc, nvrtc
from refnet.compiler.cuda_cpp.mangling import function_name
from refnet.compiler.numba.linking import ptx_resources
from refnet.emulator.errors import LoadError
from refnet.emulator.frontends.c_arguments import CParameter, typed
from refnet.emulator.frontends.cpp_signatures import (
    KERNEL,
    expression_for,
    kernel_name,
    kernel_names,
    parameters_of,
    symbols_named,
    without_comments,
)
from refnet.emulator.frontends.host_code import compile_kernels
from refnet.emulator.frontends.ptx_kernels import LoadedKernel, compiled_kernel, read_source
from refnet.emulator.ptx.parser import find_kernel, kernels_of, link, no_such_kernel
from refnet.emulator.ptx.program import Program
from refnet.emulator.ptx.source_lines import register_text
from refnet.emulator.ptx.syntax import Module, read_module
from refnet.emulator.ptx.variables import Linker

Folder = str | os.PathLike[str]

_TYPES = "refnet_parameter_types"  # a variable in the PTX; see refnet_prelude.cuh
_LETTERS_THAT_NUMPY_LACKS = {
    "E": "bfloat16",
    "x": "float8_e4m3fn",
    "y": "float8_e5m2",
}
_KERNEL = "refnet_kernel"  # a variable in nvcc's PTX, whose value is the kernel's symbol
# These are looked for in the source, and in NVRTC's message, which quotes headers too.
_SIGNS_OF_HOST_CODE = re.compile(
    r"<<<|\bint\s+main\s*\(|\b__host__\b(?!\s*__device__)|(cannot|could not) open source file"
    r"|\bcuda(Malloc|Free|Mem|Launch|Stream|Event|Error|Func|DeviceSynchronize)"
)

# It takes more lines for the source's end and a kernel's name, and gives the PTX and the symbol.
_Compiler = Callable[[bytes, str | None], tuple[str, str | None]]


def load_cuda(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    include_dirs: Iterable[Folder] | Folder = (),
    defines: Mapping[str, object] | None = None,
    options: Iterable[str] | str = (),
    arch: str | None = None,
) -> LoadedKernel:
    """A kernel in CUDA C++, or in a file of it, compiled for `emulate`.

    `name` is as C++ would write it, such as "reduce<float, 256>", and is optional if there is one
    kernel. `defines` are macros, of which one with the value None is merely defined. `options` are
    further ones of the compiler's, such as "--use_fast_math". That is NVRTC, or nvcc if the source
    has host code.
    """
    require_nvidia_compiler("load_cuda")
    if not isinstance(name, str | None):
        raise TypeError(f"load_cuda: the name is {name!r}; expected a string")
    code = read_source("load_cuda", source, ".cu")
    if isinstance(source, os.PathLike):
        file_name = str(Path(source).resolve())
    else:
        file_name = register_text(code.decode(errors="replace"))
    macros, flags = _macros(defines or {}), _flags(include_dirs, options)
    if "NDEBUG" in (defines or {}):  # The compiler defines assert before it reads the macros.
        flags.append("-DNDEBUG")
    build = cache(partial(_build, _Source(macros, code, file_name, flags), name))
    return replace(build(architecture(arch)), _recompile=build)


class _Source(NamedTuple):
    macros: bytes
    code: bytes
    file_name: str
    flags: list[str]


def _build(source: _Source, name: str | None, arch: Architecture) -> LoadedKernel:
    compiler, (ptx, symbol, name) = _with_either_compiler(source, name, arch)
    modules = [read_module(ptx)]
    program = link(modules, find_kernel(modules, symbol))
    parameters = _typed(parameters_of(program, modules[0]), _parameter_types(modules))
    compiled = compiled_kernel(ptx, program, name, compiler)
    # This option is for the assembler, and leaves no trace in the PTX.
    if limits := re.findall(r"-maxrregcount[= ](\d+)", " ".join(source.flags)):
        compiled.resources = partial(ptx_resources, ptx, symbol, max_registers=int(limits[-1]))
    return LoadedKernel(ptx, compiled, parameters, arch, modules[0].target or 0)


def _with_either_compiler(
    source: _Source, name: str | None, arch: Architecture
) -> tuple[str, tuple[str, str, str]]:
    """NVRTC is much the quicker, so nvcc gets only a source with host code that NVRTC refuses."""
    text = without_comments(source.code.decode(errors="replace"))
    declared = list(dict.fromkeys(match["name"] for match in KERNEL.finditer(text)))
    if name is None and len(declared) == 1:
        (name,) = declared
    try:
        return "NVRTC", _compile(partial(_with_nvrtc, source, arch), name, declared)
    except nvrtc.CompileError as error:
        message = str(error)
    if _SIGNS_OF_HOST_CODE.search(text + message):
        if reason := nvcc.why_no_nvcc():
            first = next((line for line in message.splitlines() if "error" in line), message)
            raise LoadError(f"NVRTC does not compile the source: {first}\n{reason}")
        try:
            return "nvcc", _compile(partial(_with_nvcc, source, arch), name, declared)
        except nvrtc.CompileError as error:
            message = str(error)
    separator = "\n" if "\n" in message else " "
    raise LoadError(f"the source does not compile:{separator}{message}")


def _with_nvrtc(
    source: _Source, arch: Architecture, ending: bytes, name: str | None
) -> tuple[str, str | None]:
    flags = [
        f"--gpu-architecture=compute_{arch.cc[0]}{arch.cc[1]}",
        *("--generate-line-info", "--device-as-default-execution-space", *source.flags),
    ]
    code = source.macros + b"#line 1\n" + source.code + ending
    ptx, symbol = nvrtc.compile_source(code, source.file_name, flags, kernel=name)
    return ptx.decode().rstrip("\0"), symbol


def _with_nvcc(
    source: _Source, arch: Architecture, ending: bytes, name: str | None
) -> tuple[str, str | None]:
    if os.path.isfile(source.file_name):  # Including it lets it find the headers beside it.
        code = os.fsencode(f'#line 1 "load_cuda"\n#include "{source.file_name}"')
    else:
        code = f'#line 1 "{source.file_name}"\n'.encode() + source.code
    if name:  # Taking a template's address instantiates it.
        ending += f"__device__ auto {_KERNEL} = {name};\n".encode()
    code = source.macros + code + b'\n#line 1 "name"\n' + ending
    ptx = compile_kernels(code, source.flags, arch)
    symbol = re.search(rf"\b{_KERNEL} = ([\w$]+);", ptx)
    return ptx, symbol[1] if symbol else None


def _flags(include_dirs: Iterable[Folder] | Folder, options: Iterable[str] | str) -> list[str]:
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else list(include_dirs)
    for folder in folders:
        if not Path(folder).is_dir():
            raise NotADirectoryError(f"load_cuda: include_dirs has {folder!r}, which is no folder")
    return [
        f"--pre-include={nvrtc.HEADERS / 'refnet_prelude.cuh'}",
        *(f"-I{Path(folder).resolve()}" for folder in folders),
        *(options.split() if isinstance(options, str) else options),
    ]


def _macros(defines: Mapping[str, object]) -> bytes:
    """Lines to go before the source. With -D, a macro named T would break NVRTC's own header."""
    if not isinstance(defines, Mapping):
        raise TypeError("load_cuda: expected defines as a dict, such as {'TILE': 16}")
    lines = []
    for macro, value in defines.items():
        text = "1" if value is None else str(value).lower() if isinstance(value, bool) else value
        lines.append(f"#define {macro} {text}\n")
    return "".join(lines).encode()


def _compile(compiler: _Compiler, name: str | None, declared: list[str]) -> tuple[str, str, str]:
    """The PTX, the kernel's symbol in it, and its name. A CompileError is the source's fault."""

    def ask_for(kernel: str) -> tuple[str, str]:
        question = f"\n\n__device__ auto {_TYPES} = refnet_types::of({kernel});\n"
        ptx, symbol = compiler(question.encode(), kernel)
        return ptx, symbol or kernel

    failure = None
    if name:
        try:
            return *ask_for(name), name
        except nvrtc.CompileError as error:
            failure = error

    # Either the source or the name is at fault, and compiling the source alone tells which.
    compiled = kernel_names(kernels_of([read_module(compiler(b"", None)[0])]))
    templates = [own for own in declared if own not in map(function_name, compiled)]
    known = templates + list(compiled.values())
    meant = list(compiled) if name is None else symbols_named(name, compiled)
    if len(meant) == 1 and (name or not templates):
        with suppress(nvrtc.CompileError):
            return *ask_for(expression_for(meant[0])), kernel_name(meant[0])
    if name and failure and _unqualified(name) in map(_unqualified, known):
        advice = (
            "A template needs its arguments, as in 'reduce<float, 256>', "
            "and an overload its type, as in '(void (*)(float*)) scale'"
        )
        raise LoadError(f"{name!r} does not compile as one kernel. {advice}:\n{failure}")
    raise no_such_kernel(name, known)


def _unqualified(name: str) -> str:
    return re.split("[<(]", name)[0].rpartition("::")[2].strip()


def _parameter_types(modules: list[Module]) -> str:
    scratch = Program(_TYPES)
    Linker(scratch, modules).module_variable(_TYPES, modules[0])
    return scratch.variables[_TYPES].initial.decode()


def _typed(named: list[CParameter], types: str) -> list[CParameter]:
    """The compiler also knows what a symbol does not tell, such as what a typedef stands for."""
    parameters = []
    for position, parameter in enumerate(named):
        star, letter, length = (types[row * len(named) + position] for row in range(3))
        type_name = _LETTERS_THAT_NUMPY_LACKS.get(letter, letter)
        dtype = None if letter == "V" else dtype_named(type_name)
        parameters.append(typed(parameter, dtype, star == "*", int(length)))
    return parameters
