"""The table from ATen's operators to NumPy, and how a rule in it is called.

A rule takes the operator's arguments, with arrays for tensors and with the defaults filled in. It
must not change them. A rule with the keyword `out_shape` is also told the shape of its result.
A rule may leave its result in another shape of the same size, or in one that broadcasts.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}  # by a name such as "max", or such as "max.dim" for one overload

# These say how a result is stored, which PyTorch's own result shows.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def rule_for(op: Any) -> Rule | None:
    return RULES.get(op.__name__, RULES.get(name_of(op))) if op.namespace == "aten" else None


def apply(op: Any, args: Any, options: dict[str, Any], y: Any, array: Rule) -> list[Any]:
    """Each tensor of PyTorch's result y, with the rule's array for it."""
    rule, outputs = rule_for(op), tensors_in(y)
    assert rule
    positional, keywords = [], {}
    for i, argument in enumerate(op._schema.arguments):
        if argument.name not in _STORAGE:
            x = args[i] if i < len(args) else options.get(argument.name, argument.default_value)
            if argument.kwarg_only:
                keywords[argument.name] = each(array, x, torch.Tensor)
            else:
                positional.append(each(array, x, torch.Tensor))
    if _takes_shape(rule):
        keywords["out_shape"] = tuple(outputs[0].shape)
    arrays = rule(*positional, **keywords)
    return list(zip(outputs, arrays if isinstance(arrays, tuple) else [arrays], strict=True))


@cache
def _takes_shape(rule: Rule) -> bool:
    function = rule.func if isinstance(rule, partial) else rule
    return inspect.isfunction(function) and "out_shape" in inspect.signature(function).parameters


def each(function: Rule, x: Any, kind: type = object) -> Any:
    """Nested lists, with the function applied to each item of this kind."""
    if isinstance(x, list | tuple):
        return [each(function, item, kind) for item in x]
    return function(x) if isinstance(x, kind) else x


def tensors_in(x: Any) -> list[Any]:
    if isinstance(x, list | tuple):
        return [tensor for item in x for tensor in tensors_in(item)]
    return [x] if isinstance(x, torch.Tensor) else []
