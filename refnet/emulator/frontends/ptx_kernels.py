"""Kernels that come as PTX, from any compiler, and that are called as C functions are."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from refnet._util.tables import printable
from refnet.compiler.architectures import ARCHITECTURES, Architecture, architecture
from refnet.compiler.availability import has_nvvm
from refnet.compiler.cuda_cpp.mangling import demangled, variable_name
from refnet.compiler.numba import linking
from refnet.emulator.errors import KernelError, LoadError
from refnet.emulator.frontends.c_arguments import CParameter, as_declared, lenient, marshal
from refnet.emulator.frontends.cpp_signatures import (
    kernel_name,
    kernel_names,
    parameters_of,
    symbols_named,
)
from refnet.emulator.ptx.parser import kernels_of, link, no_such_kernel
from refnet.emulator.ptx.program import Program
from refnet.emulator.ptx.source_lines import quote, register_text
from refnet.emulator.ptx.syntax import MAX_CHARACTERS, Function, read_module
from refnet.emulator.runtime.launch import CompiledKernel, Options, execute
from refnet.emulator.runtime.memory import Memory


@dataclass(eq=False, repr=False)
class LoadedKernel:
    """What `load_cuda` and `load_ptx` give, for `emulate` to launch."""

    ptx: str
    _compiled: CompiledKernel
    _parameters: list[CParameter]
    _arch: Architecture  # the one that it runs on, unless `emulate` is told otherwise
    _target: int  # the oldest that its PTX runs on: 80 for sm_80
    _recompile: Callable[[Architecture], "LoadedKernel"] | None = None

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self._parameters)
        return f"<kernel {self._compiled.name}({names}) for {self._arch}>"

    def __getitem__(self, configuration: Any) -> NoReturn:
        raise TypeError("launch it as emulate(kernel)[blocks, threads](*args)")

    def variable(self, name: str, dtype: DTypeLike = np.uint8) -> np.ndarray:
        """A `__device__` or `__constant__` variable that the kernel uses, to read or to fill."""
        compiled = self._compiled
        by_name = {compiled.variable_names[s]: data for s, data in compiled.variables.items()}
        if not name or name not in by_name:
            known = ", ".join(map(quote, filter(None, by_name))) or "none"
            raise ValueError(f"the kernel uses no variable {quote(name)}; it uses {known}")
        return by_name[name].view(dtype)


def load_ptx(text: str | os.PathLike[str], name: str | None = None) -> LoadedKernel:
    """A kernel in PTX, or in a file of it, for `emulate`. The name is optional if there is one.

    The name is the symbol, or as C++ writes it, such as "reduce<float, 256>". It may leave out
    namespaces and template arguments if only one kernel is then meant.
    """
    ptx = read_source("load_ptx", text, ".ptx").decode(errors="replace")
    modules = [read_module(ptx)]
    kernel = _find(kernels_of(modules), name)
    program = link(modules, kernel, listing=register_text(ptx))

    target, arch = modules[0].target or 0, architecture()
    if not runs_on(target, arch):
        arch = next((a for a in ARCHITECTURES.values() if runs_on(target, a)), arch)
    declared = map(as_declared, program.parameters)
    parameters = list(map(lenient, parameters_of(program, modules[0]), declared))
    compiled = compiled_kernel(ptx, program, kernel_name(program.name), compiler=None)
    return LoadedKernel(ptx, compiled, parameters, arch, target)


def _find(kernels: dict[str, Function], name: str | None) -> Function:
    if not isinstance(name, str | None):
        raise TypeError(f"load_ptx: the name is {name!r}; expected a string")
    if name in kernels:
        return kernels[name]
    meant = list(kernels) if name is None else symbols_named(name, kernels)
    if len(meant) == 1:
        return kernels[meant[0]]
    names = kernel_names(kernels)
    if name is None or not meant:
        raise no_such_kernel(name, list(names.values()))
    choices = ", ".join(quote(names[symbol]) for symbol in meant[:20])
    raise LoadError(f"several kernels have that name; choose from {choices}")


def read_source(caller: str, source: Any, suffix: str) -> bytes:
    if isinstance(source, os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read(MAX_CHARACTERS + 1)
    if not isinstance(source, str | bytes):
        raise TypeError(f"{caller}: got {type(source).__name__}; expected text or a pathlib.Path")
    if len(source) > MAX_CHARACTERS:
        raise LoadError(f"{caller}: the text is over the limit of {MAX_CHARACTERS:,} characters")
    data = source.encode(errors="replace") if isinstance(source, str) else source
    if data.endswith(suffix.encode()) and b"\n" not in data:
        raise LoadError(f"{caller}: a string is taken as source; pass a file as a pathlib.Path")
    if b"\0" in data.rstrip(b"\0"):
        raise LoadError(f"{caller}: the source is binary, or UTF-16; expected text in UTF-8")
    return data.rstrip(b"\0").removeprefix(codecs.BOM_UTF8)


def compiled_kernel(ptx: str, program: Program, name: str, compiler: str | None) -> CompiledKernel:
    return CompiledKernel(
        program,
        name=printable(name),
        title=name,
        max_shared_bytes=None,
        resources=partial(linking.ptx_resources, ptx, program.name) if has_nvvm() else None,
        compiler=compiler,
        variable_names={symbol: _source_name(symbol) for symbol in program.variables},
    )


def _source_name(symbol: str) -> str:
    """Strings, a function's local arrays and the parameters of calls have made-up names."""
    return "" if "$" in symbol or symbol.startswith("__") else variable_name(symbol)


def _full_name(symbol: str) -> str:
    """nvcc puts a file's private variables in a namespace whose name changes with each run."""
    return re.sub(r"_INTERNAL_\w+::", "", demangled(symbol))


def runs_on(target: int, arch: Architecture) -> bool:
    return divmod(target, 10) <= arch.cc


def launch(kernel: LoadedKernel, options: Options, configuration: Any, *args: Any) -> None:
    if kernel._recompile and options.arch != kernel._arch:
        kept = {_full_name(s): data for s, data in kernel._compiled.variables.items()}
        kernel = kernel._recompile(options.arch)
        own = kernel._compiled.variables
        own |= {s: kept.get(_full_name(s), own[s]) for s in own if _source_name(s)}
    compiled, parameters = kernel._compiled, kernel._parameters
    if len(args) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise TypeError(
            f"{compiled.name} takes {len(parameters)} arguments, not {len(args)}: ({names})"
        )
    if not runs_on(kernel._target, options.arch):
        raise KernelError(
            f"kernel {compiled.name} is compiled for sm_{kernel._target}, "
            f"and so cannot run on {options.arch}"
        )
    memory = Memory()
    values = [marshal(*pair, memory) for pair in zip(parameters, args, strict=True)]
    execute(compiled, configuration, values, memory, options)
