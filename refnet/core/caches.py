"""Telling whose forward pass a cache is from.

Softmax and log-softmax both keep `y`, and every activation keeps `x`. So the wrong layer's cache
has all the right fields, and would give wrong numbers. Each cache therefore carries its origin:
the class and the options of the layer, which `wrap_forward` notes on it.
"""

import inspect
import numbers
from functools import cache
from operator import is_
from typing import Any, TypeVar

import numpy as np

from refnet.core.checks import error_message
from refnet.cuda import DeviceArray

CacheClass = TypeVar("CacheClass", bound=type)

_NOT_COMPARED = object()


def cache_type(named_tuple: CacheClass) -> CacheClass:
    """Give a named tuple an `origin`. That is no field, so it is not printed or unpacked."""
    namespace = {"__module__": named_tuple.__module__, "origin": None, "_is_cache_type": True}
    return type(named_tuple.__name__, (named_tuple,), namespace)  # type: ignore[return-value]


@cache
def option_names(layer_class: type) -> tuple[str, ...]:
    """The parameters of the constructors of a class and of its bases."""
    constructors = [vars(cls)["__init__"] for cls in layer_class.__mro__ if "__init__" in vars(cls)]
    names = [name for init in constructors for name in inspect.signature(init).parameters]
    return tuple(dict.fromkeys(names))


def check_cache(layer: Any, given: Any, kind: type) -> None:
    """Refuse a cache unless it is from a layer of this class, with these options and back end."""
    expected = f"the {kind.__name__} from this layer's forward pass"
    if not isinstance(given, kind):
        raise TypeError(error_message(layer, "cache", f"is a {type(given).__name__}", expected))
    fields: Any = given
    foreign_array = np.ndarray if layer.device == "cuda" else DeviceArray
    for field in fields:
        if isinstance(field, foreign_array):
            raise TypeError(error_message(layer, "cache", "is from the other back end", expected))
    if fields.origin is None:  # It was made outside a forward pass, as by cache._replace().
        return

    layer_class, options = fields.origin
    if layer_class is not layer.__class__:
        raise TypeError(error_message(layer, "cache", f"is from {layer_class.__name__}", expected))
    names = option_names(layer_class)
    own_options = tuple(map(vars(layer).get, names))
    if all(map(is_, options, own_options)):
        return
    for name, theirs, own in zip(names, options, own_options, strict=True):
        if _comparable(theirs) != _comparable(own):
            got = f"is from a layer with {name}={theirs!r}"
            raise ValueError(error_message(layer, "cache", got, f"one with {name}={own!r}"))


def _comparable(option: Any) -> Any:
    """Only plain values are compared. An option that is a layer checks its own cache."""
    if isinstance(option, np.ndarray):
        return option.shape, option.tobytes()
    if isinstance(option, tuple | list):
        items = list(map(_comparable, option))
        return _NOT_COMPARED if _NOT_COMPARED in items else items
    return option if isinstance(option, numbers.Number | str | None) else _NOT_COMPARED
