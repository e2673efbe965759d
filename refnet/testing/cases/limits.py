"""Refusing an array that is too large, before any of it is allocated."""

import numbers
from typing import Any

# The most elements that a layer's parameters may have, or any one array of a case.
# GPT-2's 50,257 × 768 embedding fits.
MAX_ELEMENTS = 2**26


def check_elements(layer: str, what: str, elements: float, limit: int = MAX_ELEMENTS) -> None:
    if elements > limit:
        raise ValueError(
            f"{layer} is too large with these sizes: {what} would have about "
            f"{as_float(elements):.3g} elements; the limit is {limit:,}"
        )


def as_float(value: Any) -> Any:
    """A size as a float, which is safe to multiply: an integer times a list would repeat it."""
    if isinstance(value, list | tuple):
        return tuple(map(as_float, value))
    if isinstance(value, numbers.Integral):
        return float(min(abs(int(value)), 10**100))  # Python's integers can overflow a float
    return value
