"""Everything that a kernel's PTX depends on, as text: its code and all that the code names.

Numba freezes the globals and closure values that a kernel uses, so they count, and so do the device
functions among them, wherever they are defined. A kernel that names something whose effect cannot
be seen from here has no fingerprint, and is never cached.
"""

import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from refnet.emulator import toolchain

# What comes from these is settled by their versions, which toolchain.identity() has.
LIBRARIES = {"numba", "llvmlite", "numpy", *sys.stdlib_module_names} - {"__main__"}


class _Opaque(Exception):
    pass


def fingerprint(kernel: Any) -> str | None:
    try:
        return "\n".join(_Walk().describe(kernel, (), compiled=True))
    except _Opaque:
        return None


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}

    def describe(self, value: Any, names: tuple[str, ...], compiled: bool) -> Iterator[str]:
        """`names` are the attributes that the code may look up on the value.

        `compiled` says whether Numba compiles that code, or calls it to generate code.
        """
        if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
            yield f"{type(value).__name__} {value!r} {value!s}"
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest = hashlib.sha256(value.tobytes()).hexdigest()
            yield f"array {value.dtype} {value.shape} {value.strides} {digest}"
        elif isinstance(value, tuple | list):
            yield f"{type(value).__name__} {getattr(value, '_fields', len(value))}"
            for item in value:
                yield from self.describe(item, names, compiled)
        elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            yield f"named tuple {value.__name__} {value._fields}"
        elif isinstance(value, np.dtype) or toolchain.is_type(value):
            yield repr(value) if isinstance(value, np.dtype) else str(value)
        elif isinstance(value, ModuleType):
            yield from self._module(value, names, compiled)
        elif hasattr(value, "py_func") and hasattr(value, "targetoptions"):
            yield repr(sorted(value.targetoptions.items()))
            yield repr(getattr(value, "locals", None))
            yield from self._function(value.py_func, compiled=True)
        elif _from_library(value):
            yield f"{getattr(value, '__module__', '')}.{value.__name__}"
        elif generator := toolchain.generator_of(value):
            yield from self._function(generator, compiled=False)
        elif isinstance(value, FunctionType) and not compiled:
            yield from self._function(value, compiled=False)
        else:  # such as a plain function, for which an @overload anywhere may stand in
            raise _Opaque

    def _module(self, module: ModuleType, names: tuple[str, ...], compiled: bool) -> Iterator[str]:
        yield f"module {module.__name__}"
        if module.__name__.partition(".")[0] not in LIBRARIES and (module, names) not in self._seen:
            self._seen[module, names] = len(self._seen)
            for name in names:
                if hasattr(module, name):
                    yield name
                    yield from self.describe(getattr(module, name), names, compiled)

    def _function(self, function: Any, compiled: bool) -> Iterator[str]:
        if function in self._seen:
            yield f"function {self._seen[function]}"
            return
        self._seen[function] = len(self._seen)

        bodies = list(_bodies(function.__code__))
        for code in bodies:
            constants = [item for item in code.co_consts if not isinstance(item, CodeType)]
            yield repr((code.co_filename, list(code.co_lines()), code.co_varnames))  # for messages
            yield repr((code.co_qualname, code.co_argcount, code.co_code, code.co_names, constants))
        names = tuple(dict.fromkeys(name for code in bodies for name in code.co_names))
        used = [
            (name, function.__globals__[name]) for name in names if name in function.__globals__
        ]
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        yield from self.describe((used, captured, function.__defaults__), names, compiled)


def _bodies(code: CodeType) -> Iterator[CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _bodies(item)


def _from_library(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return callable(value) and hasattr(value, "__name__") and package in LIBRARIES
