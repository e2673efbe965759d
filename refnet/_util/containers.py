"""Converting what is inside tuples, named tuples and lists, which keep their types."""

from collections.abc import Callable
from functools import partial
from typing import Any


def map_items(convert: Callable[[Any], Any], items: Any) -> Any:
    return getattr(items, "_make", type(items))(map(convert, items))


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert everything that is no such container, at any depth."""
    if isinstance(value, tuple | list):
        return map_items(partial(map_leaves, convert), value)
    return convert(value)
