"""The kernels and variables of each object file, which registers them before `main` begins."""

import ctypes
import re
import struct
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from refnet.compiler.cuda_cpp import nvcc
from refnet.emulator.errors import prefixed
from refnet.emulator.frontends.c_arguments import CParameter
from refnet.emulator.frontends.cpp_signatures import kernel_name, parameters_of
from refnet.emulator.frontends.cuda_runtime.errors import Mistake, Unsupported
from refnet.emulator.frontends.device.memory import Allocation
from refnet.emulator.frontends.ptx_kernels import compiled_kernel
from refnet.emulator.ptx.parser import find_kernel, link
from refnet.emulator.ptx.syntax import Module, read_module
from refnet.emulator.runtime.launch import CompiledKernel


@dataclass(eq=False)
class ObjectFile:
    ptx: str
    variables: dict[str, Allocation] = field(default_factory=dict)  # the host's, by symbol
    # Those that only kernels know, such as a function's statics, by symbol and initial bytes.
    own_variables: dict[tuple[str, bytes], np.ndarray] = field(default_factory=dict)

    @cached_property
    def module(self) -> Module:
        return read_module(self.ptx)

    @property
    def addresses(self) -> dict[str, int]:
        return {symbol: variable.address for symbol, variable in self.variables.items()}


@dataclass(eq=False)
class Kernel:
    file: ObjectFile
    symbol: str
    max_dynamic_shared_bytes: int | None = None  # if the program has opted in to more than usual

    @cached_property
    def compiled(self) -> CompiledKernel:
        file, name = self.file, kernel_name(self.symbol)
        with prefixed(f"kernel {name}"):
            function = find_kernel([file.module], self.symbol)
            program = link([file.module], function, first_variables=file.addresses)
            compiled = compiled_kernel(file.ptx, program, name, compiler="nvcc")
        compiled.resources = partial(nvcc.resources, file.ptx, self.symbol)
        for symbol, data in compiled.variables.items():
            if symbol in file.variables:
                compiled.variables[symbol] = file.variables[symbol].data
            else:
                key = symbol, program.variables[symbol].initial
                compiled.variables[symbol] = file.own_variables.setdefault(key, data)
        return compiled

    @cached_property
    def parameters(self) -> list[CParameter]:
        return parameters_of(self.compiled.program, self.file.module)

    @cached_property
    def has_system_scope(self) -> bool:
        """Whether it uses atomicAdd_system, __threadfence_system or the like."""
        return any("sys" in step.modifiers for step in self.compiled.program.instructions)


# The runtime knows each by the address of something that nvcc made for it on the host.
files: dict[int, ObjectFile] = {}
kernels: dict[int, Kernel] = {}
variables: dict[int, Allocation] = {}


def ptx_in(wrapper: int) -> str:
    """A wrapper points to a fat binary, whose header gives its size. See fatbinary_section.h."""
    _, _, start = struct.unpack("iiQ", ctypes.string_at(wrapper, 16))
    _, _, header_size, size = struct.unpack("IHHQ", ctypes.string_at(start, 16))
    found = re.search(rb"\.version [^\0]+", ctypes.string_at(start + header_size, size))
    if not found:
        raise Unsupported("an object file holds no PTX as text. Leave out nvcc's -code")
    return found[0].decode(errors="replace")


def kernel_of(function: int) -> Kernel:
    if function not in kernels:
        raise Mistake("is given a function that is no kernel", "InvalidDeviceFunction")
    return kernels[function]


def variable_of(symbol: int) -> Allocation:
    if symbol not in variables:
        raise Mistake(
            "is given no __device__ or __constant__ variable. Pass the variable itself, and not "
            "its address or its name",
            "InvalidSymbol",
        )
    return variables[symbol]
