"""From PTX to a Program: one kernel, with its calls inlined and each of its names made unique."""

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from refnet.emulator.codegen.calls import INDIRECT
from refnet.emulator.errors import LoadError, prefixed
from refnet.emulator.ptx import wmma
from refnet.emulator.ptx.call_graph import Call, check_calls
from refnet.emulator.ptx.program import (
    CONVERGENCE_POINTS,
    NAME,
    PRED,
    Instruction,
    Parameter,
    Program,
    elements,
    integer,
)
from refnet.emulator.ptx.source_lines import Line, Origin, code_of, is_the_compilers, quote
from refnet.emulator.ptx.syntax import (
    DECLARED_TYPES,
    MAX_NESTING,
    Declaration,
    Function,
    Label,
    Location,
    Module,
    Scope,
    read_module,
)
from refnet.emulator.ptx.variables import Linker


def parse(ptx: str | Sequence[str], name: str | None = None) -> Program:
    """The kernel of that name. Given several modules, their functions may call one another."""
    modules = [read_module(text) for text in ([ptx] if isinstance(ptx, str) else ptx)]
    return link(modules, find_kernel(modules, name))


def kernels_of(modules: list[Module]) -> dict[str, Function]:
    symbols = (symbol for module in modules for symbol in module.symbols.values())
    return {s.name: s for s in symbols if isinstance(s, Function) and s.is_kernel}


def find_kernel(modules: list[Module], name: str | None) -> Function:
    kernels = kernels_of(modules)
    if name in kernels or (name is None and len(kernels) == 1):
        return kernels[name or next(iter(kernels))]
    raise no_such_kernel(name, list(kernels))


def no_such_kernel(name: str | None, known: list[str]) -> LoadError:
    problem = "name the kernel" if name is None else f"there is no kernel {quote(name)}"
    listed = ", ".join(map(quote, known[:20])) + ", ..." * (len(known) > 20)
    return LoadError(f"{problem}; the kernels are {listed}" if known else "the text has no kernel")


def link(modules: list[Module], kernel: Function, listing: str | None = None) -> Program:
    """`listing` names the PTX's own text, which messages quote if the source is not at hand."""
    program = Program(kernel.name)
    bounds = {
        directive: tuple(integer(size) for size in elements(sizes))
        for directive, sizes in re.findall(r"\.(maxntid|reqntid)([\s\d,]+)", kernel.directives)
    }
    if "maxntid" in bounds:
        program.max_threads = math.prod(bounds["maxntid"][:3])
    if "reqntid" in bounds:
        program.required_block = (*bounds["reqntid"], 1, 1)[:3]

    linker = Linker(program, modules)
    check_calls(kernel, linker)
    names: ChainMap[str, _Meaning] = ChainMap()
    for declared in kernel.parameters:
        if declared.space != "param" or not declared.size:
            raise LoadError(f"line {declared.line} of the PTX: a kernel's parameter has no size")
        names[declared.name] = unique = linker.add(declared, kernel.module, "param")
        program.parameters.append(Parameter(unique, declared.size, declared.type))
    _Inliner(program, linker, listing).write(kernel.body, names, _Frame((kernel,), (), None))
    program.instructions.append(Instruction("ret", (), ()))
    return program


# In a scope a name stands for a unique name, for a table of labels, or for a declaration and the
# scope's suffix. A declaration is entered in the program only if it is used.
_Meaning = str | list[str] | tuple[Declaration, str]


class _Frame(NamedTuple):
    stack: tuple[Function, ...]  # the kernel first, and the function being written last
    caller: Origin
    return_label: str | None


class _Inliner:
    """Writes a function's instructions into the program, and each callee's in place of its call.

    Inner scopes and callees reuse names, so each gets a suffix for its registers and labels.
    """

    def __init__(self, program: Program, linker: Linker, listing: str | None) -> None:
        self._program, self._linker, self._listing = program, linker, listing
        self._suffixes = itertools.chain([""], (f"$${number}" for number in itertools.count()))
        self._origins: dict[tuple[int, ...], Origin] = {}
        self._origin: Origin = ()  # within the function being written
        self._is_merged = False

    def write(self, scope: Scope, outer: ChainMap[str, _Meaning], frame: _Frame) -> None:
        names, suffix = outer.new_child(), next(self._suffixes)
        for label in scope:  # a branch may come before its label
            if isinstance(label, Label):
                names[label.name] = label.targets or label.name + suffix

        for statement in scope:
            if isinstance(statement, Instruction):
                self._write_instruction(statement, names, frame)
            elif isinstance(statement, Location):
                self._origin = self._locate(statement, frame.stack[-1].module) or self._origin
                self._is_merged = statement.place[1] == 0
            elif isinstance(statement, Label):
                self._place(statement.name + suffix)
            elif isinstance(statement, Declaration):
                names[statement.name + "<>" * (statement.count is not None)] = statement, suffix
            else:
                self.write(statement, names, frame)

    def _place(self, label: str) -> None:
        self._program.labels[label] = len(self._program.instructions)

    def _emit(self, like: Instruction, name: str, *operands: str, guard: str | None = None) -> None:
        opcode, *modifiers = name.split(".")
        self._program.instructions.append(
            Instruction(opcode, tuple(modifiers), operands, guard, like.origin, like.ptx_line)
        )

    def _write_instruction(
        self, written: Instruction, names: ChainMap[str, _Meaning], frame: _Frame
    ) -> None:
        def rename(text: str) -> str:
            return NAME.sub(lambda name: self._resolve(name[0], names, frame), text)

        origin = self._origin + frame.caller
        if self._listing and not (origin and code_of(origin[0])):
            origin = (Line(self._listing, written.ptx_line), *origin)
        operands, guard = tuple(map(rename, written.operands)), written.guard
        guard = guard and rename(guard)
        instruction = Instruction(
            written.opcode,
            written.modifiers,
            operands,
            guard,
            origin,
            written.ptx_line,
            self._is_merged,
        )

        if guard and instruction.opcode in ("call", "brx", "wmma", *CONVERGENCE_POINTS):
            skip = f"$skip{next(self._suffixes)}"
            self._emit(instruction, "bra", skip, guard=f"!{guard}".removeprefix("!!"))
            self._write_instruction(replace(written, guard=None), names, frame)
            self._place(skip)
        elif instruction.opcode == "call":
            self._inline(instruction, Call.of(written).name, frame)
        elif instruction.opcode == "wmma":
            with prefixed(f"line {instruction.ptx_line} of the PTX"):
                statements = wmma.lower(instruction, self._program)
            for statement in statements:
                self._emit(instruction, *statement)
        elif instruction.opcode == "ret" and frame.return_label:
            self._emit(instruction, "bra", frame.return_label, guard=guard)
        elif instruction.opcode == "brx" and isinstance(table := names.get(_last(written)), list):
            self._branch_by_index(instruction, [rename(label) for label in table])
        else:
            self._program.instructions.append(instruction)

    def _resolve(self, name: str, names: ChainMap[str, _Meaning], frame: _Frame) -> str:
        """Make a name unique. An undeclared one, such as a special register, is unchanged."""
        module, stem = frame.stack[-1].module, name.rstrip("0123456789")
        meaning = names.get(name)
        if meaning is None and 0 < len(name) - len(stem) <= 20:
            numbered = names.get(f"{stem}<>")
            if isinstance(numbered, tuple) and int(name[len(stem) :]) < (numbered[0].count or 0):
                meaning = numbered
        if meaning is None:
            return self._linker.module_variable(name, module) or name
        if not isinstance(meaning, tuple):
            return meaning if isinstance(meaning, str) else name
        declared, suffix = meaning
        if declared.space == "reg":
            self._program.register_types[name + suffix] = DECLARED_TYPES[declared.type]
            return name + suffix
        if declared.space == "param":
            return self._linker.call_parameter(declared, len(frame.stack))
        return self._linker.add(declared, module, declared.space)

    def _inline(self, call: Instruction, name: str, frame: _Frame) -> None:
        """A .param argument is another name for the caller's variable. A .reg one is copied."""
        results, _, arguments = Call.of(call)
        callee = self._linker.find(name, frame.stack[-1].module)[0]
        if name.startswith("%"):
            return self._emit(call, f"call.{INDIRECT}")
        if not isinstance(callee, Function):
            return self._emit(call, f"call.{name}", *arguments, *results)

        suffix, origin = next(self._suffixes), self._origin
        names: ChainMap[str, _Meaning] = ChainMap()
        copies_out = []
        for formal, actual in zip(
            callee.parameters + callee.results, arguments + results, strict=True
        ):
            names[formal.name] = own = formal.name + suffix if formal.space == "reg" else actual
            if formal.space == "reg":
                self._program.register_types[own] = dtype = DECLARED_TYPES[formal.type]
                move = "mov.pred" if dtype == PRED else f"mov.b{8 * dtype.itemsize}"
                if formal in callee.results:
                    copies_out.append((move, actual, own))
                else:
                    self._emit(call, move, own, actual)

        self._origin, end = (), f"$return{suffix}"
        self.write(callee.body, names, _Frame((*frame.stack, callee), origin + frame.caller, end))
        self._origin = origin
        self._place(end)
        for copy in copies_out:
            self._emit(call, *copy)

    def _branch_by_index(self, branch: Instruction, labels: list[str]) -> None:
        """A switch statement's jump table becomes one comparison for each case."""
        self._program.register_types["$is_case"] = PRED
        for case, label in enumerate(labels):
            self._emit(branch, "setp.eq.u32", "$is_case", branch.operands[0], str(case))
            self._emit(branch, "bra", label, guard="$is_case")
        self._emit(branch, "trap")

    def _locate(self, location: Location, module: Module) -> Origin:
        file, number = module.files.get(location.place[0]), location.place[1]
        own = (Line(file, number),) if file and number and not is_the_compilers(file) else ()
        origin = (own + self._origins.get(location.inlined_at, ()))[-MAX_NESTING:]
        self._origins[location.place] = origin
        return origin


def _last(instruction: Instruction) -> str:
    return "".join(instruction.operands[-1:])
