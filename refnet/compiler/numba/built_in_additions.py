"""Parts of the language of kernels that numba-cuda has, and Numba's built-in target lacks.

Importing this file adds them to that target, so that a kernel means the same with either.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba.np.arraymath  # noqa: F401  It has np.finfo, np.iinfo and the sum of an array.
import numpy as np
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, signature
from numba.cpython.builtins import do_minmax
from numba.cuda import cudadecl, cudaimpl, libdevice, printimpl
from numba.cuda.types import Dim3


def _declare(function: Any, signature_for: Callable[..., Any]) -> None:
    """`signature_for` takes a call's argument types, and gives None if they will not do."""

    class Template(AbstractTemplate):
        metadata = {"target": "cuda"}  # noqa: RUF012  So it is tried before the CPU's.

        def generic(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return None if keywords else signature_for(self.context, *args)

    cudadecl.registry.register_global(function)(Template)


def _of_numbers(context: Any, *args: Any) -> Any:
    if len(args) > 1 and all(isinstance(arg, types.Number) for arg in args):
        return signature(context.unify_types(*args), *args)
    return None


def _extremum(is_better: Any, context: Any, builder: Any, call: Any, args: Any) -> Any:
    """Python's rule. For two floats Numba has CUDA's, under which a NaN loses to a number."""
    return do_minmax(context, builder, call.args, args, is_better)


for _function, _is_better in ((max, operator.gt), (min, operator.lt)):
    _declare(_function, _of_numbers)
    cudaimpl.lower(_function, types.VarArg(types.Any))(partial(_extremum, _is_better))


def _same_as(function: Any, arity: int, for_float32: Any, for_float64: Any, result: Any) -> None:
    """Compile a function of floats as another. With no `result`, it has its arguments' type."""

    def signature_for(context: Any, *args: Any) -> Any:
        if len(args) != arity or not all(isinstance(a, types.Float | types.Integer) for a in args):
            return None
        real = types.float32 if set(args) == {types.float32} else types.float64
        return signature(result or real, *[real] * arity)

    def generate(context: Any, builder: Any, call: Any, args: Any) -> Any:
        other = for_float32 if call.args[0] == types.float32 else for_float64
        return context.get_function(other, call)(builder, args)

    _declare(function, signature_for)
    for real in (types.float32, types.float64):
        cudaimpl.lower(function, *[real] * arity)(generate)


_same_as(math.exp2, 1, libdevice.exp2f, libdevice.exp2, result=None)
_same_as(math.nextafter, 2, libdevice.nextafterf, libdevice.nextafter, result=None)
_same_as(np.isnan, 1, math.isnan, math.isnan, result=types.boolean)


@printimpl.print_item.register(types.Boolean)
def _print_boolean(type_: Any, context: Any, builder: Any, value: Any) -> tuple[str, list[Any]]:
    words = (context.insert_string_const_addrspace(builder, word) for word in ("True", "False"))
    return "%s", [builder.select(value, *words)]


@printimpl.print_item.register(Dim3)
def _print_dim3(type_: Any, context: Any, builder: Any, value: Any) -> tuple[str, list[Any]]:
    return "(%d, %d, %d)", cgutils.unpack_tuple(builder, value, 3)


@printimpl.print_item.register(types.BaseTuple)
def _print_tuple(type_: Any, context: Any, builder: Any, value: Any) -> tuple[str, list[Any]]:
    items = zip(type_, cgutils.unpack_tuple(builder, value, len(type_)), strict=True)
    printed = [printimpl.print_item(kind, context, builder, item) for kind, item in items]
    text = ", ".join(template for template, _ in printed) + "," * (len(type_) == 1)
    return f"({text})", [argument for _, arguments in printed for argument in arguments]
