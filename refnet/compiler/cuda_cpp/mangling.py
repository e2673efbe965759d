"""The names in a C++ source, from their symbols. See "Mangling" in the Itanium C++ ABI.

A symbol spells each name with its length in front: `_Z6reducePfi` is `reduce(float*, int)`.
"""

import contextlib
import ctypes
import math
import re
from collections import Counter
from functools import cache

_LENGTH = re.compile(r"L?(\d{1,4})")
_MAX_GROWTH = 10**6


def demangled(symbol: str) -> str:
    """Such as `void reduce<256u>(float*, int)`, or the symbol itself if it cannot be read."""
    # S0_ and T0_ repeat earlier parts, which may hold repeats, so the text can grow exponentially.
    repeats = Counter(re.findall(r"[ST][0-9A-Z]{0,2}_", symbol))
    growth = math.prod(count + 1 for count in repeats.values())
    if not symbol.startswith("_Z") or growth > _MAX_GROWTH or not (library := _cpp_runtime()):
        return symbol
    if not (address := library.__cxa_demangle(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    library.free(ctypes.c_void_p(address))
    return text


@cache
def _cpp_runtime() -> ctypes.CDLL | None:
    for name in ("libstdc++.so.6", "libc++abi.dylib"):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            library.__cxa_demangle.restype = ctypes.c_void_p
            return library
    return None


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
