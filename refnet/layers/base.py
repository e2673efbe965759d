"""What all layers share: parameters, copies on another back end, and taking arrays in."""

import copy
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refnet.cuda import DeviceArray, executor
from refnet.layers import checks
from refnet.layers.backends import CPU, Backend, Tensor, backend_named
from refnet.layers.checks import Shape, complaint
from refnet.layers.intake import as_numbers, own_float_type
from refnet.layers.weights import read_weights, write_weights

Grads = dict[str, Tensor]
Backward = tuple[tuple[Tensor | None, ...], Grads]  # one gradient an input, and one a parameter


class Layer:
    """A function with a backward pass, on the "cpu" or the "cuda" back end.

    A subclass defines `forward` and `backward`. It declares parameters of its own with
    `self.params = {...}`; layers that it keeps as attributes, or in a list, become its children.
    """

    backend: Backend = CPU
    _own_params: Mapping[str, Tensor] = MappingProxyType({})

    def forward(self, *inputs: Any, **options: Any) -> tuple[Tensor, Any]:
        """forward(*inputs, train=False, seed=None): the output, and a cache for `backward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, dy: Any, cache: Any) -> Backward:
        """A gradient for each input (None for labels), and a dict of those for `params`."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def output_shape(self, *shapes: Any, **named_shapes: Any) -> Shape:
        """The output's shape for inputs of these shapes, or the error that they would get."""
        raise NotImplementedError(f"{type(self).__name__} does not define output_shape")

    def flops(self, *shapes: Any, **named_shapes: Any) -> int:
        """The floating-point operations of one forward pass."""
        raise NotImplementedError(f"{type(self).__name__} does not define flops")

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        return self.forward(*inputs, **options)[0]

    def __repr__(self) -> str:
        names = [name for name in inspect.signature(type(self)).parameters if name in vars(self)]
        return f"{type(self).__name__}({', '.join(f'{n}={vars(self)[n]!r}' for n in names)})"

    # Parameters

    @property
    def params(self) -> dict[str, Tensor]:
        """This layer's parameters and, under dotted names, its children's."""
        return _Params(self)

    @params.setter
    def params(self, params: Mapping[str, ArrayLike]) -> None:
        arrays = {name: np.array(value) for name, value in params.items()}
        self._own_params = {
            name: self.backend.asarray(array, own_float_type(params[name], array) or np.float32)
            for name, array in arrays.items()
        }

    @property
    def device(self) -> str:
        """The name of the back end: "cpu" or "cuda"."""
        return self.backend.name

    @property
    def dtype(self) -> np.dtype | None:
        """How the parameters are stored; None if there are none, and any float type will do."""
        return next((owner._own_params[key].dtype for _, owner, key in self._slots()), None)

    def _children(self) -> Iterator[tuple[str, "Layer"]]:
        for name, value in vars(self).items():
            yield from _layers_in(name, value)

    def _slots(self) -> Iterator[tuple[str, "Layer", str]]:
        """Each parameter's full name, the layer that owns it, and its name there."""
        for key in self._own_params:
            yield key, self, key
        for prefix, child in self._children():
            for name, owner, key in child._slots():
                yield f"{prefix}.{name}", owner, key

    def _aliases(self) -> list[list[str]]:
        """The names of each distinct parameter: several, if a child is used in several places."""
        names: dict[tuple[int, str], list[str]] = {}
        for name, owner, key in self._slots():
            names.setdefault((id(owner), key), []).append(name)
        return list(names.values())

    def _replace_params(self, arrays: Mapping[str, Tensor]) -> None:
        # New arrays, never new values in the old ones: a cache may still refer to those.
        for name, owner, key in list(self._slots()):
            if name in arrays:
                owner._own_params = {**owner._own_params, key: arrays[name]}

    def load_params(self, params: Mapping[str, ArrayLike]) -> None:
        """Copy in a value for every parameter, as its dtype. If any does not fit, none changes."""
        self._check_names("params", params)
        self._replace_params({name: self._as_param(name, value) for name, value in params.items()})

    def _check_names(self, what: str, given: Any) -> None:
        names = list(self.params)
        if not isinstance(given, Mapping):
            raise TypeError(complaint(self, what, f"is a {type(given).__name__}", "a dict"))
        missing = [name for name in names if name not in given]
        extra = [name for name in given if name not in names]
        if missing or extra:
            faults = [f"lacks {missing}"] * bool(missing) + [f"has unknown {extra}"] * bool(extra)
            raise ValueError(complaint(self, what, " and ".join(faults), f"the names {names}"))

    def _as_param(self, name: str, value: Any) -> Tensor:
        current, array = self.params[name], as_numbers(self, repr(name), value, CPU)
        if array.shape != current.shape:
            came = f"has shape {array.shape}"
            raise ValueError(complaint(self, repr(name), came, str(current.shape)))
        return self.backend.asarray(self._stored_as(name, array, current.dtype), current.dtype)

    def _stored_as(self, name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        stored = CPU.asarray(array, dtype).copy()
        if (overflowed := np.isinf(stored) & np.isfinite(array)).any():
            came = f"holds {array[overflowed][0]}"
            raise ValueError(complaint(self, repr(name), came, f"values that fit in {dtype}"))
        return stored

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters as safetensors. If that fails, an earlier file stays whole."""
        write_weights(Path(path), self.params)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read the parameters from a safetensors file, into this layer."""
        stored = read_weights(self, Path(path))
        self.load_params(stored)
        for name, param in self.params.items():
            if (dtype := stored[name].dtype).itemsize > param.dtype.itemsize:
                warnings.warn(
                    f"{type(self).__name__}: the file's {dtype} weights were rounded to "
                    f"{param.dtype}; load into layer.astype(np.{dtype}) to keep every digit",
                    stacklevel=2,
                )
                break

    # Copies

    def on(self, device: str) -> Self:
        """A copy with the same weights on the "cpu" or the "cuda" back end."""
        if checks.choice(self, "device", device, ("cpu", "cuda")) == "cuda":
            executor()
        return self._converted(backend_named(device), None)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy whose parameters are stored as float16, float32 or float64."""
        return self._converted(self.backend, checks.storage_type(self, dtype))

    def _converted(self, backend: Backend, dtype: np.dtype | None) -> Self:
        params = self.params
        twin = copy.deepcopy(self, {id(param): param for param in params.values()})
        twin._set_backend(backend)
        for name, param in params.items():
            stored = self._stored_as(name, np.asarray(param), dtype or param.dtype)
            twin._replace_params({name: backend.asarray(stored, stored.dtype)})
        return twin

    def _set_backend(self, backend: Backend) -> None:
        self.backend = backend
        for _, child in self._children():
            child._set_backend(backend)

    # Taking arrays in

    def take_input(self, value: Any, name: str = "x", dtype: np.dtype | None = None) -> Tensor:
        """An input as this back end's array, with `dtype` or else the parameters'.

        Lists and integers are converted. Floats of another type are refused.
        """
        array = as_numbers(self, name, value, self.backend)
        found, wanted = own_float_type(value, array), dtype or self.dtype
        if found is not None and wanted is not None and found != wanted:
            expected = f"{wanted}. Write {name}.astype(np.{wanted}), or layer.astype(np.{found})"
            raise TypeError(complaint(self, name, f"has dtype {found}", expected))
        return self.backend.asarray(array, wanted or found or np.float64)

    def take_optional(self, value: Any, name: str) -> Tensor | None:
        return None if value is None else self.take_input(value, name)

    def take_gradient(self, dy: Any, shape: Shape, dtype: np.dtype, name: str = "dy") -> Tensor:
        """The gradient of an output with this shape and dtype, as this back end's array."""
        array = as_numbers(self, name, dy, self.backend)
        if array.shape != shape:
            came = f"has shape {array.shape}"
            raise ValueError(complaint(self, name, came, f"the output's, {shape}"))
        return self.backend.asarray(array, dtype)

    def _check_cache(self, cache: Any, kind: type) -> None:
        expected = f"the {kind.__name__} from this layer's forward pass"
        if not isinstance(cache, kind):
            raise TypeError(complaint(self, "cache", f"is a {type(cache).__name__}", expected))
        for item in cache:  # type: ignore[attr-defined]
            if isinstance(item, np.ndarray if self.device == "cuda" else DeviceArray):
                raise TypeError(complaint(self, "cache", "is from the other back end", expected))


def _layers_in(name: str, value: Any) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(f"{name}.{key}", item)


class _Params(dict[str, Tensor]):
    """`layer.params`: a dict in which assigning to a name also sets the layer's parameter."""

    def __init__(self, layer: Layer) -> None:
        super().__init__((name, owner._own_params[key]) for name, owner, key in layer._slots())
        self._layer = layer

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self:
            expected = f"one of {list(self)}. Declare parameters with self.params = {{...}}"
            raise ValueError(complaint(self._layer, "the name", f"is {name!r}", expected))
        super().__setitem__(name, self._layer._as_param(name, value))
        self._layer._replace_params({name: self[name]})

    def update(self, *args: Any, **named: Any) -> None:
        for name, value in dict(*args, **named).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def nested(**grads_of_children: Grads) -> Grads:
    """Children's gradients under dotted names: nested(fc1={"bias": g}) is {"fc1.bias": g}."""
    return {
        f"{child}.{name}": grad
        for child, grads in grads_of_children.items()
        for name, grad in grads.items()
    }


def numbered(grads_of_children: Iterable[Grads]) -> Grads:
    """The gradients of children in a list: numbered([{"bias": g}]) is {"0.bias": g}."""
    return nested(**{str(position): grads for position, grads in enumerate(grads_of_children)})
