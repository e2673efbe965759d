"""What tensors.cpp and c10_cuda.cpp ask of Python. They call it as they call CUDA's runtime."""

import torch

from refnet.emulator.frontends.cuda_runtime.arguments import Int
from refnet.emulator.frontends.device.streams import Stream
from refnet.emulator.frontends.torch_device import storages
from refnet.emulator.frontends.torch_device.current import Side, state


def refnetIsOnCard(storage: int) -> bool:
    return storages.is_on_card(torch.UntypedStorage._new_with_weak_ptr(storage))


def refnetCopyingToHost(is_copying: Int) -> None:
    """An operator cannot tell this from its `device`, since the card's tensors have the CPU's."""
    state.requested = Side.HOST if is_copying else None


def refnetCurrentStream() -> int:
    return state.stream.handle


def refnetSetCurrentStream(stream: Stream) -> None:
    state.stream = stream
