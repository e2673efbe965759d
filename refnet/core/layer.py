"""What all layers share: parameters, children, copies on another back end, and taking arrays in."""

import copy
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refnet._util.dtypes import as_written, compute_type, is_float_type
from refnet.core import checks, weights
from refnet.core.backends import CPU, Backend, Tensor, backend_named
from refnet.core.checks import Shape, error_message
from refnet.core.inference import infer, is_refnets
from refnet.core.inputs import as_numbers, own_float_type
from refnet.core.names import check_names
from refnet.core.parameters import Parameter, aliases, assign, check_known, copy_as
from refnet.core.params_dict import Params, set_all
from refnet.core.sharing import forward_author
from refnet.core.tree import CONTAINERS, Tree, invalidate_trees
from refnet.core.variable import Variable
from refnet.core.wrappers import wrap_backward, wrap_methods
from refnet.cuda import DeviceArray
from refnet.cuda.runtime.choice import KERNELS

Grads = dict[str, Tensor]
Backward = tuple[tuple[Tensor | None, ...], Grads]  # one gradient an input, and one a parameter


class _NoTape(TypeError, NotImplementedError):
    """Either the cache is another layer's, or this layer's backward pass is still to be written."""


class Layer:
    """A function with a backward pass, on the "cpu" or the "cuda" back end.

    A subclass defines `forward`, and either records it on a `Tape` or defines `backward` too. It
    declares parameters of its own with `self.params = {...}`, and arrays that are saved but not
    trained with `self.buffers = {...}`. Layers that it keeps as attributes, or in a list, tuple or
    dict, become its children.
    """

    backend: Backend = CPU
    _own_params: Mapping[str, Parameter] = MappingProxyType({})
    _own_buffers: Mapping[str, Parameter] = MappingProxyType({})
    _unused_in_files: tuple[str, ...] = ()  # what PyTorch saves for this layer, and loading skips
    _cached_tree: Tree | None = None
    _is_being_built = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        wrap_methods(cls, Layer)

    def forward(self, *inputs: Any, **options: Any) -> tuple[Tensor, Any]:
        """forward(*inputs, train=False, seed=None): the output, and a cache for `backward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    @wrap_backward
    def backward(self, dy: Any, cache: Any) -> Backward:
        """A gradient for each input (None for labels), and a dict of those for `params`."""
        if not hasattr(type(cache), "_play_backward"):  # which a tape's cache has
            name = type(self).__name__
            expected = f"the one from Tape.finish, since {name} does not define backward"
            raise _NoTape(error_message(self, "cache", f"is a {type(cache).__name__}", expected))
        return cache._play_backward(self, dy)

    def output_shape(self, *shapes: Any, **named_shapes: Any) -> Shape:
        """The output's shape for inputs of these shapes, or the error that they would get."""
        raise NotImplementedError(f"{type(self).__name__} does not define output_shape")

    def flops(self, *shapes: Any, **named_shapes: Any) -> int:
        """The floating-point operations of one forward pass."""
        raise NotImplementedError(f"{type(self).__name__} does not define flops")

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        """The output alone, with no cache. A call on a tape's variables is recorded there."""
        for x in inputs:
            if isinstance(x, Variable):
                return x.tape._call(self, inputs, options)
        return infer(self, *inputs, **options)

    def __repr__(self) -> str:
        names = [name for name in inspect.signature(type(self)).parameters if name in vars(self)]
        return f"{type(self).__name__}({', '.join(f'{n}={vars(self)[n]!r}' for n in names)})"

    # Children

    def _attributes(self) -> dict[str, Any]:
        """Where to look for children. A key of "" adds nothing to their names."""
        return vars(self) | {"_own_params": None, "_own_buffers": None}

    def _tree(self) -> Tree:
        tree = self._cached_tree
        if tree is None or not tree.is_current():
            tree = vars(self)["_cached_tree"] = Tree(self._attributes(), Layer)
        return tree

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_being_built:
            self._check_attribute(name, value)
        before = vars(self).get(name)
        super().__setattr__(name, value)
        if isinstance(before, (Layer, *CONTAINERS)) or isinstance(value, (Layer, *CONTAINERS)):
            invalidate_trees()

    def _check_attribute(self, name: str, value: Any) -> None:
        """Refuse what would be accepted and then have no effect, or the wrong one."""
        is_built_in = any(is_refnets(c.__module__) for c in type(self).__mro__ if c is not Layer)
        for what, own in (("params", self._own_params), ("buffers", self._own_buffers)):
            if name in own and is_built_in and not isinstance(value, bool):
                remedy = f"write layer.{what}[{name!r}] = values"
                raise AttributeError(f"{type(self).__name__}: to set its {name}, {remedy}")
        for path, child in Tree({name: value}, Layer).layers.items():
            if child.device != self.device:
                expected = f"{self.device}, as its parent is. Give it as child.on({self.device!r})"
                raise ValueError(error_message(self, path, f"is on {child.device}", expected))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        invalidate_trees()

    # Parameters

    @property
    def params(self) -> dict[str, Tensor]:
        """This layer's parameters and, under dotted names, its children's."""
        return Params(self, self.backend, "params", self._parameters)

    @params.setter
    def params(self, params: Mapping[str, ArrayLike]) -> None:
        self._own_params = set_all(self, "params", params, self._own_params, self._parameters())

    @property
    def device(self) -> str:
        """The name of the back end: "cpu" or "cuda"."""
        return self.backend.name

    @property
    def dtype(self) -> np.dtype | None:
        """How the parameters are stored; None if there are none, and any float type will do."""
        for layer in (self,) if self._own_params else self._tree().layers.values():
            for parameter in layer._own_params.values():
                return parameter.value.dtype
        return None

    def _param(self, name: str) -> Tensor:
        """One of this layer's own parameters, for `forward` to use and to put in its cache."""
        parameter = self._own_params[name]
        return parameter.for_cache() if forward_author() else parameter.value

    def _parameters(self) -> dict[str, Parameter]:
        return dict(self._own_params) | {
            f"{path}.{name}": parameter
            for path, layer in self._tree().layers.items()
            for name, parameter in layer._own_params.items()
        }

    def _aliases(self) -> list[list[str]]:
        """The names of each distinct parameter, of which a tied one has several."""
        return list(aliases(self._parameters()).values())

    def _ties(self) -> list[list[str]]:
        """The names of each parameter that has several."""
        tree = self._tree()
        if tree.ties is None:
            tree.ties = [names for names in self._aliases() if len(names) > 1]
        return tree.ties

    def tie(self, name: str, *others: str) -> None:
        """Make the `others` further names of the parameter `name`, whose values they take.

        After `model.tie("embedding.weight", "head.weight")` the two stay one parameter through
        training, loading and copying.
        """
        parameters = self._parameters()
        for other in (name, *others):
            check_known(self, parameters, other)
            kept, dropped = parameters[name].describe(), parameters[other].describe()
            if kept != dropped:
                expected = f"{kept}, as {name!r}"
                raise ValueError(error_message(self, repr(other), f"is {dropped}", expected))
        replacements = {parameters[other]: parameters[name] for other in others}
        for layer in (self, *self._tree().layers.values()):
            layer._own_params = {
                key: replacements.get(p, p) for key, p in layer._own_params.items()
            }

    # Buffers

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The arrays that go with the weights but have no gradient, such as running statistics.

        They are stored in the compute type, since a small update to a 16-bit number is lost.
        """
        return Params(self, self.backend, "buffers", self._buffers)

    @buffers.setter
    def buffers(self, buffers: Mapping[str, ArrayLike]) -> None:
        self._own_buffers = set_all(self, "buffers", buffers, self._own_buffers, self._buffers())

    def _buffers(self) -> dict[str, Parameter]:
        return dict(self._own_buffers) | {
            f"{path}.{name}": buffer
            for path, layer in self._tree().layers.items()
            for name, buffer in layer._own_buffers.items()
        }

    # Saving and loading

    def _state(self) -> dict[str, Parameter]:
        """The parameters and the buffers, which PyTorch calls the state dict."""
        parameters, buffers = self._parameters(), self._buffers()
        if both := parameters.keys() & buffers.keys():
            got = "is both a parameter and a buffer"
            raise ValueError(error_message(self, repr(min(both)), got, "a name for each"))
        return parameters | buffers

    def _unused_names(self) -> set[str]:
        return set(self._unused_in_files) | {
            f"{path}.{name}"
            for path, layer in self._tree().layers.items()
            for name in layer._unused_in_files
        }

    def load_params(self, params: Mapping[str, ArrayLike]) -> None:
        """Copy in a value for every parameter, as its dtype. If any does not fit, none changes.

        Tied names must have equal values, and one of them is enough. The dict may hold the buffers
        too, as PyTorch's state dict does: all of them, or none.
        """
        targets, unused = self._parameters(), self._unused_names()
        if isinstance(params, Mapping):  # Anything else is refused below.
            params = {name: value for name, value in params.items() if name not in unused}
            if params.keys() & self._buffers().keys():
                targets = self._state()
        check_names(self, "params", params, aliases(targets).values())
        assign(self, self.backend, targets, params)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parameters and buffers as safetensors. If that fails, an old file stays."""
        weights.write_weights(Path(path), {name: p.value for name, p in self._state().items()})

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read the parameters and buffers from a safetensors file, into this layer."""
        targets, unused = self._state(), self._unused_names()
        with weights.open_weights(Path(path)) as file:
            stored = {name: tensor for name, tensor in file.tensors.items() if name not in unused}
            check_names(self, "params", stored, aliases(targets).values())  # with the buffers
            for name, tensor in stored.items():
                weights.check_readable(name, tensor)
            self.load_params(stored)
            weights.warn_if_rounded(self, stored, {name: p.value for name, p in targets.items()})

    # Copies

    def on(self, device: str, kernels: str | None = None) -> Self:
        """A copy with the same weights on the "cpu" or the "cuda" back end.

        On "cuda", `kernels` is "plain" or "tuned". By default a layer that is there already keeps
        its own, and any other gets the tuned ones wherever they can be compiled.
        """
        checks.choice(self, "device", device, ("cpu", "cuda"))
        if kernels is not None:
            checks.choice(self, "kernels", kernels, KERNELS)
            if device == "cpu":
                expected = 'None, since only the "cuda" back end has kernels'
                raise ValueError(error_message(self, "kernels", f"is {kernels!r}", expected))
        backend = backend_named(device, kernels or self.backend.kernels)
        return self._converted(backend, None, keep_kernels=kernels is None)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy whose parameters are stored as float16, bfloat16, float32 or float64."""
        return self._converted(self.backend, checks.storage_type(self, dtype), keep_kernels=True)

    def _converted(
        self, backend: Backend, dtype: np.dtype | None, keep_kernels: bool = False
    ) -> Self:
        """With `keep_kernels`, a child that is on the cuda back end already keeps its own."""
        not_copied = {id(p.value): p.value for p in self._state().values()}  # replaced below
        twin = copy.deepcopy(self, not_copied)
        for layer in (twin, *twin._tree().layers.values()):
            if not (keep_kernels and layer.device == backend.name == "cuda"):
                layer.backend = backend
        buffer_dtype = None if dtype is None else compute_type(dtype)
        for arrays, wanted in ((twin._parameters(), dtype), (twin._buffers(), buffer_dtype)):
            for held, (name, *_) in aliases(arrays).items():
                array = copy_as(self, name, np.asarray(held.value), wanted or held.value.dtype)
                held.replace(backend.asarray(array, array.dtype))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cached_tree"}

    def __copy__(self) -> Self:
        """A shallow copy shares the children, but training it leaves this layer's own weights.

        Ties are kept, so a weight that is tied to a child's is shared as that child is.
        """
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        shared = {p for layer in self._tree().layers.values() for p in layer._own_params.values()}
        copies = {p: copy.copy(p) for p in self._own_params.values() if p not in shared}
        twin._own_params = {name: copies.get(p, p) for name, p in self._own_params.items()}
        twin._own_buffers = {name: copy.copy(b) for name, b in self._own_buffers.items()}
        return twin

    # Taking arrays in

    def take_input(self, value: Any, name: str = "x", dtype: np.dtype | None = None) -> Tensor:
        """An input as this back end's array, with `dtype` or else the parameters'.

        Lists and integers are converted. Floats of another type are refused.
        """
        first = next(iter(self._own_params.values()), None)  # quicker than self.dtype, if it exists
        wanted = dtype or (first.value.dtype if first else self.dtype)
        is_array = type(value) in (np.ndarray, DeviceArray)
        if is_array and is_float_type(value.dtype) and value.dtype.isnative:
            array, found = value, value.dtype  # the usual case, which has nothing to convert
        else:
            array = as_numbers(self, name, value, self.backend)
            found = own_float_type(value, array)
        if found is not None and wanted is not None and found != wanted:
            remedy = f"{name}.astype({as_written(wanted)}), or layer.astype({as_written(found)})"
            expected = f"{wanted}. Write {remedy}"
            raise TypeError(error_message(self, name, f"has dtype {found}", expected))
        if found is not None and type(array) is DeviceArray and self.backend.name == "cuda":
            return array
        return self.backend.asarray(array, wanted or found or np.float64)

    def take_optional(self, value: Any, name: str) -> Tensor | None:
        """As `take_input`, but None stays None."""
        return None if value is None else self.take_input(value, name)

    def take_gradient(self, dy: Any, shape: Shape, dtype: np.dtype, name: str = "dy") -> Tensor:
        """The gradient of an output with this shape and dtype, as this back end's array."""
        array = as_numbers(self, name, dy, self.backend)
        if array.shape != shape:
            got = f"has shape {array.shape}"
            raise ValueError(error_message(self, name, got, f"the output's, {shape}"))
        return self.backend.asarray(array, dtype)


def nested(**grads_of_children: Grads) -> Grads:
    """Children's gradients under dotted names: nested(fc1={"bias": g}) is {"fc1.bias": g}."""
    return {
        f"{child}.{name}": grad
        for child, grads in grads_of_children.items()
        for name, grad in grads.items()
    }
