"""The mode that sees each call of PyTorch from Python, and each look at a tensor's attributes.

It answers what a program asks about devices, and turns a request for the card into one for the CPU.
PyTorch turns a mode off while that mode handles a call, so the code here sees plain CPU tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from refnet._util.dlpack import from_dlpack
from refnet._util.tracebacks import hide_own_frames
from refnet.emulator.frontends.torch_device import autocast, storages, strictness
from refnet.emulator.frontends.torch_device.current import Side, placing
from refnet.emulator.frontends.torch_device.storages import is_on_card, side_of, tensors_in
from refnet.emulator.frontends.torch_device.streams import card_device, index_of
from refnet.emulator.machine.state import Verb

Function = Callable[..., Any]

CARD = card_device()


class Functions(TorchFunctionMode):
    @hide_own_frames
    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func in _METHODS:
            return _METHODS[func](*args, **options)
        if func in _OF_CARD_TENSORS and is_on_card(args[0]):
            return _OF_CARD_TENSORS[func](*args, **options)
        return call(func, args, options)


def turned_on() -> AbstractContextManager[object]:
    """For the program's own code, when PyTorch calls it while this mode is handling a call."""
    is_on = any(isinstance(mode, Functions) for mode in _get_current_function_mode_stack())
    return nullcontext() if is_on else Functions()


def call(function: Function, args: Any, options: dict[str, Any]) -> Any:
    """Call a function that may take `device` or `pin_memory`, and put its results where it says."""
    requested = None
    if options.get("device") is not None:
        requested, device = _side_and_device(options["device"])
        options = options | {"device": device}
    if options.get("pin_memory"):
        requested, options = Side.PINNED, options | {"pin_memory": False}
    if function in _FROM_DATA:
        return _from_data(function, args, options, requested)

    tensors = list(tensors_in([*args, *options.values()]))
    if any(map(is_on_card, tensors)):
        strictness.check_call(getattr(function, "__name__", ""), args, tensors)
        if function in _READ_BY_THE_HOST:
            storages.copy_to_host(args[0])
        with placing(requested, Side.CARD):
            return autocast.call(function, args, options)
    with placing(requested, Side.HOST):
        return function(*args, **options)


def _side_and_device(device: Any) -> tuple[Side, Any]:
    """The side that a program means by a device, and the device that PyTorch is to use for it."""
    given, device = device, _device(device)
    if device.type != "cuda":
        return Side.HOST, device
    if given is not CARD:  # which is what Triton and `tensor.device` give
        strictness.card_is_named.set()
    index_of(device.index)
    return Side.CARD, torch.device("cpu")


def _device(*args: Any, **options: Any) -> Any:
    """`torch.device`. A number alone means a card."""
    if args and args[0] is CARD:
        return CARD
    is_number = len(args) == 1 and isinstance(args[0], int)
    return torch.device("cuda", *args) if is_number else torch.device(*args, **options)


def _from_data(function: Function, args: Any, options: dict[str, Any], side: Side | None) -> Any:
    """These fill their result without an operator, or share the memory that they are given."""
    if function in (Tensor.new, Tensor.new_tensor) and is_on_card(args[0]):
        side = side or Side.CARD
    elif args and not isinstance(args[0], Tensor) and hasattr(args[0], "__cuda_array_interface__"):
        args = storages.borrow(args[0]), *args[1:]
    with placing(None, Side.HOST):
        tensor = function(*args, **options)
    if side is None or side is side_of(tensor):
        return tensor
    if tensor.is_leaf and not any(tensor is argument for argument in args):
        return _move(tensor.detach(), side).requires_grad_(tensor.requires_grad)
    return _move(tensor, side)


def _move(tensor: Any, side: Side, **options: Any) -> Any:
    """A copy on another side, whose gradient is copied back."""
    source = Side.CARD if is_on_card(tensor) else Side.HOST
    with placing(side, side):
        moved = tensor.to(**options | {"copy": True})
    if moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda dx, dy: (_moved_back(dx[0], source),))
    return moved


def _moved_back(gradient: Any, side: Side) -> Any:
    with torch._C.DisableTorchFunction():
        return None if gradient is None else _move(gradient, side)


def _to(tensor: Any, *args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = CARD if is_on_card(args[0]) else args[0].device, args[0].dtype, *args[1:]
    if args and not isinstance(args[0], torch.dtype | None):
        options["device"], args = args[0], args[1:]
    if options.get("device") is None:
        return call(Tensor.to, (tensor, *args), options)

    side, options["device"] = _side_and_device(options["device"])
    if args and isinstance(args[0], bool):
        args = None, *args
    options |= dict(zip(("dtype", "non_blocking", "copy"), args, strict=False))
    if (side is Side.CARD) == is_on_card(tensor):
        with placing(None, side):
            return tensor.to(**options)
    is_async = side is Side.HOST and options.get("non_blocking") and options["device"].type == "cpu"
    return _move(tensor, Side.PINNED if is_async else side, **options)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(tensor, index_of(device), non_blocking=non_blocking, **options)


def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """The older way to name both a device and a dtype, as in "torch.cuda.FloatTensor"."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda." if is_on_card(tensor) else "torch.")
    if isinstance(dtype, str):
        dtype = {f"{t.__module__}.{t.__name__}": t for t in torch._tensor_classes}.get(dtype, dtype)
    if dtype in torch._tensor_classes and not dtype.is_sparse:
        return _to(tensor, CARD if dtype.is_cuda else "cpu", dtype.dtype, non_blocking, **options)
    return call(Tensor.type, (tensor, dtype, non_blocking), options)


def _parse_to(*args: Any, **options: Any) -> Any:
    """How `Module.to` reads its arguments."""
    keeps_card = any(argument is CARD for argument in (*args, *options.values()))
    if args and isinstance(args[0], Tensor) and is_on_card(args[0]):
        args = CARD, args[0].dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = _device(args[0]), *args[1:]
    elif options.get("device") is not None:
        options["device"] = _device(options["device"])
    device, *rest = torch._C._nn._parse_to(*args, **options)
    return CARD if keeps_card else device, *rest


def _pin_memory(tensor: Any, device: Any = None) -> Any:
    if is_on_card(tensor):
        raise RuntimeError("pin_memory: the tensor is on the card. Only a CPU tensor can be pinned")
    return tensor if side_of(tensor) is Side.PINNED else _move(tensor, Side.PINNED)


def _numpy(tensor: Any, *, force: bool = False) -> Any:
    return _to(tensor, "cpu").numpy(force=True) if force else call(Tensor.numpy, (tensor,), {})


def _tolist(tensor: Any) -> Any:
    values = call(Tensor.tolist, (tensor,), {})
    storages.use_on_host([(Verb.READS, tensor)])
    return values


def _pad_packed_sequence(*args: Any, **options: Any) -> Any:
    """PyTorch keeps the lengths on the host."""
    padded, lengths = call(torch._pad_packed_sequence, args, options)
    with placing(None, Side.HOST):
        return padded, torch.tensor(lengths.tolist())


def _data_ptr(tensor: Any) -> int:
    address = tensor.data_ptr()
    storages.addressed.add(tensor.untyped_storage())
    return address


def _array_interface(tensor: Any) -> dict[str, Any]:
    if tensor.requires_grad:
        raise RuntimeError("a tensor that requires a gradient has no array interface. Detach it")
    fields = from_dlpack(tensor).__array_interface__
    return {name: fields[name] for name in ("shape", "typestr", "strides", "data")} | {"version": 2}


_METHODS: dict[Function, Function] = {
    torch.device: _device,
    torch._C._nn._parse_to: _parse_to,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: _to(tensor, "cpu", **options),
    Tensor.type: _type,
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda tensor, device=None: side_of(tensor) is Side.PINNED,
    Tensor.data_ptr: _data_ptr,
    Tensor.tolist: _tolist,
}
_OF_CARD_TENSORS: dict[Function, Function] = {
    Tensor.device.__get__: lambda tensor: CARD,
    Tensor.is_cuda.__get__: lambda tensor: True,
    Tensor.is_cpu.__get__: lambda tensor: False,
    Tensor.get_device: lambda tensor: 0,
    torch.get_device: lambda tensor: 0,
    Tensor.__cuda_array_interface__.__get__: _array_interface,
    Tensor.share_memory_: lambda tensor: tensor,  # as on a card
    Tensor.numpy: _numpy,
    torch._pad_packed_sequence: _pad_packed_sequence,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new, Tensor.new_tensor}
_FROM_DATA |= {torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor}
# These read a tensor's memory without an operator that we would see.
_READ_BY_THE_HOST = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__repr__,
    Tensor.__format__,
}
