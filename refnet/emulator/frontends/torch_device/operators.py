"""The mode that sees each of PyTorch's operators, in the backward pass too.

An operator on the card runs on the CPU at once. Its results are then put on the card, and it is
noted as work in the current stream, so that a race with another stream's work is found.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refnet._util.tracebacks import hide_own_frames
from refnet.emulator.frontends.device import operations
from refnet.emulator.frontends.torch_device import functions, storages
from refnet.emulator.frontends.torch_device.current import Side, state
from refnet.emulator.frontends.torch_device.storages import side_of, storage_of, tensors_in
from refnet.emulator.machine.state import Verb

_EMPTY = re.compile(r"(new_)?empty.*")
# These leave their results unwritten, or change only a tensor's shape or storage.
_TOUCHES_NOTHING = re.compile(rf"{_EMPTY.pattern}|resize_.*|set_")
# These use only the shape of their first argument, or only the elements that the others choose.
# Counting all its bytes would find races in correct programs.
_SKIPS_THE_FIRST = re.compile(
    r".*_like|new_.*|index|index_select|gather|take|embedding|_index_put_impl_"
    r"|(index_.*|scatter.*|masked_.*|put)_"
)
_CUDA, _CPU = torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    @hide_own_frames
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if any(type_.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for type_ in types):
            return NotImplemented  # The subclass goes first, and we see what operators it calls.
        inputs = list(tensors_in([*args, *options.values()]))
        sides = set(map(side_of, inputs))
        is_from_card = Side.CARD in sides
        side, options = _side_of_results(options, inputs, is_from_card)
        if not isinstance(op, torch._ops.OpOverload):  # such as `torch.cond`
            with torch._C.DisableTorchFunction():
                result = op(*args, **options)
            return _place(result, side, inputs)[0]
        if op.namespace != "aten" and (is_from_card or side is Side.CARD):
            return self._run_custom(op, args, options)
        with torch._C.DisableTorchFunction():
            if is_from_card or side is Side.CARD:
                with operations.on_device():
                    return _run_on_card(op, args, options, side, inputs)
            if side is Side.HOST and Side.PINNED not in sides:
                return op(*args, **options)
            return _run_with_pinned_memory(op, args, options, side, inputs)

    def _run_custom(self, op: Any, args: Any, options: dict[str, Any]) -> Any:
        """An operator from `torch.library` is a program's own code, which has to see the card."""
        key = _CUDA if op.has_kernel_for_dispatch_key(_CUDA) else _CPU
        with self, functions.turned_on():
            return op.redispatch(torch._C.DispatchKeySet(key), *args, **options)


def _side_of_results(
    options: dict[str, Any], inputs: list[Any], is_from_card: bool
) -> tuple[Side, dict[str, Any]]:
    """With the options that the CPU can follow. Only an extension's C++ gets "cuda" this far."""
    device = options.get("device")
    if getattr(device, "type", None) == "cuda":
        return Side.CARD, options | {"device": torch.device("cpu")}
    if options.get("pin_memory"):
        return Side.PINNED, options | {"pin_memory": False}
    otherwise = Side.HOST if inputs or device is None else state.default
    return state.requested or (Side.CARD if is_from_card else otherwise), options


def _run_with_pinned_memory(
    op: Any, args: Any, options: dict[str, Any], side: Side, inputs: list[Any]
) -> Any:
    """A write is checked before it is made. Only the result tells a read from a mere view."""
    given, is_mutable = _by_name(op, args, options), op._schema.is_mutable
    if is_mutable:
        storages.use_on_host(_used(op, given, []))
    with _in_one_thread():
        result, new = _place(op(*args, **options), side, inputs)
    if not is_mutable:
        storages.use_on_host(_used(op, given, new))
    return result


@contextmanager
def _in_one_thread() -> Iterator[None]:
    """A premature access to pinned memory cannot raise an error in one of OpenMP's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _place(result: Any, side: Side, inputs: list[Any]) -> tuple[Any, list[Any]]:
    """The result on that side, and those of its tensors that are not views of an input."""
    old = {id(storage_of(tensor)) for tensor in inputs}
    new = [tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in old]
    if side is Side.PINNED and new and new[0] is result:
        result = new[0] = storages.pinned_copy(result)
    elif side is Side.CARD:
        for tensor in new:
            storages.put_on_card(storage_of(tensor))
    return result, new


def _run_on_card(op: Any, args: Any, options: dict[str, Any], side: Side, inputs: list[Any]) -> Any:
    name, result = op.overloadpacket.__name__, op(*args, **options)
    # The second result of packing is the sizes of the batches, which PyTorch keeps on the host.
    if name == "_pack_padded_sequence":
        new = _place(result[0], side, inputs)[1]
    else:
        result, new = _place(result, side, inputs)

    for tensor in inputs:
        storages.follow(storage_of(tensor))
    # An operator that changes a sparse tensor in place may give it new values.
    if side is Side.CARD and getattr(result, "layout", torch.strided) != torch.strided:
        storages.put_on_card(storage_of(result))
    # Fresh memory is often zeros, which would hide a kernel that reads it.
    if _EMPTY.fullmatch(name):
        for tensor in new:
            storages.poison(storage_of(tensor))

    given = _by_name(op, args, options)
    if used := _used(op, given, new):
        storages.enqueue(name, used)
        if _needs_values(op, name, given) or _is_blocking_copy(name, given, used):
            operations.synchronize(state.stream)
    return result


def _by_name(op: Any, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op._schema.arguments]
    return dict(zip(names, args, strict=False)) | options


def _used(op: Any, given: dict[str, Any], new: list[Any]) -> list[tuple[Verb, Any]]:
    """The schema says which arguments an operator writes, as in `add_(Tensor(a!) self, ...)`."""
    name, used = op.overloadpacket.__name__, []
    if _TOUCHES_NOTHING.fullmatch(name) or torch.Tag.inplace_view in op.tags:
        return []
    if not (new or op._schema.is_mutable or _needs_values(op, name, given)):
        return []  # It is a view, or a question about shapes.
    for argument in op._schema.arguments[1 if _SKIPS_THE_FIRST.fullmatch(name) else 0 :]:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in tensors_in(given.get(argument.name)):
            used.append((Verb.WRITES if is_written else Verb.READS, tensor))
    return used + [(Verb.WRITES, tensor) for tensor in new]


def _needs_values(op: Any, name: str, given: dict[str, Any]) -> bool:
    """Whether the host waits for values on the card, to return one or to find a result's shape."""
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index.dtype == torch.bool for index in tensors_in(given["indices"]))
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return name == "is_nonzero" or any(tag in op.tags for tag in tags)


def _is_blocking_copy(name: str, given: dict[str, Any], used: list[tuple[Verb, Any]]) -> bool:
    """Any use of a CPU tensor stands for a copy, unless it is a scalar that a launch can carry."""
    on_host = [(verb, tensor) for verb, tensor in used if side_of(tensor) is not Side.CARD]
    if given.get("non_blocking"):  # The card cannot write to pageable memory by itself.
        return any(v is Verb.WRITES and side_of(tensor) is Side.HOST for v, tensor in on_host)
    return any(name in ("copy_", "_to_copy", "to") or tensor.dim() for _, tensor in on_host)
