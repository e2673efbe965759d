"""Refusing what a card refuses, which is most often a forgotten `.cuda()`.

A program that takes its device from Triton may be meant for the CPU as well, and may treat those
tensors as the CPU's. So the checks begin only once a program names the card itself.
"""

import threading
from functools import cache
from typing import Any

import torch

from refnet.emulator.frontends.device import memory
from refnet.emulator.frontends.device.memory import Kind
from refnet.emulator.frontends.torch_device.storages import is_on_card, tensors_in

card_is_named = threading.Event()

# These, losses and elementwise functions need their tensors on one device. Many others do too, but
# some rightly take both kinds, as indexing and `copy_` do.
_ON_ONE_DEVICE = frozenset(
    """
    addmm allclose baddbmm batch_norm binary_cross_entropy binary_cross_entropy_with_logits bmm cat
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity
    cross_entropy dot einsum embedding equal gather group_norm gru_cell index_select instance_norm
    kl_div layer_norm linear lstm_cell matmul mm multi_head_attention_forward mv rms_norm
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention scatter scatter_add stack
    """.split()  # noqa: SIM905
)
# So do these, but for their integers, which may be the lengths of sequences.
_WITH_LENGTHS = frozenset(["ctc_loss", "gru", "lstm", "rnn_relu", "rnn_tanh"])


def check_call(name: str, args: Any, tensors: list[Any]) -> None:
    """For a call with a tensor on the card. A CPU tensor with no axes counts as a number."""
    if not card_is_named.is_set():
        return
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on cuda:0 cannot be converted to NumPy. Call .cpu() on it first")
    if name in ("__getitem__", "__setitem__"):  # Only an index on the card needs its tensor there.
        tensors = args[:1] if any(x.dim() and is_on_card(x) for x in tensors_in(args[1])) else []
    elif name in _WITH_LENGTHS:
        tensors = [x for x in tensors if x.is_floating_point()]
    elif not _needs_one_device(name):
        return
    if any(x.dim() and _is_outside(x, Kind.DEVICE, Kind.MANAGED) for x in tensors):
        raise RuntimeError(
            f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu"
        )


def check_launch(arguments: dict[str, Any]) -> None:
    """A kernel may be given CPU tensors alone, as in a program that has no use for the card."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    if card_is_named.is_set() and any(map(is_on_card, tensors.values())):
        for name, tensor in tensors.items():
            if tensor.numel() and _is_outside(tensor, *Kind):  # It can reach pinned memory.
                raise ValueError(f"argument {name!r} is a CPU tensor, which a GPU cannot reach")


def _is_outside(tensor: Any, *kinds: Kind) -> bool:
    """It goes by the address, since the card's memory may have come by way of DLPack."""
    if is_on_card(tensor) or not torch._C._has_storage(tensor) or type(tensor) not in _PLAIN:
        return False
    allocation = memory.holding(tensor.data_ptr())
    return allocation is None or allocation.kind not in kinds


_PLAIN = torch.Tensor, torch.nn.Parameter  # A subclass may keep its values anywhere.


@cache
def _needs_one_device(name: str) -> bool:
    operator = getattr(torch.ops.aten, name.strip("_"), None)
    overloads: list[Any] = getattr(operator, "op_overloads", list)()
    is_elementwise = any(torch.Tag.pointwise in own.tags for own in overloads)
    return is_elementwise or name in _ON_ONE_DEVICE or name.endswith("_loss")
