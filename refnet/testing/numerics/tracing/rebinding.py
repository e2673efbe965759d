"""A copy of a user's formula in which NumPy makes Traced arrays.

NumPy's hooks see only calls that have a Traced argument. `np.arange(n)` and `np.zeros(shape)` have
none, and `np.asarray` has no hook. But a kernel rounds the angles that it computes from an arange,
and a buffer of zeros is then filled with data. So the copy finds other functions under those names.
The user's own function, its module and NumPy are left as they are.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from refnet.testing.numerics.tracing import costs
from refnet.testing.numerics.tracing.array import Traced
from refnet.testing.numerics.tracing.logits import log_softmax, log_sum_exp, softmax
from refnet.testing.numerics.tracing.trace import Trace

Function = Callable[..., Any]

LIBRARIES = {"numpy", "scipy", "ml_dtypes", "torch", "jax", "refnet", *sys.stdlib_module_names}


def rebound(function: Function, trace: Trace) -> Function:
    replacements, copies = _replacements(trace), dict[int, Any]()

    def replaced(x: Any) -> Any:
        if id(x) in replacements:
            return replacements[id(x)]
        if isinstance(x, ModuleType):
            return _Module(x, replaced)
        if isinstance(x, partial):
            return partial(replaced(x.func), *x.args, **x.keywords)
        if isinstance(x, MethodType):
            return MethodType(replaced(x.__func__), copy_of_object(x.__self__))
        if isinstance(x, FunctionType) and is_the_users(x.__globals__.get("__name__", "")):
            return copies.get(id(x)) or copy_of_function(x)
        return x

    def copy_of_object(x: Any) -> Any:
        """A shallow copy, whose attributes hide the methods of its class with copies of those."""
        if isinstance(x, type) or not (hasattr(x, "__dict__") and is_the_users(x.__module__)):
            return x
        if id(x) not in copies:
            copies[id(x)] = twin = copy.copy(x)
            for name, method in inspect.getmembers_static(type(x), inspect.isfunction):
                vars(twin).setdefault(name, MethodType(replaced(method), twin))
        return copies[id(x)]

    def copy_of_function(f: FunctionType) -> FunctionType:
        namespace, cells = dict(f.__globals__), tuple(CellType() for _ in f.__closure__ or ())
        copies[id(f)] = twin = FunctionType(
            f.__code__, namespace, f.__name__, f.__defaults__, cells
        )
        twin.__kwdefaults__ = f.__kwdefaults__
        vars(twin).update(vars(f))
        for name in namespace.keys() & _names_in(f.__code__):
            namespace[name] = replaced(namespace[name])
        for cell, original in zip(cells, f.__closure__ or (), strict=True):
            if original != CellType():  # a variable that has no value yet has an empty cell
                cell.cell_contents = replaced(original.cell_contents)
        return twin

    is_an_object = inspect.isfunction(type(function).__call__)
    return replaced(function.__call__ if is_an_object else function)  # type: ignore[operator]


class _Module:
    def __init__(self, module: ModuleType, replaced: Function) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced(getattr(self._module, name))


def is_the_users(module: str) -> bool:
    return module.partition(".")[0] not in LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _replacements(trace: Trace) -> dict[int, Function]:
    """By the id of the function that each replaces."""

    def creating(function: Function, *args: Any, **options: Any) -> Any:
        if trace.budget is not None and function in costs.RESULT_SIZES:
            trace.spend(costs.RESULT_SIZES[function](*args, **options))
        array = function(*args, **options)
        if isinstance(array, tuple):
            return array
        for offset in costs.offsets(function, args, options):
            trace.note_constant(offset, array.shape)
        return Traced(trace, array, is_constant=True) if array.dtype.kind in "biuf" else array

    def converting(function: Function, x: Any, dtype: Any = None, **options: Any) -> Any:
        x = _stacked(x)
        if not isinstance(x, Traced):
            return creating(function, x, dtype, **options)
        return x.copy() if dtype is None else x.astype(dtype)

    creators = (np.arange, np.linspace, np.zeros, np.ones, np.full, np.eye, np.tri, np.indices)
    converters = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
    table: dict[Any, Function] = {f: partial(creating, f) for f in creators}
    table |= {f: partial(converting, f) for f in converters}
    table[np.empty] = table[np.zeros]
    if special := sys.modules.get("scipy.special"):  # these three start with np.asarray
        table[special.logsumexp] = log_sum_exp
        table[special.softmax] = softmax
        table[special.log_softmax] = log_softmax
    return {id(function): replacement for function, replacement in table.items()}


def _stacked(x: Any) -> Any:
    """Nested lists as one array, if anything in them is traced."""
    if not isinstance(x, list | tuple):
        return x
    parts = list(map(_stacked, x))
    return np.stack(parts) if any(isinstance(part, Traced) for part in parts) else x
