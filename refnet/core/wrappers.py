"""What is done around the `__init__`, `forward` and `backward` of every layer, users' included.

`Layer.__init_subclass__` applies these wrappers, so that no layer has to repeat their work.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from refnet._util.dtypes import compute_type
from refnet._util.tracebacks import keep_compile_error_short
from refnet.core.backends import CPU, Backend, Tensor
from refnet.core.caches import option_names
from refnet.core.inputs import as_numbers
from refnet.core.parameters import total_gradient
from refnet.core.sharing import forward_on_copies

Method = Callable[..., Any]


def wrap_methods(cls: type, layer_class: type) -> None:
    """A method that `cls` inherits from a layer is wrapped already, but one from a mixin is not."""
    if inspect.isfunction(init := vars(cls).get("__init__")):
        cls.__init__ = wrap_init(init)  # type: ignore[misc]
    for name, wrap in (("forward", wrap_forward), ("backward", wrap_backward)):
        source = next(base for base in cls.__mro__ if name in vars(base))
        if not inspect.isfunction(method := vars(source)[name]):
            continue
        if source is cls:
            setattr(cls, name, wrap(method))
        elif not issubclass(source, layer_class):
            setattr(cls, name, wrap(_inherited(cls, name, method)))


def _inherited(cls: Any, name: str, method: Method) -> Method:
    """Go through `super`, since in a subclass another mixin's method may come before this one."""

    @wraps(method)
    def call(layer: Any, /, *args: Any, **options: Any) -> Any:
        return getattr(super(cls, layer), name)(*args, **options)

    return call


def wrap_init(init: Method) -> Method:
    """Mark the layer while it is being built, since `self.params = {...}` then declares them."""

    @wraps(init)
    def wrapper(layer: Any, /, *args: Any, **options: Any) -> None:
        is_outermost = not layer._is_being_built
        vars(layer)["_is_being_built"] = True
        try:
            init(layer, *args, **options)
        finally:
            if is_outermost:
                vars(layer).pop("_is_being_built", None)

    return wrapper


def wrap_forward(forward: Method) -> Method:
    """Keep the cache's arrays from the caller, and note its origin on it for `check_cache`."""

    @wraps(forward)
    def wrapper(layer: Any, /, *inputs: Any, **options: Any) -> Any:
        if layer.backend is CPU:
            result = forward_on_copies(forward, (layer, *inputs), options)
        else:
            try:
                result = forward(layer, *inputs, **options)
            except Exception as error:  # A user's twin may have a kernel that does not compile.
                keep_compile_error_short(error)
                raise
        match result:
            # A cache that has an origin already is a child's, which this layer only passes on.
            case tuple((_, cache)) if hasattr(type(cache), "_is_cache_type") and not cache.origin:
                names = option_names(type(layer))  # type: ignore[arg-type]
                cache.origin = (type(layer), tuple(map(vars(layer).get, names)))
        return result

    return wrapper


def wrap_backward(backward: Method) -> Method:
    """Give each parameter's gradient once, in an array of its own."""

    @wraps(backward)
    def wrapper(layer: Any, /, *args: Any, **options: Any) -> Any:
        try:
            result = backward(layer, *args, **options)
        except Exception as error:
            keep_compile_error_short(error)
            raise
        match result:
            case tuple((dinputs, dict(grads))) if grads:
                if ties := layer._ties():  # A loop over `grads` must reach the last name last.
                    grads = {n: grads[n] for n in layer._parameters() if n in grads} | grads
                for names in ties:
                    grads = grads | _gathered(layer, names, grads)
                return dinputs, _unshared(grads) if layer.backend is CPU else grads
        return result

    return wrapper


def _gathered(layer: Any, names: list[str], grads: dict[str, Any]) -> dict[str, Tensor]:
    """A tied parameter's whole gradient under its last name, and zeros under the others.

    The entries still add up to the gradient, and now their squares add up to its square too, so the
    norm of a dict of gradients is right without knowing the ties. The last name is chosen because
    in a loop of `layer.params[name] = old[name] - lr * grads[name]` the last assignment stays.
    """
    backend: Backend = layer.backend
    given = [name for name in names if grads.get(name) is not None]
    parts = [as_numbers(layer, f"grads[{name!r}]", grads[name], backend) for name in given]
    if len({part.shape for part in parts}) != 1:
        return {}  # The checks and the optimisers name what is missing or has the wrong shape.
    shape, dtype = parts[0].shape, layer._parameters()[names[0]].value.dtype
    total = backend.asarray(total_gradient(backend, parts, compute_type(dtype)), dtype)
    zeros = {name: backend.zeros(shape, dtype) for name in given[:-1]}
    return zeros | {given[-1]: total.reshape(shape)}


def _unshared(grads: dict[str, Any]) -> dict[str, Any]:
    """Two terms of a sum get one array, which `for g in grads.values(): g /= n` divides twice."""
    owners, unshared = set(), dict(grads)
    for name, grad in grads.items():
        if isinstance(grad, np.ndarray):
            if (owner := id(grad if grad.base is None else grad.base)) in owners:
                unshared[name] = grad.copy()
            owners.add(owner)
    return unshared
