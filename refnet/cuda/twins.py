"""The CUDA twins that users have given to NumPy functions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from refnet._util.instrumentation import sanitizing
from refnet.cuda.runtime.arrays import DeviceArray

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
        _check_is_a_pair(numpy_function, twin)
        TWINS[numpy_function] = twin
        return twin

    return register


def _check_is_a_pair(numpy_function: Function, twin: Function) -> None:
    name = numpy_function.__name__
    if twin.__name__ == name != "<lambda>" and twin.__globals__ is numpy_function.__globals__:
        raise TypeError(f"implements: the twin would hide {name}; expected a name of its own")

    ours, theirs = inspect.signature(numpy_function), inspect.signature(twin)
    expected = f"the arguments of {name}, {ours}"
    mismatch = TypeError(f"implements: {twin.__name__} takes {theirs}; expected {expected}")
    by_name = {p.name: p.name for p in ours.parameters.values() if p.kind is p.KEYWORD_ONLY}
    by_place = [p.name for p in ours.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    try:
        received = theirs.bind(*by_place, **by_name).arguments
    except TypeError:
        raise mismatch from None
    # The twin may choose other names, but one of the same names in another place is a mistake.
    if any(own != given for own, given in received.items() if own in by_place):
        raise mismatch


def run_twin(twin: Function, /, *args: Any, **options: Any) -> Any:
    """Call a twin, and refuse what no kernel can have filled.

    Under the sanitizer, as in `check_parity`, it is also an error if the twin changes an input.
    """
    inputs = _arrays_in((args, tuple(options.values())), DeviceArray) if sanitizing.get() else []
    before = [np.asarray(x).tobytes() for x in inputs]
    result = twin(*args, **options)
    if before != [np.asarray(x).tobytes() for x in inputs]:
        raise ValueError(f"{twin.__name__} changed an input; expected it to fill new arrays")
    if result is None or _arrays_in(result, np.ndarray):
        got = "nothing" if result is None else "a NumPy array"
        expected = "device arrays, such as refnet.cuda.empty makes for a kernel to fill"
        raise TypeError(f"{twin.__name__} returned {got}; expected {expected}")
    return result


def _arrays_in(value: Any, kind: type) -> list[Any]:
    if isinstance(value, tuple | list):
        return [array for item in value for array in _arrays_in(item, kind)]
    return [value] if isinstance(value, kind) else []


def _check_is_function(what: str, value: Any) -> None:
    if not inspect.isfunction(value):
        raise TypeError(
            f"implements: {what} is a {type(value).__name__}; expected a Python function. "
            "A kernel goes in a function that allocates its outputs and launches it"
        )
