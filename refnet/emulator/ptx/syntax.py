"""From PTX text to its functions, variables and statements. See "Syntax" in the PTX ISA.

The text may come from anywhere. So its size is limited, and no pattern here backtracks far.
"""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.literals import TYPES, integer
from refnet.emulator.ptx.source_lines import Line, as_registered, is_the_compilers, quote

MAX_CHARACTERS = 2**24
MAX_STATEMENTS = 500_000  # in the text, and again once a kernel's calls are inlined
MAX_NAMES = 1000  # in one declaration
MAX_NESTING = 100  # of scopes and calls together
MAX_BYTES = {"global": 2**30, "const": 2**22, "shared": 2**22, "local": 2**19, "param": 2**15}

# A declaration may also have a type that NumPy lacks, of which only the size matters here.
DECLARED_TYPES = TYPES | {"bf16": TYPES["b16"], "f16x2": TYPES["b32"], "bf16x2": TYPES["b32"]}


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text.replace("NAME", r"[%$A-Za-z_][\w$]*+"), re.ASCII | re.DOTALL)


_STRING_OR_COMMENT = _pattern(r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)')
_INLINE_ASSEMBLY = _pattern(r"// begin inline asm.*?(?:// end inline asm|\Z)")
_SPACE = _pattern(r"\s*")
_IGNORED = _pattern(
    r"\.version\s++\d++\.\d++|\.address_size\s++64\b|\.section\b[^{]*+\{[^}]*+\}|\.pragma\b[^;]*+;|;"
)
_TARGET = _pattern(r"\.target\s++(?:sm|compute)_(\d{2,3})[a-z]?(?:\s*+,\s*+\w++)*+")
_FILE = _pattern(r'\.file\s++(\d{1,9})\s++"((?:[^"\\\n]|\\.)*+)"(?:\s*+,\s*+\d++)*+')
_LOCATION = _pattern(
    r"\.loc\s++(\d{1,9})\s++(\d{1,9})\s++(\d{1,9})"
    r"(?:\s*+,\s*+function_name[^,]*+,\s*+inlined_at\s++(\d{1,9})\s++(\d{1,9})\s++(\d{1,9}))?"
)
_LINKAGE = r"(?:\.(?P<linkage>visible|extern|weak|common)\s*+)?"
_HEADER = _pattern(
    _LINKAGE + r"\.(?P<kind>entry|func)\b\s*+(?:\((?P<results>[^()]*+)\)\s*+)?(?P<name>NAME)\s*+"
    r"(?:\((?P<parameters>[^()]*+)\))?(?P<directives>(?:[\s\d,]|\.\w++)*+)(?P<end>[;{])"
)
_DECLARATION = _pattern(_LINKAGE + r"(?P<text>\.(?:reg|shared|local|const|global|param)\b[^;]*+);")
_QUALIFIERS = _pattern(r"(?:\s*+\.attribute\([^()]*+\)|\s*+\.align\s++\w++|\s*+\.\w++)++")
_DECLARATOR = _pattern(r"\s*+(NAME)\s*+(?:<(\w++)>|((?:\[\s*+\w*+\s*+\]\s*+){1,8}))?\s*+")
_LABEL = _pattern(r"(NAME)\s*+:(?:\s*+\.(branchtargets|callprototype|calltargets)\b([^;]*+);)?")
_INSTRUCTION = _pattern(r"(?:@\s*+(!?NAME)\s++)?([a-z]\w*+)((?:\.\w[\w:]*+)*+)([^;]*+);")
_OPERAND = r"\{[^{}]*+\}(?:\|NAME)?|\([^()]*+\)|\[[^\[\]]*+\]|[\w$%!|.+-]++"
_OPERANDS = _pattern(rf"(?:{_OPERAND})(?:,(?:{_OPERAND}))*+|")
_ONE_OPERAND = _pattern(_OPERAND)
_GAP = _pattern(r"[\w$\]}]\s++[\w$%@.\[{]")  # two operands with no comma between them
_ITEM = _pattern(r"\{[^{}]*+\}|[^,]++")  # An argument of a call may itself be a vector.
_OPEN, _CLOSE = _pattern(r"\{"), _pattern(r"\}")


@dataclass(eq=False)
class Declaration:
    space: str  # reg, or where in memory
    type: str
    name: str
    size: int | None  # in bytes; None for `name[]`
    count: int | None  # `%r<3>` declares %r0, %r1 and %r2
    initializer: str
    line: int
    vector: int = 1  # `.reg .v2 .f32 v` declares the two registers v.x and v.y


class Statement(NamedTuple):
    """An instruction as it is written, with its operands still as text."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None
    line: int = 0
    is_counted: bool = True  # False for one that the emulator adds, and that a GPU does not need

    @classmethod
    def of(cls, name: str, *operands: str, is_counted: bool = True) -> "Statement":
        opcode, *modifiers = name.split(".")
        return cls(opcode, tuple(modifiers), operands, is_counted=is_counted)

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


class Label(NamedTuple):
    name: str
    targets: list[str]  # if it names a table for `brx.idx`


class Location(NamedTuple):
    place: tuple[int, ...]  # file, line and column
    inlined_at: tuple[int, ...]

    def users_line(self, files: dict[int, str]) -> Line | None:
        """None if it has no line, or lies in one of the compiler's own files."""
        file, number = files.get(self.place[0]), self.place[1]
        return Line(file, number) if file and number and not is_the_compilers(file) else None


Scope = list["Statement | Declaration | Label | Location | Scope"]


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Declaration]
    parameters: list[Declaration]
    directives: str  # such as .maxntid
    body: Scope
    module: "Module"


@dataclass(eq=False)
class Module:
    target: int | None = None  # 80 for sm_80
    files: dict[int, str] = field(default_factory=dict)
    symbols: dict[str, Function | Declaration] = field(default_factory=dict)


def read_module(ptx: str) -> Module:
    if len(ptx) > MAX_CHARACTERS:
        raise LoadError(f"the PTX has {len(ptx):,} characters; the limit is {MAX_CHARACTERS:,}")
    text = _INLINE_ASSEMBLY.sub(_without_locations, ptx.rstrip("\0"))
    scanner = _Scanner(_STRING_OR_COMMENT.sub(_without_comment, text))
    try:
        return _module(scanner)
    except LoadError as error:
        raise LoadError(f"line {scanner.line} of the PTX: {error}") from None


def elements(text: str) -> list[str]:
    """The items of a list such as `{%f1, %f2}` or `(a, b)`, or the text alone."""
    inside = text[1:-1] if text[:1] + text[-1:] in ("{}", "()") else text
    return [item.strip() for item in _ITEM.findall(inside) if item.strip()]


def _without_locations(assembly: re.Match[str]) -> str:
    """LLVM takes each line of inline assembly for a line of source, which misplaces tl.load."""
    return re.sub(r"\n\t\.loc\t[^\n]*+", "\n", assembly[0])


def _without_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text, self._start, self._end, self._statements = text, 0, 0, 0
        self.line = 1  # on which the current statement starts

    def next_statement(self) -> bool:
        start = _SPACE.match(self._text, self._end).end()  # type: ignore[union-attr]
        self.line += self._text.count("\n", self._start, start)
        self._start, self._end, self._statements = start, start, self._statements + 1
        if self._statements > MAX_STATEMENTS:
            raise LoadError(f"there are over {MAX_STATEMENTS:,} statements")
        return start < len(self._text)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._start):
            self._end = match.end()
        return match

    def unexpected(self, expected: str) -> LoadError:
        found = self._text[self._start : self._start + 200].partition("\n")[0]
        return LoadError(f"expected {expected}, not {quote(found)}")


def _module(scanner: _Scanner) -> Module:
    module = Module()
    while scanner.next_statement():
        if match := scanner.take(_DECLARATION):
            for variable in _declarations(match["text"], scanner.line):
                if match["linkage"] != "extern" or variable.space == "shared":
                    module.symbols[variable.name] = variable
        elif (match := scanner.take(_HEADER)) and match["end"] == "{":
            results, parameters = (
                [
                    d
                    for text in elements(match[part] or "")
                    for d in _declarations(text, scanner.line)
                ]
                for part in ("results", "parameters")
            )
            name, is_kernel, body = match["name"], match["kind"] == "entry", _scope(scanner, module)
            module.symbols[name] = Function(
                name, is_kernel, results, parameters, match["directives"], body, module
            )
        elif match:
            pass  # a prototype
        elif match := scanner.take(_TARGET):
            module.target = int(match[1])
        elif not (_take_file(scanner, module) or scanner.take(_IGNORED)):
            raise scanner.unexpected("a function, a variable or a directive of 64-bit PTX")
    return module


def _take_file(scanner: _Scanner, module: Module) -> bool:
    def unescape(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8)]) if escape[1] else escape[2]

    if match := scanner.take(_FILE):
        path = re.sub(rb"\\(?:([0-3][0-7]{2})|(.))", unescape, match[2].encode(errors="replace"))
        module.files[int(match[1])] = as_registered(path.decode(errors="replace"))
    return match is not None


def _scope(scanner: _Scanner, module: Module, depth: int = 0) -> Scope:
    """The statements up to the brace that closes a function or an inner scope."""
    if depth > MAX_NESTING:
        raise LoadError(f"scopes are nested more than {MAX_NESTING} deep")
    scope: Scope = []
    while scanner.next_statement():
        if match := scanner.take(_LOCATION):
            numbers = tuple(int(number) for number in match.groups() if number)
            scope.append(Location(numbers[:3], numbers[3:]))
        elif match := scanner.take(_LABEL):
            scope.append(Label(match[1], elements(match[3]) if match[2] == "branchtargets" else []))
        elif match := scanner.take(_INSTRUCTION):
            scope.append(_instruction(match, scanner.line))
        elif match := scanner.take(_DECLARATION):
            scope += _declarations(match["text"], scanner.line)
        elif scanner.take(_OPEN):
            scope.append(_scope(scanner, module, depth + 1))
        elif scanner.take(_CLOSE):
            return scope
        elif not (scanner.take(_IGNORED) or _take_file(scanner, module)):
            raise scanner.unexpected("an instruction, a label or a declaration")
    raise LoadError("the text ends inside a function; a '}' is missing")


def _instruction(match: re.Match[str], line: int) -> Statement:
    guard, opcode, modifiers, text = match.groups()
    operands = "".join(text.split())
    if _GAP.search(text) or not _OPERANDS.fullmatch(operands):
        raise LoadError(f"cannot read the operands of {quote(match[0])}; is a ',' or ';' missing?")
    # With no clusters or nested kernels, shared::cta is just shared, and likewise for param.
    modifiers = re.sub(r"(shared|param)::(cta|entry|func)\b", r"\1", modifiers)
    parts = tuple(_ONE_OPERAND.findall(operands))
    return Statement(opcode, tuple(modifiers.split(".")[1:]), parts, guard, line)


def _declarations(text: str, line: int) -> list[Declaration]:
    """`.shared .align 4 .f32 tile[16][16], row[16]`, or `.const .u8 table[] = {1, 2}`."""
    unreadable = LoadError(f"cannot read the declaration {quote(text)}")
    if not (qualifiers := _QUALIFIERS.match(text)):
        raise unreadable
    space, *words = re.findall(r"\.(\w+)", qualifiers[0])
    types = [word for word in words if word in DECLARED_TYPES]
    vector = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    if len(types) != 1 or space not in ("reg", *MAX_BYTES):
        raise unreadable

    declarations = []
    names, _, initializer = text[qualifiers.end() :].partition("=")
    for declarator in names.split(",", MAX_NAMES):
        if not (match := _DECLARATOR.fullmatch(declarator)):
            raise unreadable
        name, count, lengths = match[1], match[2], re.findall(r"\[\s*(\w*)", match[3] or "")
        if lengths == [""] and initializer:
            lengths = [str(initializer.count(",") + 1)]
        size = None
        if "" not in lengths:
            size = math.prod(map(integer, lengths)) * vector * DECLARED_TYPES[types[0]].itemsize
        if size and size > (limit := MAX_BYTES.get(space, 32)):
            raise LoadError(f"{quote(name)} has {size:,} bytes; the limit in .{space} is {limit:,}")
        numbered = integer(count) if count else None
        declarations.append(Declaration(space, types[0], name, size, numbered, "", line, vector))
    declarations[-1].initializer = initializer.strip()
    return declarations
