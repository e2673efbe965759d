"""Refusing options that ask for too much memory, before any of it is allocated."""

import inspect
import numbers
from types import SimpleNamespace
from typing import Any

from refnet.core.registry import LAYERS
from refnet.testing.operators import spec_named
from refnet.testing.spec import Options

# In a layer's parameters, and in any one array of a case. GPT-2's 50,257 × 768 embedding fits.
MAX_ELEMENTS = 2**26
MAX_AXES = 64  # NumPy's own limit


def check_elements(layer: str, what: str, elements: float, limit: int = MAX_ELEMENTS) -> None:
    if elements > limit:
        raise ValueError(
            f"{layer} is too large with these sizes: {what} would have about "
            f"{_as_float(elements):.3g} elements; the limit is {limit:,}"
        )


def check_options_fit(layer: str, options: Options, limit: int = MAX_ELEMENTS) -> None:
    """Raise ValueError if a layer with these options would be too large to construct or call."""
    if layer not in LAYERS:
        return
    signature = inspect.signature(LAYERS[layer]).parameters
    given = {name: parameter.default for name, parameter in signature.items()} | dict(options)
    for name, value in given.items():
        is_axis = name.endswith("axis") and isinstance(value, numbers.Integral)
        if is_axis and abs(int(value)) > MAX_AXES:
            raise ValueError(f"{layer}: {name} is {value}; the limit is {MAX_AXES} axes")
    sizes = SimpleNamespace(**{name: _as_float(value) for name, value in given.items()})
    try:
        count = spec_named(layer).parameter_count(sizes)
    except TypeError:
        return  # an option is missing or is not a number, and the constructor will say which
    check_elements(layer, "its parameters", count, limit)


def _as_float(value: Any) -> Any:
    """A float times a string or a list is a TypeError, where an integer would repeat it."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_float, value))
    if isinstance(value, numbers.Integral):
        return float(min(abs(int(value)), 10**100))  # Python's integers can overflow a float
    return value
