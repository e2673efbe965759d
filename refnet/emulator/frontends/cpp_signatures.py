"""What PTX leaves out of a C++ kernel's signature: its name, and its parameters' names and types.

The symbol spells the name and the types. The parameters' names are only in the source, to which the
PTX's line information points. What neither tells stays as the PTX declares it.
"""

import re
from collections.abc import Iterable

from refnet._util.dtypes import dtype_named
from refnet.compiler.cuda_cpp.mangling import demangled, function_name, qualified_name
from refnet.emulator.frontends.c_arguments import CParameter, as_declared, typed
from refnet.emulator.ptx.program import Parameter, Program
from refnet.emulator.ptx.source_lines import text_of
from refnet.emulator.ptx.syntax import Function, Location, Module

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
# After __global__ come words such as void, and attributes such as __launch_bounds__(256).
KERNEL = re.compile(
    r"__global__\s(?:\s|(?!__global__)\w++(?!\s*+\()|__\w+\s*+\((?:[^()]|\([^()]*+\))*+\))*+"
    r"(?P<name>\w++)\s*+\((?P<parameters>(?:[^()]|\([^()]*+\))*+)\)"
)
_QUALIFIER = re.compile(r"\b(const|volatile|restrict|__restrict(__)?|__grid_constant__)\b")

# Each type that an array's elements may have, as a symbol spells it.
_NUMBERS = {
    **{"bool": "?", "char": "i1", "signed char": "i1", "unsigned char": "u1"},
    **{"short": "i2", "unsigned short": "u2", "int": "i4", "unsigned int": "u4"},
    **{"long": "i8", "unsigned long": "u8", "long long": "i8", "unsigned long long": "u8"},
    **{"float": "f4", "double": "f8", "__half": "f2", "__nv_bfloat16": "bfloat16"},
    **{"__nv_fp8_e4m3": "float8_e4m3fn", "__nv_fp8_e5m2": "float8_e5m2"},
}
_VECTORS = {
    "__half2": ("__half", 2),
    "__nv_bfloat162": ("__nv_bfloat16", 2),
    **{
        f"__nv_fp8x{n}_{bits}": (f"__nv_fp8_{bits}", n) for n in (2, 4) for bits in ("e4m3", "e5m2")
    },
    **{
        element.replace("unsigned ", "u").replace(" ", "") + suffix: (element, int(suffix[0]))
        for element in _NUMBERS
        if element.endswith(("short", "int", "long", "float", "double"))
        for suffix in ("1", "2", "3", "4", "4_16a", "4_32a")
    },
}
# Other names that a source may have for those types.
_ALIASES = {
    **{"half": "__half", "half2": "__half2", "unsigned": "unsigned int", "uint": "unsigned int"},
    **{"nv_bfloat16": "__nv_bfloat16", "nv_bfloat162": "__nv_bfloat162"},
    **{"int8_t": "signed char", "int16_t": "short", "int32_t": "int", "int64_t": "long"},
    **{"uint8_t": "unsigned char", "uint16_t": "unsigned short", "uint32_t": "unsigned int"},
    **{"uint64_t": "unsigned long", "size_t": "unsigned long"},
}
_ALIAS = re.compile(rf"\b(?:std::)?({'|'.join(_ALIASES)})\b(?!\s+(?:char|short|int|long)\b)")


def kernel_name(symbol: str) -> str:
    """As C++ writes it, such as `reduce<float, 256>`."""
    return _signature(symbol)[0]


def kernel_names(symbols: Iterable[str]) -> dict[str, str]:
    """The name for each symbol. Overloads share a name, so theirs have their types too."""
    names = {symbol: kernel_name(symbol) for symbol in symbols}
    sharing: dict[str, list[str]] = {}
    for symbol, name in names.items():
        sharing.setdefault(name, []).append(symbol)
    return {s: name if len(sharing[name]) == 1 else _with_types(s) for s, name in names.items()}


def symbols_named(name: str, symbols: Iterable[str]) -> list[str]:
    """A name may leave out outer namespaces, and template arguments. One that does not is best."""
    wanted = _canonical(name)
    spellings = {
        symbol: [_canonical(own(symbol)) for own in (_with_types, kernel_name, qualified_name)]
        for symbol in symbols
    }
    return [symbol for symbol, own in spellings.items() if wanted in own] or [
        symbol
        for symbol, own in spellings.items()
        if any(spelling.endswith(f"::{wanted}") for spelling in own)
    ]


def expression_for(symbol: str) -> str:
    """C++ that means this kernel alone, even if a function of the host's has the same name."""
    name, types = _signature(symbol)
    return f"::{name}" if types is None else f"(void (*)({', '.join(types)})) ::{name}"


def parameters_of(program: Program, module: Module) -> list[CParameter]:
    """One whose type cannot be learnt is lenient, and if it has 64 bits may be a pointer."""
    written = _declarations(program, module)
    types = _signature(program.name)[1]
    if types is None:  # The symbol of an extern "C" kernel is its bare name.
        types = [type_name for type_name, _ in written]
    if len(types) != len(written):
        types = [""] * len(written)
    if any("\\" in file for file in module.files.values()):  # On Windows, a long has 32 bits.
        types = [own if re.findall(r"\bu?long", own) != ["long"] else "" for own in types]
    return [
        _parameter(declared._replace(name=name or declared.name), type_name)
        for declared, (_, name), type_name in zip(program.parameters, written, types, strict=True)
    ]


def without_comments(source: str) -> str:
    """Strings go too. Lines keep their numbers."""
    return _STRING_OR_COMMENT.sub(lambda match: " " + "\n" * match[0].count("\n"), source)


def _signature(symbol: str) -> tuple[str, list[str] | None]:
    """The name, and the types of the parameters if the symbol has them."""
    text = demangled(symbol).replace("(anonymous namespace)::", "").removeprefix("void ")
    if not (parameters := re.search(r"\(\.*\)$", _hide_nested(text))):
        return qualified_name(symbol), None
    name = re.sub(r"\b(\d+)u?l{0,2}\b", r"\1", text[: parameters.start()])
    return name, _split(text[parameters.start() + 1 : -1])


def _with_types(symbol: str) -> str:
    name, types = _signature(symbol)
    return symbol if types is None else f"{name}({', '.join(types)})"


def _canonical(name: str) -> str:
    """One spelling for `f<half, 256u, true>` and `f< __half,0x100,1 >`."""
    name = _without_aliases(name).replace("(anonymous namespace)::", "")
    name = re.sub(r"\bconst\s+([\w ]+)", r"\1 const", name)
    name = re.sub(r"(?i)\b(0x[\da-f]+|0|[1-9]\d*)[ul]{0,3}\b", lambda n: str(int(n[1], 0)), name)
    name = re.sub(r"\btrue\b", "1", re.sub(r"\bfalse\b", "0", name))
    name = re.sub(r"\([\w: ]+\)\s*(?=-?\d)", "", name)  # a cast, as in (short)3
    return "".join(name.split()).removeprefix("::")


def _without_aliases(text: str) -> str:
    return _ALIAS.sub(lambda alias: _ALIASES[alias[1]], text)


def _hide_nested(text: str) -> str:
    """Dots take the place of what is in brackets: `f<a, b>(c)` becomes `f<....>(.)`."""
    hidden, depth = [], 0
    for character in text:
        depth -= character in ")>]}"
        hidden.append("." if depth else character)
        depth += character in "(<[{"
    return "".join(hidden)


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets."""
    return [text[slice(*part.span())].strip() for part in re.finditer("[^,]+", _hide_nested(text))]


def _declarations(program: Program, module: Module) -> list[tuple[str, str]]:
    """Each parameter's type and name in the source. Either is empty if it cannot be read there."""
    kernel, unknown = module.symbols[program.name], [("", "")] * len(program.parameters)
    assert isinstance(kernel, Function)
    start = next((part for part in kernel.body if isinstance(part, Location)), None)
    if not start or not (line := start.users_line(module.files)):
        return unknown
    source = without_comments(text_of(line.file))
    for match in KERNEL.finditer(source):
        if match["name"] != function_name(program.name):
            continue
        first = source.count("\n", 0, match.start()) + 1
        parts = _split(match["parameters"])
        is_here = first <= line.number <= first + match[0].count("\n")
        if is_here and len(parts) == len(unknown) and "#" not in match["parameters"]:
            own_words = set(re.findall(r"(?:#\s*define|using|struct)\s+(\w+)", source))
            own_words |= set(re.findall(r"typedef\b[^;]{0,200}?(\w+)\s*;", source))
            return [_type_and_name(part, own_words) for part in parts]
    return unknown


def _type_and_name(declaration: str, own_words: set[str]) -> tuple[str, str]:
    """`own_words` are those that the source defines itself, so that they may mean anything."""
    declaration = " ".join(_QUALIFIER.sub(" ", declaration.partition("=")[0]).split())
    match = re.fullmatch(r"(.*[^\w:])(\w+) ?((?:\[[^]]*\] ?)*)", declaration)
    if not match or match[2] in ("char", "short", "int", "long"):  # as in an unnamed `long long`
        return "", ""
    type_name = match[1] + "*" * bool(match[3])
    is_plain = own_words.isdisjoint(re.findall(r"\w+", type_name))
    return _without_aliases(type_name) if is_plain else "", match[2]


def _parameter(declared: Parameter, type_name: str) -> CParameter:
    fallback = as_declared(declared)
    type_name = " ".join(_QUALIFIER.sub(" ", type_name).split())
    # A reference is passed as a pointer, and `float (*) [4]` points to rows of floats.
    if pointer := re.fullmatch(r"(.*[^: ]) ?(?:[*&]|\(\* ?\) ?(?:\[\d+\])+)", type_name):
        element, length = _VECTORS.get(pointer[1], (pointer[1], 1))
        dtype = dtype_named(_NUMBERS[element]) if element in _NUMBERS else None
        return typed(fallback, dtype, True, length) if fallback.is_pointer else fallback
    dtype = dtype_named(_NUMBERS[type_name]) if type_name in _NUMBERS else None
    if dtype is not None and dtype.itemsize == declared.size:
        return typed(fallback, dtype)
    return fallback
