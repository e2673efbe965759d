"""Where parameters are kept, and how new values get there: checked first, and then all at once."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from refnet.core.backends import CPU, Tensor
from refnet.core.checks import error_message
from refnet.core.inputs import as_numbers
from refnet.core.names import a_few
from refnet.core.weights import StoredTensor

if TYPE_CHECKING:
    from refnet.core.layer import Layer


class Parameter:
    """Holds one parameter or buffer. Tied weights are one Parameter under several names.

    An update puts a new array here and never writes into the old one, which a cache may hold.
    """

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def describe(self) -> str:
        """All that two parameters must have in common to be tied."""
        return f"a {self.value.dtype} {type(self.value).__name__} of shape {self.value.shape}"


def aliases(parameters: Mapping[str, Parameter]) -> dict[Parameter, list[str]]:
    """The names of each distinct parameter."""
    names: dict[Parameter, list[str]] = {}
    for name, parameter in parameters.items():
        names.setdefault(parameter, []).append(name)
    return names


def assign(layer: "Layer", parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> None:
    """Copy in new values for some of a layer's parameters. If any does not fit, none changes."""
    first_names: dict[Parameter, str] = {}
    arrays = {}
    for name, value in values.items():
        check_known(layer, parameters, name)
        parameter = parameters[name]
        first_name = first_names.setdefault(parameter, name)
        if first_name == name:
            array = _checked_copy(layer, name, value, parameter.value)
            arrays[parameter] = layer.backend.asarray(array, array.dtype)
            del array  # On the cuda back end, this frees the host's copy before the next is made.
        elif not _are_stored_alike(values[first_name], value):
            array = _checked_copy(layer, name, value, parameter.value)
            if not np.array_equal(arrays[parameter], array, equal_nan=True):
                names = f"{first_name!r} and {name!r}"
                got = "are tied, but were given different values"
                raise ValueError(error_message(layer, names, got, "the same for both, or only one"))
    despite_interrupt(lambda: store(arrays))


def _are_stored_alike(a: Any, b: Any) -> bool:
    """Whether a file has the same tensor twice, which is found without reading either whole."""
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor) and a.shape == b.shape):
        return False
    return all(map(np.array_equal, a.chunks(), b.chunks()))


def check_known(layer: "Layer", parameters: Mapping[str, Parameter], name: str) -> None:
    if name not in parameters:
        remedy = "Declare parameters with self.params = {...}, and buffers with self.buffers"
        expected = f"one of {a_few(parameters)}. {remedy}"
        raise ValueError(error_message(layer, "the name", f"is {name!r}", expected))


def _checked_copy(owner: object, name: str, value: Any, current: Tensor) -> np.ndarray:
    given = value if isinstance(value, StoredTensor) else as_numbers(owner, repr(name), value, CPU)
    if given.shape != current.shape:
        got = f"has shape {given.shape}"
        raise ValueError(error_message(owner, repr(name), got, str(current.shape)))
    if not isinstance(given, StoredTensor):
        return copy_as(owner, name, given, current.dtype)
    return given.read(lambda chunk: copy_as(owner, name, chunk, current.dtype), current.dtype)


def copy_as(layer: object, name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy with `dtype`. A number that is too large for it is refused."""
    with np.errstate(over="ignore"):
        copy = np.array(array, dtype, order="C")
    if array.dtype != dtype and (overflowed := np.isinf(copy) & np.isfinite(array)).any():
        got = f"holds {array[overflowed][0]}"
        raise ValueError(error_message(layer, repr(name), got, f"values that fit in {dtype}"))
    return copy


def store(arrays: Mapping[Parameter, Tensor]) -> None:
    for parameter, array in arrays.items():
        parameter.value = array


def despite_interrupt(commit: Callable[[], None]) -> None:
    """Make a series of assignments, and finish it even if Ctrl-C comes in the middle."""
    try:
        commit()
    except BaseException:
        commit()  # assigning the same values again does no harm
        raise


class Params(dict[str, Tensor]):
    """`layer.params` or `layer.buffers`: assigning to a name in this dict also sets the layer's."""

    def __init__(self, layer: "Layer", find: Callable[[], Mapping[str, Parameter]]) -> None:
        super().__init__({name: p.value for name, p in find().items()})
        self._layer, self._find = layer, find

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **named: Any) -> None:
        parameters = self._find()
        assign(self._layer, parameters, dict(*args, **named))
        super().update({name: p.value for name, p in parameters.items()})  # tied names change too

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
