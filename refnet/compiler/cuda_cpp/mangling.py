"""The names in a C++ source, from their symbols. See "Mangling" in the Itanium C++ ABI.

A symbol spells each name with its length in front: `_Z6reducePfi` is `reduce(float*, int)`.
"""

import re

_LENGTH = re.compile(r"L?(\d{1,4})")


def qualified_name(symbol: str) -> str:
    """A symbol's name with its namespaces, and without template arguments and parameters."""
    is_nested = symbol.startswith("_ZN")
    names, position = [], 2 + is_nested
    while symbol.startswith("_Z") and (length := _LENGTH.match(symbol, position)):
        position = length.end() + int(length[1])
        names.append(symbol[length.end() : position])
        if not is_nested:
            break
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N")) or symbol


def function_name(symbol: str) -> str:
    return qualified_name(symbol).rpartition("::")[2]


def variable_name(symbol: str) -> str:
    """The symbol of a variable in a function is the function's symbol, and then its own name."""
    if not symbol.startswith("_ZZ"):
        return function_name(symbol)
    for length in re.finditer(r"E(\d{1,4})", symbol):
        end = length.end() + int(length[1])
        if end <= len(symbol) and re.fullmatch(r"(_+\d+_?)?", symbol[end:]):
            return symbol[length.end() : end]
    return symbol
