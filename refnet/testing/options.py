"""The options of a layer's constructor: filling in missing ones, and refusing bad ones."""

import inspect
import numbers
from types import SimpleNamespace
from typing import Any

from refnet.core.registry import LAYERS
from refnet.testing.cases.limits import MAX_ELEMENTS, as_float, check_elements
from refnet.testing.cases.request import Options
from refnet.testing.operators import class_named, spec_of

MAX_AXES = 64  # NumPy's own limit


def with_placeholders(layer: str, options: Options, size: int = 2) -> dict[str, Any]:
    """The options, with `size` for each one that the constructor needs and that they lack."""
    parameters = inspect.signature(class_named(layer)).parameters
    sizes = {name: size for name, p in parameters.items() if p.default is p.empty}
    return {**sizes, **spec_of(layer).placeholder_options(options), **options}


def check_options(layer: str, options: Options) -> None:
    """Let the constructor judge the options before a spec relies on them."""
    cls = class_named(layer)
    parameters = inspect.signature(cls).parameters
    if unknown := [name for name in options if name not in parameters]:
        expected = f"some of {', '.join(parameters)}" if parameters else "none"
        raise TypeError(f"{cls.__name__} has no option {unknown[0]!r}; expected {expected}")
    options = with_placeholders(layer, options)
    check_options_fit(layer, options)
    cls(**options)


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
    sizes = SimpleNamespace(**{name: as_float(value) for name, value in given.items()})
    try:
        count = spec_of(layer).parameter_count(sizes)
    except TypeError:
        return  # an option is missing or is not a number, and the constructor will say which
    check_elements(layer, "its parameters", count, limit)
