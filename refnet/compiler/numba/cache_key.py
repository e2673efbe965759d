"""A hash of everything that a kernel's PTX depends on: its code and all that the code names.

Numba freezes the globals and closure values that a kernel uses, so they count, and so do the device
functions among them, wherever they are defined. A kernel that names something whose effect cannot
be seen from here has no key, and is never cached.
"""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from refnet.compiler.numba import toolchain

Constant = int | float | complex | str | bytes | np.generic

# The key holds the versions of these packages and of Python, so it need not describe their code.
PACKAGES = ("numba", "numba_cuda", "llvmlite", "numpy")


class _Uncacheable(Exception):
    pass


def cache_key(kernel: Any, signature: tuple[Any, ...]) -> str | None:
    try:
        source = list(_Walk().describe(kernel, (), compiled=True))
    except _Uncacheable:
        return None
    types = [toolchain.spell(type_) for type_ in signature]
    return hashlib.sha256(repr((source, types, toolchain.identity())).encode()).hexdigest()


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}

    def describe(self, value: Any, names: tuple[str, ...], compiled: bool) -> Iterator[str]:
        """`names` are the attributes that the code may look up on the value.

        `compiled` is true if Numba compiles that code, and false if Numba calls it to generate
        code, as it does an @intrinsic.
        """
        if value is None or isinstance(value, Constant):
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
            if value.targetoptions.get("link"):  # files, whose contents may change
                raise _Uncacheable
            yield repr(sorted(value.targetoptions.items()))
            yield repr(getattr(value, "locals", None))
            yield from self._function(value.py_func, compiled=True)
        elif _from_library(value):
            yield f"{getattr(value, '__module__', '')}.{value.__name__}"
        elif generator := toolchain.generator_of(value):
            yield from self._function(generator, compiled=False)
        elif isinstance(value, FunctionType) and not compiled:
            yield from self._function(value, compiled=False)
        else:  # such as a plain function, whose code an @overload in any module may supply
            raise _Uncacheable

    def _module(self, module: ModuleType, names: tuple[str, ...], compiled: bool) -> Iterator[str]:
        yield f"module {module.__name__}"
        if (module, names) in self._seen:
            return
        self._seen[module, names] = len(self._seen)
        if _is_library(module):  # a program can still assign to a library's constants
            used = [name for name in names if isinstance(vars(module).get(name), Constant)]
        else:
            used = [name for name in names if hasattr(module, name)]
        for name in used:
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
    """Whether a library defines this function or class. Its `__module__` alone proves nothing."""
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if not (module and _is_library(module) and callable(value) and hasattr(value, "__name__")):
        return False
    path = getattr(value, "__qualname__", value.__name__).split(".")
    found: Any = module
    for name in path:
        found = getattr(found, name, None)
    return found is value


def _is_library(module: ModuleType) -> bool:
    """Decided by where a module's file is, since a user's module may have any name."""
    origin = getattr(getattr(module, "__spec__", None), "origin", None)
    if origin is None or origin in ("built-in", "frozen"):
        return origin is not None
    file = Path(origin).resolve()
    packages = [sys.modules[name].__path__[0] for name in PACKAGES if sys.modules.get(name)]
    if any(file.is_relative_to(Path(folder).resolve()) for folder in packages):
        return True
    # Other installed packages are often in a folder inside that of the standard library.
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.is_relative_to(standard) and not installed
