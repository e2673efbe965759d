"""From a user's function or module to a formula of its inputs and its parameters."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from refnet.testing.numerics.lowering.following import Following
from refnet.testing.numerics.lowering.running import Running
from refnet.testing.numerics.tensors import to_host
from refnet.testing.numerics.tracing.array import traced_among


class Lowered(NamedTuple):
    formula: Callable[..., Any]  # of the inputs and then the parameters, plain or Traced
    params: dict[str, np.ndarray]


def lowered(reference: Callable[..., Any]) -> Lowered:
    """PyTorch itself computes the formula for plain arrays. For Traced ones NumPy follows it."""
    is_module = isinstance(reference, torch.nn.Module)
    named = dict(reference.named_parameters()) if is_module else {}  # type: ignore[attr-defined]

    def formula(*arrays: Any) -> Any:
        traced, count = traced_among(*arrays), len(arrays) - len(named)
        with torch.inference_mode():
            run = Following(traced[0].trace) if traced else Running(_float_type(arrays))
            tensors = list(map(run.tensor, arrays))
            for parameter, tensor in zip(named.values(), tensors[count:], strict=True):
                run.stand_ins[id(parameter)] = parameter, tensor
            function = _twin(reference, run.stand_in) if is_module else reference
            y = run.call(function, tensors[:count])
            return tuple(run.arrays(y)) if isinstance(y, tuple | list) else run.arrays(y)

    formula.__name__ = getattr(reference, "__name__", type(reference).__name__)
    vars(formula)["takes_arrays"] = True  # so no error is put down to a wrong `framework`
    if signature := _signature(getattr(reference, "forward", reference), list(named)):
        vars(formula)["__signature__"] = signature
    return Lowered(formula, {name: to_host(x).copy() for name, x in named.items()})


def _float_type(arrays: Sequence[Any]) -> Any:
    first = next((x.dtype for x in map(np.asarray, arrays) if x.dtype.kind == "f"), None)
    return torch.float32 if first == np.float32 else torch.float64


def _twin(module: Any, stand_in: Callable[[Any], Any]) -> Any:
    """A shallow copy with other tensors. What `forward` stores, such as a cache, goes into it."""

    def copied(x: Any) -> Any:
        return copy.copy(x) if isinstance(x, dict | list | set) else x

    twin = object.__new__(type(module))
    vars(twin).update({name: copied(x) for name, x in vars(module).items()})
    for tensors in (twin._parameters, twin._buffers):
        tensors.update({name: stand_in(x) for name, x in tensors.items() if x is not None})
    twin._modules.update({n: _twin(m, stand_in) for n, m in twin._modules.items() if m is not None})
    return twin


def _signature(function: Any, params: list[str]) -> inspect.Signature | None:
    """The function's own, with one more required argument for each parameter.

    Only the number of arguments is checked against it, so those can come first.
    """
    try:
        own = inspect.signature(function).parameters.values()
    except ValueError:  # PyTorch's built-in functions have none
        return None
    kind = inspect.Parameter.POSITIONAL_ONLY
    extra = [inspect.Parameter(f"_parameter_{i}", kind) for i in range(len(params))]
    return inspect.Signature([*extra, *own])
