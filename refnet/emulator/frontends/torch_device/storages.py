"""Which of PyTorch's storages are on the card or pinned. A view shares its tensor's storage."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from refnet.emulator.frontends.device import host_accesses, memory, operations
from refnet.emulator.frontends.device.memory import Allocation, Kind
from refnet.emulator.frontends.device.ranges import Strided
from refnet.emulator.frontends.torch_device.current import Side, state
from refnet.emulator.machine.state import POISON, Verb


@dataclass
class Usage:
    """The bytes of the tensors on the card."""

    current: int = 0
    peak: int = 0


usage = Usage()

_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}

_sides: weakref.WeakKeyDictionary[Any, Side] = weakref.WeakKeyDictionary()
# For a storage on the card: the address and size that it was adopted with, and what frees that.
_adopted: weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], Callable[[], object]]]
_adopted = weakref.WeakKeyDictionary()
addressed: weakref.WeakSet[Any] = weakref.WeakSet()  # those whose address the program has taken


@cache
def announce() -> None:
    print(
        "refnet: PyTorch's card is the emulator. PyTorch's own operators run on the CPU.",
        file=sys.stderr,
    )


def storage_of(tensor: Any) -> Any:
    """A sparse tensor's is that of its values. None for a tensor that has no storage."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as inside `torch.vmap`
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.layout in _SPARSE:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def side_of(value: Any) -> Side:
    """Where a tensor or a storage is."""
    storage = storage_of(value) if isinstance(value, torch.Tensor) else value
    return Side.HOST if storage is None else _sides.get(storage, Side.HOST)


def is_on_card(value: Any) -> bool:
    return side_of(value) is Side.CARD


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def put_on_card(storage: Any) -> None:
    """Make the storage's bytes an allocation of the device's, for as long as the storage lives."""
    if storage is not None and storage.device.type == "cpu" and storage not in _sides:
        announce()
        _sides[storage], _adopted[storage] = Side.CARD, ((0, 0), lambda: None)
        follow(storage)


def follow(storage: Any) -> None:
    """A storage that has been resized has other bytes, which become a new allocation."""
    if storage is None or storage not in _adopted:
        return
    (old, free), new = _adopted[storage], (storage.data_ptr(), storage.nbytes())
    if new != old:
        free()
        if storage.nbytes():
            free = _free_with(storage, memory.adopt(memory.host_bytes(*new), Kind.DEVICE))
            usage.current += storage.nbytes()
            usage.peak = max(usage.peak, usage.current)
        _adopted[storage] = new, free


def poison(storage: Any) -> None:
    """Floats become NaN, and integers -1, as in any other unwritten memory of the device's."""
    if storage is not None and storage in _adopted and storage.nbytes():
        memory.host_bytes(storage.data_ptr(), storage.nbytes()).fill(POISON)


def resize(storage: Any, size: int) -> Any:
    """`UntypedStorage.resize_`, which is no operator."""
    torch._C.StorageBase.resize_(storage, size)
    follow(storage)
    return storage


def _free_with(storage: Any, allocation: Allocation) -> Callable[[], object]:
    def free() -> None:
        usage.current -= allocation.size if allocation.kind is Kind.DEVICE else 0
        memory.free(allocation)

    finalizer = weakref.finalize(storage, free)
    finalizer.atexit = False
    return finalizer


def pinned_copy(tensor: Any) -> Any:
    """Pinned memory comes from the device, so that it can be closed to the host during a copy."""
    size = tensor.untyped_storage().nbytes()
    allocation = memory.allocate(max(size, 1), Kind.PINNED)
    storage = torch.from_numpy(allocation.data).untyped_storage()
    allocation.data[:size] = memory.host_bytes(tensor.untyped_storage().data_ptr(), size)
    _sides[storage] = Side.PINNED
    _free_with(storage, allocation)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def borrow(array: Any) -> Any:
    """A tensor over the memory of another library's device array, which it keeps alive."""
    view = memory.as_numpy(array)
    tensor = torch.from_numpy(view)
    weakref.finalize(tensor.untyped_storage(), lambda owner: None, array)
    _sides[tensor.untyped_storage()] = Side.CARD
    return tensor


def enqueue(name: str, used: list[tuple[Verb, Any]]) -> None:
    """Note work on these tensors in the current stream."""
    uses = [
        ("", verb, _bytes_of(tensor))
        for verb, tensor in used
        if side_of(tensor) is not Side.HOST and _is_plain(tensor)
    ]
    operations.enqueue(f"PyTorch's {name}", state.stream, uses)


def use_on_host(used: list[tuple[Verb, Any]]) -> None:
    """Report it if a stream may still be using the same bytes of pinned memory."""
    for verb, tensor in used:
        if side_of(tensor) is Side.PINNED and _is_plain(tensor):
            allocation = memory.require(tensor.data_ptr())
            with operations.on_device():
                host_accesses.check(allocation, _bytes_of(tensor).ranges(), verb is Verb.WRITES)


def _is_plain(tensor: Any) -> bool:
    """Whether it has bytes, and its shape and strides say which."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (is_wrapped or tensor.is_nested or tensor.layout in _SPARSE) and tensor.numel() > 0


def _bytes_of(tensor: Any) -> Strided:
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    return Strided(tensor.data_ptr(), tuple(tensor.shape), strides, itemsize)


def copy_to_host(tensor: Any) -> None:
    """Note what a card would do before the host could read the tensor, as `tolist` does."""
    enqueue("copy to the host", [(Verb.READS, tensor)])
    operations.synchronize(state.stream)


def addressed_on_the_host() -> list[np.ndarray]:
    """The bytes of the CPU tensors that a table of `data_ptr()`s may lead to."""
    storages = [s for s in list(addressed) if s not in _sides and s.device.type == "cpu"]
    return [memory.host_bytes(s.data_ptr(), s.nbytes()) for s in storages if s.nbytes()]
