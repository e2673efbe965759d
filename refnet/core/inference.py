"""How a composite learns that it was called as `layer(x)`, so that no backward pass will follow.

It can then drop each child's cache at once, and hold only the activations that are still needed.
"""

from contextvars import ContextVar
from functools import cache
from typing import Any

# It names one layer, and is no global switch: `child.forward(x)` must always give a whole cache.
_inferring: ContextVar[object] = ContextVar("inferring", default=None)


def infer(layer: Any, *inputs: Any, **options: Any) -> Any:
    """The layer's output alone."""
    token = _inferring.set(layer)
    try:
        return layer.forward(*inputs, **options)[0]
    finally:
        _inferring.reset(token)


def is_inferring() -> bool:
    """Whether the running code was reached through `layer(x)`, however deep inside it is."""
    return _inferring.get() is not None


def needs_cache(layer: Any) -> bool:
    """A `forward` from outside refnet always gets its cache, since it may read it or play it."""
    module = getattr(layer.__class__.forward, "__module__", None)
    return _inferring.get() is not layer or not is_refnets(module)


@cache
def is_refnets(module: str | None) -> bool:
    return module is not None and module.startswith("refnet.")
