"""Where parameters are kept, and how new values get there: checked first, and then all at once."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from refnet._util.first_use import defer_interrupts
from refnet.core.backends import CPU, Backend, Tensor
from refnet.core.checks import error_message
from refnet.core.inputs import as_numbers
from refnet.core.names import a_few
from refnet.core.weights import StoredTensor


class Parameter:
    """Holds one parameter or buffer. Tied weights are one Parameter under several names.

    An update puts a new array here and never writes into the old one, which a cache may hold. But
    the user may write into a NumPy array from `layer.params`. So one array never goes to both the
    user and a cache: whichever asks second causes a copy. A loop with an optimiser copies nothing.
    """

    user_has_it = cache_has_it = False

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def for_cache(self) -> Tensor:
        """The values, in an array that will not change."""
        if self.user_has_it:
            return self.value.copy()
        self.cache_has_it = True
        return self.value

    def for_user(self) -> Tensor:
        """The array itself, so that writing into it changes the parameter."""
        if isinstance(self.value, np.ndarray):
            if self.cache_has_it:
                self.value, self.cache_has_it = self.value.copy(), False
            self.user_has_it = True
        return self.value

    def replace(self, value: Tensor) -> None:
        if value is self.value:
            return
        if self.user_has_it and isinstance(self.value, np.ndarray):
            self.value.flags.writeable = False  # Writing into it would no longer reach the layer.
        self.value, self.user_has_it, self.cache_has_it = value, False, False

    def describe(self) -> str:
        """All that two parameters must have in common to be tied."""
        return f"a {self.value.dtype} {type(self.value).__name__} of shape {self.value.shape}"

    def __copy__(self) -> "Parameter":
        return Parameter(self.value.copy() if isinstance(self.value, np.ndarray) else self.value)

    def __getstate__(self) -> dict[str, Tensor]:
        return {"value": self.value}


def aliases(parameters: Mapping[str, Parameter]) -> dict[Parameter, list[str]]:
    """The names of each distinct parameter."""
    names: dict[Parameter, list[str]] = {}
    for name, parameter in parameters.items():
        names.setdefault(parameter, []).append(name)
    return names


def total_gradient(backend: Backend, grads: list[Tensor], real: np.dtype) -> Tensor:
    """A parameter's gradient, flat: the sum over its names, of which a tied one has several."""
    return reduce(backend.add, (backend.asarray(grad, real).reshape(-1) for grad in grads))


def assign(
    owner: object, backend: Backend, parameters: Mapping[str, Parameter], values: Mapping[str, Any]
) -> None:
    """Copy in new values for some of a layer's parameters. If any does not fit, none changes."""
    first_names: dict[Parameter, str] = {}
    arrays: dict[Parameter, Tensor] = {}
    for name, value in values.items():
        check_known(owner, parameters, name)
        parameter = parameters[name]
        check_backend(owner, backend, name, parameter)
        first_name = first_names.setdefault(parameter, name)
        if first_name != name:
            _check_same(owner, (first_name, name), values, arrays[parameter])
        elif value is parameter.value:  # as after `params[name] -= step`
            arrays[parameter] = value
        else:
            current = parameter.value
            arrays[parameter] = backend.asarray(
                _checked_copy(owner, name, value, current), current.dtype
            )
    with defer_interrupts():
        store(arrays)


def store(arrays: Mapping[Parameter, Tensor]) -> None:
    for parameter, array in arrays.items():
        parameter.replace(array)


def check_known(owner: object, parameters: Mapping[str, Parameter], name: str) -> None:
    if name not in parameters:
        remedy = "Declare parameters with self.params = {...}, and buffers with self.buffers"
        expected = f"one of {a_few(parameters)}. {remedy}"
        raise ValueError(error_message(owner, "the name", f"is {name!r}", expected))


def check_backend(owner: object, backend: Backend, name: str, parameter: Parameter) -> None:
    """A child from another back end may have been put into a list of children."""
    if not isinstance(parameter.value, backend.array_types):
        expected = f"{backend.name}, as the layer is. Call .on() on the whole"
        raise ValueError(error_message(owner, repr(name), "is on the other back end", expected))


def _check_same(
    owner: object, names: tuple[str, str], values: Mapping[str, Any], taken: Tensor
) -> None:
    """Two tied names must be given equal values. The first has been `taken` already."""
    first, second = (values[name] for name in names)
    in_file = isinstance(first, StoredTensor) and isinstance(second, StoredTensor)
    if in_file and first.shape == second.shape:  # These are compared without being read whole.
        pairs = zip(first.chunks(), second.chunks(), strict=True)
        if all(np.array_equal(*pair) for pair in pairs):
            return
    if not np.array_equal(taken, _checked_copy(owner, names[1], second, taken), equal_nan=True):
        both, got = " and ".join(map(repr, names)), "are tied, but were given different values"
        raise ValueError(error_message(owner, both, got, "the same for both, or only one"))


def _checked_copy(owner: object, name: str, value: Any, current: Tensor) -> np.ndarray:
    given = value if isinstance(value, StoredTensor) else as_numbers(owner, repr(name), value, CPU)
    if given.shape != current.shape:
        got = f"has shape {given.shape}"
        raise ValueError(error_message(owner, repr(name), got, str(current.shape)))
    if not isinstance(given, StoredTensor):
        return copy_as(owner, name, given, current.dtype)
    return given.read(lambda chunk: copy_as(owner, name, chunk, current.dtype), current.dtype)


def copy_as(owner: object, name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy with `dtype`. A number that is too large for it is refused."""
    with np.errstate(over="ignore"):
        copy = np.array(array, dtype, order="C")
    if array.dtype != dtype and (overflowed := np.isinf(copy) & np.isfinite(array)).any():
        got = f"holds {array[overflowed][0]}"
        raise ValueError(error_message(owner, repr(name), got, f"values that fit in {dtype}"))
    return copy
