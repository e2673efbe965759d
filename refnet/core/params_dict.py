"""`layer.params` and `layer.buffers`. Each way of changing them reaches the layer or raises."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np

from refnet._util.dtypes import compute_type
from refnet.core.backends import CPU, Backend, Tensor
from refnet.core.checks import error_message
from refnet.core.inference import is_refnets
from refnet.core.initializers import is_shapes_only, placeholder
from refnet.core.inputs import as_numbers, own_float_type
from refnet.core.names import check_names
from refnet.core.parameters import Parameter, aliases, assign
from refnet.core.sharing import forward_author


class Params(dict[str, Tensor]):
    """A layer's arrays as they were when it was asked. Assigning to a name sets the layer's too."""

    def __init__(
        self, owner: Any, backend: Backend, what: str, find: Callable[[], dict[str, Parameter]]
    ) -> None:
        self._owner, self._backend, self._what, self._find = owner, backend, what, find
        self._refresh(find())

    def _refresh(self, parameters: Mapping[str, Parameter]) -> None:
        # Inside `forward` the weights may be going into the cache. Buffers are often updated there.
        if self._what == "params" and forward_author():
            super().update({name: _read_only(p.for_cache()) for name, p in parameters.items()})
            return
        for name, p in parameters.items():
            super().__setitem__(name, p.value if p.user_has_it else p.for_user())

    def update(self, *args: Any, **named: Any) -> None:
        parameters = self._find()
        assign(self._owner, self._backend, parameters, dict(*args, **named))
        self._refresh(parameters)  # all of them, since tied names have changed too

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, values: Any) -> Self:  # type: ignore[override, misc]
        if self._owner._is_being_built:  # `self.params |= {...}` in `__init__` may declare more.
            setattr(self._owner, self._what, {**self, **dict(values)})
            self._refresh(self._find())
        else:
            self.update(values)
        return self

    def setdefault(self, name: str, default: Any = None) -> Tensor:
        if name not in self:
            self[name] = default
        return self[name]

    def _refuse_removal(self, *args: Any) -> NoReturn:
        remedy = f"dict(layer.{self._what}) is a copy from which they can"
        raise TypeError(f"{type(self._owner).__name__}: {self._what} cannot be removed; {remedy}")

    __delitem__ = pop = popitem = clear = _refuse_removal

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _read_only(array: Tensor) -> Tensor:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def set_all(
    layer: Any,
    what: str,
    values: Mapping[str, Any],
    own: Mapping[str, Parameter],
    every: Mapping[str, Parameter],
) -> dict[str, Parameter]:
    """Carry out `layer.params = values`, and return the parameters that are then the layer's own.

    In `__init__` it declares them. Later it needs a value for each, and only a user's layer may
    declare more. The children's parameters are either all among the values, or all left out.
    """
    if not isinstance(values, Mapping):
        raise TypeError(error_message(layer, what, f"is a {type(values).__name__}", "a dict"))
    childrens = {name: parameter for name, parameter in every.items() if name not in own}
    is_bare_layer = type(layer).__base__ is object  # an instance of Layer itself
    if layer._is_being_built:
        # One that is given its own array stays the same Parameter, and so keeps its ties.
        own = {name: p for name, p in own.items() if values.get(name) is p.value}
        new_names = [name for name in values if name not in childrens and name not in own]
    elif is_refnets(layer.__module__) and not is_bare_layer:
        new_names = []
    else:
        # Beside children, a name with a dot is taken for one of theirs, even if it is misspelt.
        new_names = [n for n in values if n not in every and not (childrens and "." in n)]

    new = {name: _declared(layer, layer.backend, what, name, values[name]) for name in new_names}
    assigned = {name: value for name, value in values.items() if name not in new}
    # After `__init__`, an empty dict is a mistake, and not a way of leaving the children out.
    is_empty = not values and not layer._is_being_built
    includes_children = is_empty or not assigned.keys() <= own.keys()
    existing = {**own, **childrens} if includes_children else own
    check_names(layer, what, assigned, aliases(existing).values())
    if assigned:
        assign(layer, layer.backend, existing, assigned)
    return {**own, **new}


def _declared(owner: object, backend: Backend, what: str, name: str, value: Any) -> Parameter:
    if is_shapes_only():
        return Parameter(placeholder(np.shape(value)))
    array = as_numbers(owner, repr(name), value, CPU)
    dtype = own_float_type(value, array) or np.dtype(np.float32)
    dtype = compute_type(dtype) if what == "buffers" else dtype
    return Parameter(backend.asarray(array.copy(), dtype))
