"""From PTX text to a Program. It reads the PTX that NVVM writes, not all of PTX."""

import codecs
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from refnet.emulator.errors import KernelError
from refnet.emulator.program import TYPES, Instruction, Line, Origin, Program, Variable, elements

_HEADER = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<bounds>[^;{]*)\{"
)
_VARIABLE = re.compile(
    r"\.(?P<space>shared|local|const|global)\s+\.align \d+\s+\.(?P<type>\w+)\s+(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{(?P<initial>[\d,\s]*)\})?\s*;"
)
_TOKEN = re.compile(r"\s*([{}]|\.loc\s[^\n]*|[\w$]+:|[^;]*;)")  # scope, line, label, statement
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w$.%])[%$A-Za-z_][\w$]*")


class _Function(NamedTuple):
    header: re.Match[str]
    tokens: list[str]


def parse(ptx: str) -> Program:
    files = {
        int(number): codecs.escape_decode(path)[0].decode(errors="replace")
        for number, path in re.findall(r'\.file\s+(\d+) "(.*)"', ptx)
    }
    ptx = re.sub(r"//.*", "", ptx)
    functions = {h["name"]: _Function(h, _body(ptx, h.end())) for h in _HEADER.finditer(ptx)}
    entry = next(function for function in functions.values() if function.header["kind"] == "entry")

    bounds = re.search(r"\.maxntid ([\d, ]+)", entry.header["bounds"])
    program = Program(
        parameters=_declared_names(entry.header["parameters"]),
        max_threads=math.prod(map(int, bounds[1].split(","))) if bounds else None,
        # Numba declares an environment for each function, and uses none of them.
        variables={
            match["name"]: _variable(match)
            for match in _VARIABLE.finditer(ptx)
            if "NumbaEnv" not in match["name"]
        },
    )
    _Writer(program, functions, files).write(entry, {}, (), ())
    return program


def _body(ptx: str, position: int) -> list[str]:
    tokens, depth = [], 1
    while token := _TOKEN.match(ptx, position):
        depth += {"{": 1, "}": -1}.get(token[1], 0)
        if depth == 0:
            break
        tokens.append(token[1])
        position = token.end()
    return tokens


def _declared_names(declarations: str | None) -> list[str]:
    return [item.split()[-1].partition("[")[0] for item in elements(declarations or "")]


def _variable(match: re.Match[str]) -> Variable:
    dtype = TYPES[match["type"]]
    size = None if match["count"] == "" else int(match["count"] or 1) * dtype.itemsize
    initial = np.array([int(item) for item in re.findall(r"\d+", match["initial"] or "")], dtype)
    return Variable(match["space"], size, initial.tobytes())


def _instruction(statement: str, origin: Origin) -> Instruction:
    guard = None
    if statement.startswith("@"):
        guard, statement = statement[1:].split(maxsplit=1)
    name, *rest = statement.split(maxsplit=1)
    opcode, *modifiers = name.split(".")
    operands = tuple(operand.strip() for operand in _OPERAND.findall("".join(rest)))
    return Instruction(opcode, tuple(modifiers), operands, guard, origin)


class _Writer:
    """Writes a function's instructions into the program, and each callee's in place of its call.

    Inner scopes and callees reuse names, so each gets a suffix for its registers and labels.
    """

    def __init__(
        self, program: Program, functions: dict[str, _Function], files: dict[int, str]
    ) -> None:
        self._program, self._functions, self._files = program, functions, files
        self._suffixes = (f"${number}" for number in itertools.count())
        self._origins: dict[tuple[int, ...], Origin] = {}

    def write(
        self, function: _Function, names: dict[str, str], caller: Origin, active: tuple[str, ...]
    ) -> None:
        program, origin = self._program, caller
        suffix = next(self._suffixes) if active else ""
        labels = {token[:-1]: token[:-1] + suffix for token in function.tokens if token[-1] == ":"}
        scopes = [(names | labels, suffix)]

        for token in function.tokens:
            names = scopes[-1][0]
            if token == "{":
                scopes.append((dict(names), next(self._suffixes)))
            elif token == "}":
                scopes.pop()
            elif token.startswith(".loc") and token[4].isspace():
                origin = (self._origin(token) or origin[: len(origin) - len(caller)]) + caller
            elif token[-1] == ":":
                program.labels[names[token[:-1]]] = len(program.instructions)
            elif token.startswith((".reg", ".param")):
                self._declare(token[:-1], *scopes[-1])
            elif token[0] not in ".;":
                instruction = _renamed(_instruction(token[:-1], origin), names)
                if instruction.opcode == "call":
                    self._call(instruction, (*active, function.header["name"]))
                elif instruction.opcode == "ret" and active:
                    jump = Instruction("bra", (), (f"return{suffix}",), instruction.guard, origin)
                    program.instructions.append(jump)
                else:
                    program.instructions.append(instruction)
        if active:
            program.labels[f"return{suffix}"] = len(program.instructions)

    def _declare(self, statement: str, names: dict[str, str], suffix: str) -> None:
        if statement.startswith(".param"):
            names.update({name: name + suffix for name in _declared_names(statement)})
            return
        _, type_name, declared = statement.replace(".reg.", ".reg .").split(maxsplit=2)
        for item in elements(declared):
            stem, _, count = item.rstrip(">").partition("<")  # %r<3> is %r0, %r1 and %r2
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                self._program.register_types[name + suffix] = TYPES[type_name[1:]]
                if suffix:
                    names[name] = name + suffix

    def _call(self, call: Instruction, active: tuple[str, ...]) -> None:
        results = elements(call.operands[0]) if call.operands[0].startswith("(") else []
        name, *rest = call.operands[bool(results) :]
        if name not in self._functions or name in active or call.guard:
            raise KernelError(
                f"the emulator cannot run the PTX instruction 'call' of {name!r}, "
                "which is recursive, or like print() is not part of the kernel's own code"
            )
        callee = self._functions[name]
        formal = [
            n for part in ("results", "parameters") for n in _declared_names(callee.header[part])
        ]
        actual = results + elements("".join(rest))
        self.write(callee, dict(zip(formal, actual, strict=True)), call.origin, active)

    def _origin(self, directive: str) -> Origin:
        """`.loc FILE LINE COLUMN`, which may go on to say at which such place it was inlined."""
        place, *inlined_at = (
            tuple(map(int, numbers)) for numbers in re.findall(r"\s(\d+) (\d+) (\d+)", directive)
        )
        callers = self._origins.get(inlined_at[0], ()) if inlined_at else ()
        own = (Line(self._files[place[0]], place[1]),) if place[1] else ()
        self._origins[place] = own + callers
        return own + callers


def _renamed(instruction: Instruction, names: dict[str, str]) -> Instruction:
    def rename(text: str) -> str:
        return _NAME.sub(lambda name: names.get(name[0], name[0]), text)

    operands, guard = tuple(map(rename, instruction.operands)), instruction.guard
    return Instruction(
        instruction.opcode,
        instruction.modifiers,
        operands,
        guard and rename(guard),
        instruction.origin,
    )
