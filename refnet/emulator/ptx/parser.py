"""From PTX to a Program: one kernel, with its calls inlined and each of its names made unique."""

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.call_graph import Call, check_calls
from refnet.emulator.ptx.literals import BITS, integer
from refnet.emulator.ptx.lowering import lower
from refnet.emulator.ptx.operands import Operand, read_operand
from refnet.emulator.ptx.program import (
    CONVERGENCE_POINTS,
    INDIRECT_CALL,
    Instruction,
    Parameter,
    Program,
)
from refnet.emulator.ptx.source_lines import Line, Origin, code_of, quote
from refnet.emulator.ptx.syntax import (
    MAX_NESTING,
    Declaration,
    Function,
    Label,
    Location,
    Module,
    Scope,
    Statement,
    elements,
    read_module,
)
from refnet.emulator.ptx.variables import Linker

# A name, and perhaps the element of it that is meant, as in `v.x`.
_NAME = re.compile(r"(?<![\w$.%])([%$A-Za-z_][\w$]*)(?:\.([xyzwrgba])\b)?", re.ASCII)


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


def link(
    modules: list[Module],
    kernel: Function,
    listing: str | None = None,
    first_variables: Mapping[str, int] = {},
) -> Program:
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
    linker.add_first(first_variables)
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
        self._operands: dict[str, Operand] = {}  # by their text, which most share with others

    def write(self, scope: Scope, outer: ChainMap[str, _Meaning], frame: _Frame) -> None:
        names, suffix = outer.new_child(), next(self._suffixes)
        for label in scope:  # a branch may come before its label
            if isinstance(label, Label):
                names[label.name] = label.targets or label.name + suffix

        for statement in scope:
            if isinstance(statement, Statement):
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

    def _emit(self, statement: Statement, origin: Origin, line: int) -> None:
        """Add a statement whose names are already unique."""
        try:
            for part in lower(statement, self._program):
                instruction = Instruction(
                    part.opcode,
                    part.modifiers,
                    tuple(map(self._typed, part.operands)),
                    self._typed(part.guard) if part.guard else None,
                    origin,
                    line,
                    self._is_merged,
                    part.is_counted,
                )
                self._program.instructions.append(instruction)
        except LoadError as error:
            raise LoadError(f"line {line} of the PTX: {error}") from None

    def _typed(self, text: str) -> Operand:
        if text not in self._operands:
            program = self._program
            self._operands[text] = read_operand(text, program.register_bits, program.variables)
        return self._operands[text]

    def _write_instruction(
        self, written: Statement, names: ChainMap[str, _Meaning], frame: _Frame
    ) -> None:
        def rename(text: str) -> str:
            return _NAME.sub(
                lambda name: _select(self._resolve(name[1], names, frame), name[2]), text
            )

        origin = self._origin + frame.caller
        if self._listing and not (origin and code_of(origin[0])):
            origin = (Line(self._listing, written.line), *origin)
        emit = partial(self._emit, origin=origin, line=written.line)
        opcode, guard = written.opcode, written.guard and rename(written.guard)
        statement = written._replace(operands=tuple(map(rename, written.operands)), guard=guard)

        if guard and opcode in ("call", "brx", "wmma", *CONVERGENCE_POINTS):
            skip = f"$skip{next(self._suffixes)}"
            emit(Statement("bra", (), (skip,), f"!{guard}".removeprefix("!!")))
            self._write_instruction(written._replace(guard=None), names, frame)
            self._place(skip)
        elif opcode == "call":
            self._inline(Call.of(statement)._replace(name=Call.of(written).name), frame, emit)
        elif opcode == "ret" and frame.return_label:
            emit(Statement("bra", (), (frame.return_label,), guard))
        elif opcode == "brx" and isinstance(table := names.get(_last(written)), list):
            self._branch_by_index(statement.operands[0], list(map(rename, table)), emit)
        else:
            emit(statement)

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
            return self._declare_register(name + suffix, declared)
        if declared.space == "param":
            return self._linker.call_parameter(declared, len(frame.stack))
        return self._linker.add(declared, module, declared.space)

    def _declare_register(self, name: str, declared: Declaration) -> str:
        """A vector register becomes a vector of ordinary registers."""
        if declared.vector == 1:
            self._program.declare(name, BITS[declared.type])
            return name
        parts = [f"{name}${letter}" for letter in "xyzw"[: declared.vector]]
        for part in parts:
            self._program.declare(part, BITS[declared.type])
        return "{" + ",".join(parts) + "}"

    def _inline(self, call: Call, frame: _Frame, emit: Callable[[Statement], None]) -> None:
        """A .param argument is another name for the caller's variable. A .reg one is copied."""
        results, name, arguments = call
        callee = self._linker.find(name, frame.stack[-1].module)[0]
        if name.startswith("%"):
            return emit(Statement.of(f"call.{INDIRECT_CALL}"))
        if not isinstance(callee, Function):
            return emit(Statement.of(f"call.{name}", *arguments, *results))

        suffix, origin = next(self._suffixes), self._origin
        names: ChainMap[str, _Meaning] = ChainMap()
        copies_out = []
        for formal, actual in zip(
            callee.parameters + callee.results, arguments + results, strict=True
        ):
            if formal.space != "reg":
                names[formal.name] = actual
                continue
            names[formal.name] = own = self._declare_register(formal.name + suffix, formal)
            move = "mov" + f".v{formal.vector}" * (formal.vector > 1)
            move += ".pred" if formal.type == "pred" else f".b{BITS[formal.type]}"
            if formal in callee.results:
                copies_out.append(Statement.of(move, actual, own))
            else:
                emit(Statement.of(move, own, actual))

        self._origin, end = (), f"$return{suffix}"
        self.write(callee.body, names, _Frame((*frame.stack, callee), origin + frame.caller, end))
        self._origin = origin
        self._place(end)
        for copy in copies_out:
            emit(copy)

    def _branch_by_index(
        self, index: str, labels: list[str], emit: Callable[[Statement], None]
    ) -> None:
        """A switch statement's jump table becomes one comparison for each case."""
        self._program.declare("$is_case", 1)
        for case, label in enumerate(labels):
            emit(Statement.of("setp.eq.u32", "$is_case", index, str(case)))
            emit(Statement("bra", (), (label,), "$is_case"))
        emit(Statement.of("trap"))

    def _locate(self, location: Location, module: Module) -> Origin:
        line = location.users_line(module.files)
        own = (line,) if line else ()
        origin = (own + self._origins.get(location.inlined_at, ()))[-MAX_NESTING:]
        self._origins[location.place] = origin
        return origin


def _last(statement: Statement) -> str:
    return "".join(statement.operands[-1:])


def _select(operand: str, letter: str | None) -> str:
    """One element of a vector register. A special register such as %tid.x keeps its letter."""
    if letter is None:
        return operand
    position, parts = "xyzwrgba".index(letter) % 4, elements(operand)
    return parts[position] if len(parts) > max(position, 1) else f"{operand}.{letter}"
