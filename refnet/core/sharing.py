"""Keeping the arrays of a cache out of the user's reach, on the cpu back end.

A cache refers to inputs, outputs and weights, and NumPy lets their owner write into them:
`y, cache = f.forward(x); x += y` would change the gradients. So arrays are copied where they pass
into or out of the user's code. refnet's layers never write into an array, and pass them to each
other as they are. For weights, see `Parameter`.

    who calls `forward`    whose `forward` it is    inputs and output
    the user               anyone's                 copied
    a layer of refnet's    the user's               copied
    a layer of refnet's    refnet's                 not copied
    `layer(x)`             anyone's                 not copied, since no cache is kept
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from refnet.core.inference import is_inferring, is_refnets

Author = Literal["refnet", "user"]

# Who wrote the innermost `forward` that is running on the cpu. None if no cache will be kept.
_author: ContextVar[Author | None] = ContextVar("author", default=None)
forward_author = _author.get


def forward_on_copies(
    forward: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """Call a layer's `forward`. Where the user's code is on either side, only copies pass."""
    if is_inferring():
        return call_as(None, forward, inputs, options)
    author: Author = "refnet" if is_refnets(forward.__module__) else "user"
    if forward_author() == author == "refnet":
        return call_as(author, forward, inputs, options)

    copies: dict[int, np.ndarray] = {}
    inputs = [_copied(x, copies) for x in inputs]
    options = {name: _copied(x, copies) for name, x in options.items()}
    match call_as(author, forward, inputs, options):
        case tuple((y, cache)):
            return _copied_output(y), cache
        case other:  # a user's forward that returns no cache
            return other


def call_as(
    author: Author | None,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    token = _author.set(author)
    try:
        return function(*inputs, **options)
    finally:
        _author.reset(token)


def _copied(value: Any, copies: dict[int, np.ndarray]) -> Any:
    """An array that is given twice, as in attention(x, x, x), is copied once."""
    if type(value) is tuple:
        return tuple(_copied(part, copies) for part in value)
    if not isinstance(value, np.ndarray):
        return value
    if id(value) not in copies:
        copies[id(value)] = value.copy()
    return copies[id(value)]


def _copied_output(y: Any) -> Any:
    """A user's layer may also return its arrays in a list or a dict."""
    if type(y) is list:
        return [_copied_output(part) for part in y]
    if type(y) is dict:
        return {name: _copied_output(part) for name, part in y.items()}
    return _copied(y, {})
