"""Gives each variable that a kernel uses a unique name, an address and its initial bytes."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from refnet.compiler.cuda_cpp.mangling import demangled
from refnet.emulator.errors import LoadError, prefixed
from refnet.emulator.ptx.addresses import DYNAMIC_SHARED_ADDRESS, narrow_addresses, wide_addresses
from refnet.emulator.ptx.literals import constant, integer
from refnet.emulator.ptx.program import Program, Variable
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.ptx.syntax import DECLARED_TYPES, MAX_BYTES, Declaration, Function, Module

MAX_VARIABLES = 10_000

# `generic(table)+8`, or one byte of that address: `0xFF00(generic(table)+8)`
_ADDRESS = re.compile(r"(?:(0[xX]\w+)\()?(?:generic\()?([%$A-Za-z_][\w$]*)\)?(?:\+(\w+))?\)?")


class Linker:
    def __init__(self, program: Program, modules: list[Module]) -> None:
        self._program, self._modules = program, modules
        self._names: dict[Declaration, str] = {}
        self._narrow, self._wide = narrow_addresses(), wide_addresses()
        self._bytes: Counter[str] = Counter()  # by state space
        self._given: Mapping[str, int] = {}
        self._uninitialized: list[tuple[Declaration, Module]] = []

    def find(self, name: str, module: Module) -> tuple[Function | Declaration | None, Module]:
        """A module's own symbol comes before another's of the same name."""
        owner = next((m for m in (module, *self._modules) if name in m.symbols), module)
        return owner.symbols.get(name), owner

    def module_variable(self, name: str, module: Module) -> str | None:
        found, owner = self.find(name, module)
        return self.add(found, owner, found.space) if isinstance(found, Declaration) else None

    def add_first(self, addresses: Mapping[str, int]) -> None:
        """Kernels that begin with the same variables agree on their addresses, and may share them.

        One in global memory gets the address that is given, by which the host knows it.
        One that holds the address of a function stays zero. Only a call through it is refused.
        """
        self._given = addresses
        for name in addresses:
            with suppress(LoadError):
                self.module_variable(name, self._modules[0])

    def call_parameter(self, declared: Declaration, depth: int) -> str:
        """Arguments and results pass through local memory, which calls at one depth share."""
        name = f"{declared.name}$${depth}${declared.size}"
        if name not in self._program.variables:
            self._declare(name, declared, "local", next(self._wide))
        return name

    def add(self, declared: Declaration, module: Module, space: str) -> str:
        name = self._enter(declared, module, space)
        while self._uninitialized:  # an initializer may hold the addresses of further variables
            self._initialize(*self._uninitialized.pop())
        return name

    def _enter(self, declared: Declaration, module: Module, space: str) -> str:
        if declared in self._names:
            return self._names[declared]
        variables = self._program.variables
        name = declared.name + f"$${len(variables)}" * (declared.name in variables)
        if declared.size is None and space == "shared":
            address = DYNAMIC_SHARED_ADDRESS  # every dynamic shared array is the same memory
        elif space in ("shared", "local", "const"):  # their pointers may have only 32 bits
            address = next(itertools.chain(self._narrow, self._wide))
        else:
            address = self._given.get(name) or next(self._wide)
        self._declare(name, declared, space, address)
        self._names[declared] = name
        if declared.initializer:
            self._uninitialized.append((declared, module))
        return name

    def _declare(self, name: str, declared: Declaration, space: str, address: int) -> None:
        program = self._program
        with prefixed(f"line {declared.line} of the PTX"):
            if space == "reg" or (declared.size is None and space != "shared"):
                raise LoadError(f"{quote(declared.name)} is not a variable with a size")
            program.variables[name] = Variable(space, declared.size, address)
            if len(program.variables) > MAX_VARIABLES:
                raise LoadError(f"the kernel uses more than {MAX_VARIABLES:,} variables")
            self._bytes[space] += declared.size or 0
            if self._bytes[space] > MAX_BYTES[space]:
                raise LoadError(f"its .{space} variables have over {MAX_BYTES[space]:,} bytes")

    def _initialize(self, declared: Declaration, module: Module) -> None:
        name, dtype = self._names[declared], DECLARED_TYPES[declared.type]
        items = re.findall(r"[^{},]+", "".join(declared.initializer.split()))
        with prefixed(f"line {declared.line} of the PTX"):
            if len(items) * dtype.itemsize > (declared.size or 0):
                raise LoadError(f"{quote(declared.name)} has more initial values than elements")
            encoded = {item: self._bytes_of(item, dtype, module) for item in dict.fromkeys(items)}
        old = self._program.variables[name]
        initial = b"".join(map(encoded.__getitem__, items))
        self._program.variables[name] = Variable(old.space, old.size, old.address, initial)

    def _bytes_of(self, item: str, dtype: np.dtype, module: Module) -> bytes:
        if (value := constant(item, dtype)) is not None:
            return value.tobytes()
        match = _ADDRESS.fullmatch(item)
        found, owner = self.find(match[2] if match else "", module)
        if isinstance(found, Function):
            raise LoadError(
                f"it uses the address of {quote(demangled(found.name))}, and the emulator "
                "has no virtual functions or pointers to functions"
            )
        if not match or not isinstance(found, Declaration):
            raise LoadError(
                f"the initial value {quote(item)} is no number or address of a variable"
            )
        name = self._enter(found, owner, found.space)
        address = self._program.variables[name].address + integer(match[3] or "0")
        if match[1]:
            address >>= max(integer(match[1]).bit_length() - 8, 0)
        return (address % 256**dtype.itemsize).to_bytes(dtype.itemsize, "little")
