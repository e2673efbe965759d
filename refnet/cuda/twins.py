"""The CUDA twins that users have given to NumPy functions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

TWINS: dict[Function, Function] = {}  # by NumPy function


def implements(numpy_function: Function) -> Callable[[F], F]:
    """A decorator that makes a function the CUDA twin of `numpy_function`.

    After it, `self.backend.run(numpy_function, ...)` in a layer serves both back ends. The twin
    takes the same arguments, with device arrays in place of NumPy's, and launches kernels to fill
    the arrays that it returns. Neither function ever sees a 16-bit array.
    """
    _check_is_function("the NumPy function", numpy_function)

    def register(twin: F) -> F:
        _check_is_function("the twin", twin)
        ours, theirs = inspect.signature(numpy_function), inspect.signature(twin)
        by_name = {p.name: p for p in ours.parameters.values() if p.kind is p.KEYWORD_ONLY}
        by_place = [p for p in ours.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        try:
            theirs.bind(*by_place, **by_name)
        except TypeError:
            raise TypeError(
                f"implements: {twin.__name__} takes {theirs}; "
                f"expected the arguments of {numpy_function.__name__}, {ours}"
            ) from None
        TWINS[numpy_function] = twin
        return twin

    return register


def _check_is_function(what: str, value: Any) -> None:
    if not inspect.isfunction(value):
        raise TypeError(
            f"implements: {what} is a {type(value).__name__}; expected a Python function. "
            "A kernel goes in a function that allocates its outputs and launches it"
        )
