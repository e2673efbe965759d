"""Refusing what a card refuses, which is most often a forgotten `.cuda()`.

A program that takes its device from Triton may be meant for the CPU as well, and may treat those
tensors as the CPU's. So the checks begin only once a program names the card itself.
"""

import threading
from functools import cache
from typing import Any

import torch

from refnet.emulator.frontends.device import memory
from refnet.emulator.frontends.torch_device.storages import is_on_card

card_is_named = threading.Event()

# These and all elementwise functions need their tensors on one device. Many others do too, but
# some rightly take both kinds, as indexing and `copy_` do.
_ON_ONE_DEVICE = frozenset(
    """
    addmm allclose batch_norm bmm cat conv1d conv2d conv3d cross_entropy dot einsum embedding equal
    gather layer_norm linear matmul mm mse_loss mv nll_loss scaled_dot_product_attention stack
    """.split()  # noqa: SIM905
)


def check_call(name: str, tensors: list[Any]) -> None:
    """For a call with a tensor on the card. A CPU tensor with no axes counts as a number."""
    if not card_is_named.is_set():
        return
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on cuda:0 cannot be converted to NumPy. Call .cpu() on it first")
    if _needs_one_device(name) and any(x.dim() and _is_out_of_reach(x) for x in tensors):
        raise RuntimeError(
            f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu"
        )


def check_launch(arguments: dict[str, Any]) -> None:
    """A kernel may be given CPU tensors alone, as in a program that has no use for the card."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    if card_is_named.is_set() and any(map(is_on_card, tensors.values())):
        for name, tensor in tensors.items():
            if tensor.numel() and _is_out_of_reach(tensor):
                raise ValueError(f"argument {name!r} is a CPU tensor, which a GPU cannot reach")


def _is_out_of_reach(tensor: Any) -> bool:
    """Pinned memory is within reach, and so is the card's when it has come by way of DLPack."""
    if is_on_card(tensor) or not torch._C._has_storage(tensor) or type(tensor) not in _PLAIN:
        return False
    return not memory.holding(tensor.data_ptr())


_PLAIN = torch.Tensor, torch.nn.Parameter  # A subclass may keep its values anywhere.


@cache
def _needs_one_device(name: str) -> bool:
    operator = getattr(torch.ops.aten, name.strip("_"), None)
    overloads: list[Any] = getattr(operator, "op_overloads", list)()
    return name in _ON_ONE_DEVICE or any(torch.Tag.pointwise in own.tags for own in overloads)
