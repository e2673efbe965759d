"""A tape, with which a layer that is made of other layers writes only its forward pass.

    def forward(self, x, *, train=False, seed=None):
        tape = Tape(self, train, seed)
        x = tape.input(x)
        return tape.finish(x + self.mlp(self.norm(x)))

This is reverse-mode automatic differentiation (Griewank and Walther, Evaluating Derivatives). The
tape lists each step in the order in which it ran. `play_backward` goes through the list from its
end, and gives each step the gradients of its outputs. An array that was used several times gets
the sum of their gradients, by the chain rule.

Under `layer(x)` no backward pass can follow, so the tapes of refnet's own layers list nothing, and
keep no array alive.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnet._util.dtypes import is_float_type
from refnet.core import operations
from refnet.core.backends import CPU, Tensor, backend_named
from refnet.core.caches import cache_type, check_cache
from refnet.core.checks import error_message
from refnet.core.inference import infer, needs_cache
from refnet.core.inputs import as_numbers
from refnet.core.layer import Backward, Layer
from refnet.core.names import a_few
from refnet.core.parameters import check_known
from refnet.core.seeds import checked_seed, child_seed
from refnet.core.sharing import call_as, forward_author
from refnet.core.variable import Node, Variable
from refnet.cuda import DeviceArray


class ChildCall(NamedTuple):
    name: str
    cache: Any
    returned_tuple: bool


class Step(NamedTuple):
    operation: ChildCall | operations.Operation
    inputs: tuple[Node | None, ...]  # None for an argument that has no gradient
    outputs: tuple[Node, ...]


@cache_type
class TapeCache(NamedTuple):
    """Its attributes are also what `finish` was given to keep, and each child's cache by name."""

    input_nodes: tuple[Node | None, ...]
    param_nodes: dict[Node, str]
    steps: tuple[Step, ...]
    output_nodes: Node | tuple[Node, ...]
    kept: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        calls = [step.operation for step in self.steps if isinstance(step.operation, ChildCall)]
        known = {call.name: call.cache for call in calls} | self.kept
        if name not in known:
            raise AttributeError(f"the cache has no {name!r}; it has {', '.join(known)}")
        return known[name]

    def _play_backward(self, layer: Layer, dy: Any) -> Backward:
        """`Layer.backward` calls this, and so needs to know nothing else about tapes."""
        check_cache(layer, self, TapeCache)
        return play_backward(layer, dy, self)


class Tape:
    """Records one forward pass of `layer`, so that `Layer.backward` can find its gradients.

    Calling a child on the tape's variables is recorded. Each call gets `train`, and the n-th call
    gets `child_seed(seed, n)`, unless it names others.
    """

    def __init__(self, layer: Layer, train: bool = False, seed: int | None = None) -> None:
        self._layer, self._train, self._seed = layer, train, checked_seed(layer, seed)
        self._child_names = layer._tree().name_by_id
        self._inputs: list[Node | None] = []
        self._params: dict[Node, str] = {}
        self._steps: list[Step] = []
        self._calls = 0
        self._is_recording = needs_cache(layer)

    # What goes on the tape. `backward` returns an entry for each `input` and `labels`, in order.

    def input(self, value: Any, name: str = "x") -> Any:
        """An input that has a gradient, checked as by `take_input`. None stays None."""
        variable = None if value is None else Variable(self, self._layer.take_input(value, name))
        self._inputs.append(None if variable is None else variable.node)
        return variable

    def labels(self, value: Any, name: str = "labels") -> Any:
        """An input whose gradient is None, such as indices or a target. None stays None."""
        self._inputs.append(None)
        return None if value is None else self.constant(value, name)

    def constant(self, value: Any, name: str = "a constant") -> Variable:
        """An array that is not an input, and has no gradient."""
        array = as_numbers(self._layer, name, value, self._layer.backend)
        if forward_author() == "user" and isinstance(array, np.ndarray):
            array = array.copy()  # The user may write into it before the backward pass.
        return Variable(self, array, is_constant=True)

    def param(self, name: str) -> Variable:
        """One of the layer's `params`."""
        parameters = self._layer._own_params
        if name not in parameters:
            check_known(self._layer, parameters := self._layer._parameters(), name)
        parameter = parameters[name]
        variable = Variable(self, parameter.for_cache() if forward_author() else parameter.value)
        self._params[variable.node] = name
        return variable

    # Steps

    def concatenate(self, parts: Sequence[Variable], axis: int = 0) -> Variable:
        """The parts one after another along an axis, as np.concatenate."""
        if not parts:
            raise ValueError(error_message(self._layer, "parts", "is empty", "a variable or more"))
        return self._apply(operations.Concatenate(axis), *parts)

    def stack(self, parts: Sequence[Variable], axis: int = 0) -> Variable:
        """The parts along a new axis, as np.stack."""
        self._check_on_tape("stack", parts)
        return self.concatenate([part._with_new_axis(axis) for part in parts], axis)

    def matmul(self, a: Variable, b: Variable, *bias: Variable, transpose_b: bool = False) -> Any:
        """a @ b, or a @ bᵀ, for two matrices or two batches of them, plus a bias if given."""
        return self._apply(operations.MatMul(transpose_b), a, b, *bias)

    def _apply(self, operation: operations.Operation, *inputs: Variable) -> Any:
        self._check_on_tape(type(operation).__name__, inputs)
        dtypes = [x.dtype for x in inputs if not x.is_constant]
        if not dtypes:
            return self._fold_constants(operation, [x.value for x in inputs])
        backend = self._layer.backend
        # A constant takes the type of what it is combined with.
        arrays = [backend.asarray(x.value, dtypes[0]) if x.is_constant else x.value for x in inputs]
        return self._record(operation, inputs, operation.forward(backend, *arrays))

    def _fold_constants(self, operation: operations.Operation, arrays: list[Tensor]) -> Any:
        """What is made from constants alone is a constant too, and is not recorded.

        Only floats that are already on the device are computed there. The kernels take no integers.
        """
        floats = [array for array in arrays if is_float_type(array.dtype)]
        on_device = any(isinstance(array, DeviceArray) for array in floats)
        backend = backend_named("cuda", self._layer.backend.kernels) if on_device else CPU
        if floats:
            dtype = floats[0].dtype
        elif isinstance(operation, operations.ARITHMETIC):
            dtype = np.dtype(np.float64)
        else:
            dtype = np.result_type(*(array.dtype for array in arrays))
        y = operation.forward(backend, *(backend.asarray(array, dtype) for array in arrays))
        return tuple(map(self.constant, y)) if isinstance(y, tuple) else self.constant(y)

    def _call(self, child: Layer, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        name = self._child_names.get(id(child))
        if name is None:
            expected = "a layer that is kept as an attribute, so that its parameters have names"
            raise ValueError(error_message(self._layer, repr(child), "is not a child", expected))
        if Variable in map(type, options.values()):
            got = "was given a variable by keyword"
            raise TypeError(error_message(self._layer, name, got, "its inputs by position"))
        # Plain numbers and None may be passed beside the variables, but no other array.
        self._check_on_tape(name, filter(_is_variable_or_array, inputs))

        mode = {"train": self._train, "seed": child_seed(self._seed, self._calls), **options}
        self._calls += 1
        arrays = [x.value if isinstance(x, Variable) else x for x in inputs]
        if not self._is_recording:
            return self._variables(infer(child, *arrays, **mode))
        if forward_author() == "user":  # Only the tape sees these arrays, so they need no copies.
            y, cache = call_as("refnet", child.forward, arrays, mode)
        else:
            y, cache = child.forward(*arrays, **mode)
        return self._record(ChildCall(name, cache, isinstance(y, tuple)), inputs, y)

    def _record(self, operation: Any, inputs: Sequence[Any], y: Any) -> Any:
        result = self._variables(y)
        if self._is_recording:
            outputs = result if isinstance(y, tuple) else (result,)
            nodes = (x.node if _has_gradient(x) else None for x in inputs)
            self._steps.append(Step(operation, tuple(nodes), tuple(part.node for part in outputs)))
        return result

    def _variables(self, y: Any) -> Any:
        """Integers that a child returns, such as indices, have no gradient."""
        if isinstance(y, tuple):
            return tuple(map(self._variables, y))
        return Variable(self, y, is_constant=not is_float_type(y.dtype))

    def _check_on_tape(self, user: str, values: Iterable[Any]) -> None:
        """An array from elsewhere may be a child's result, whose gradients would then be lost."""
        for value in values:
            if not isinstance(value, Variable) or value.tape is not self:
                got = f"got a {type(value).__name__} that is not on this tape"
                expected = "what comes from tape.input, tape.labels, tape.constant or tape.param"
                raise TypeError(error_message(self._layer, user, got, expected))

    def finish(self, y: Variable | tuple[Variable, ...], **kept: Any) -> tuple[Tensor, TapeCache]:
        """What `forward` returns. Each keyword becomes an attribute of the cache."""
        parts = y if isinstance(y, tuple) else (y,)
        self._check_on_tape("finish", parts)
        if taken := [name for name in kept if hasattr(TapeCache, name)]:
            raise ValueError(
                error_message(self._layer, "finish", f"got {taken[0]}=", "another name")
            )
        # A constant may still be on the host.
        values = tuple(
            self._layer.backend.asarray(x.value, x.dtype) if x.is_constant else x.value
            for x in parts
        )
        value = values if isinstance(y, tuple) else values[0]
        if not self._is_recording:
            return value, None  # type: ignore[return-value]  # `infer` drops it unread
        output = tuple(part.node for part in y) if isinstance(y, tuple) else y.node
        kept = {name: x.value if isinstance(x, Variable) else x for name, x in kept.items()}
        cache = TapeCache(tuple(self._inputs), self._params, tuple(self._steps), output, kept)
        return value, cache


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Variable) and not value.is_constant


def _is_variable_or_array(value: Any) -> bool:
    return isinstance(value, Variable) or getattr(value, "ndim", 0) > 0


def play_backward(layer: Layer, dy: Any, cache: TapeCache) -> Backward:
    backend, children = layer.backend, layer._tree().layers
    gradients: dict[Node | str, Tensor] = {}  # of the arrays on the tape, and of parameters by name

    def accumulate(key: Node | str | None, gradient: Tensor) -> None:
        if key is not None and gradient is not None:
            gradients[key] = backend.add(gradients[key], gradient) if key in gradients else gradient

    def take(key: Node | str, like: Any) -> Tensor:
        """What did not reach the output has a gradient of 0."""
        return gradients.pop(key) if key in gradients else backend.zeros(like.shape, like.dtype)

    for node, gradient in _output_gradients(layer, dy, cache.output_nodes):
        accumulate(node, gradient)

    for operation, inputs, outputs in reversed(cache.steps):
        if gradients.keys().isdisjoint(outputs):
            continue
        doutputs = tuple(take(node, node) for node in outputs)
        if isinstance(operation, ChildCall):
            if operation.name not in children:
                got = f"is from a layer with the child {operation.name!r}"
                raise ValueError(error_message(layer, "cache", got, "one of this layer's own"))
            child = children[operation.name]
            dchild = doutputs if operation.returned_tuple else doutputs[0]
            dinputs, grads = child.backward(dchild, operation.cache)
            _check_input_gradients(child, inputs, dinputs)
            for name, gradient in grads.items():
                accumulate(f"{operation.name}.{name}", gradient)
        else:
            dinputs = operation.backward(backend, *doutputs)
        for source, gradient in zip(inputs, dinputs, strict=False):
            accumulate(source, gradient)

    for node, name in cache.param_nodes.items():
        accumulate(name, gradients.pop(node, None))
    dinputs = tuple(None if node is None else take(node, node) for node in cache.input_nodes)
    grads = {name: take(name, p.value) for name, p in layer._parameters().items()}
    if unknown := [key for key in gradients if isinstance(key, str)]:
        got = f"has gradients for {a_few(unknown)}"
        raise ValueError(error_message(layer, "backward", got, f"the names {a_few(grads)}"))
    return dinputs, grads


def _check_input_gradients(child: Layer, inputs: Sequence[Node | None], dinputs: Any) -> None:
    """Gradients are matched to inputs by position, so a missing one would shift those after it.

    Arguments at the end that have no gradient, such as a context of None, need no entry.
    """
    for position, node in enumerate(inputs):
        if node is None:
            continue
        if not isinstance(dinputs, tuple | list) or position >= len(dinputs):
            got = f"returned no entry for input {position}"
        elif dinputs[position] is not None and (shape := np.shape(dinputs[position])) != node.shape:
            got = f"returned shape {shape} for input {position}, which has shape {node.shape}"
        else:
            continue
        expected = "a tuple with a gradient or None for each positional argument, in their order"
        raise ValueError(error_message(child, "backward", got, expected))


def _output_gradients(
    layer: Layer, dy: Any, output: Node | tuple[Node, ...]
) -> list[tuple[Node, Tensor]]:
    if isinstance(output, Node):
        return [(output, layer.take_gradient(dy, output.shape, output.dtype))]
    if not isinstance(dy, tuple | list) or len(dy) != len(output):
        expected = f"a tuple of {len(output)}, in which None stands for zeros"
        raise TypeError(error_message(layer, "dy", "does not match the outputs", expected))
    return [
        (node, layer.take_gradient(part, node.shape, node.dtype, f"dy[{position}]"))
        for position, (node, part) in enumerate(zip(output, dy, strict=True))
        if part is not None
    ]
