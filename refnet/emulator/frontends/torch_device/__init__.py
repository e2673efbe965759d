"""A card for PyTorch that is the stand-in device, so that an unchanged program runs without a GPU.

Every tensor really is a CPU tensor, and PyTorch's own operators run on the CPU. A tensor is "on the
card" if its storage is an allocation of the device's. Two of PyTorch's modes keep up that pretence.

storages.py    which storages are on the card or pinned
functions.py   the mode that sees calls from Python, with their `device="cuda"` and `.is_cuda`
operators.py   the mode that sees each operator, and makes it work in a stream
strictness.py  refusing a CPU tensor where a card would
autocast.py    the dtypes of mixed precision
current.py     a thread's current stream, and where its new tensors go
streams.py     `torch.cuda.Stream` and `torch.cuda.Event`
card.py        what else `torch.cuda` says of the card
patches.py     all that is replaced in PyTorch, but for the building of extensions
extensions/    `load` and `load_inline` of `torch.utils.cpp_extension`

Triton works without PyTorch, so `current.py` and `streams.py` can be imported without it too.
"""

from refnet._util.first_use import once


@once
def install() -> None:
    """Call this once PyTorch has been imported."""
    from refnet.emulator.frontends.torch_device import patches

    patches.install()


@once
def install_extensions() -> None:
    """Call this once `torch.utils.cpp_extension` has been imported."""
    from refnet.emulator.frontends.torch_device.extensions import loading

    loading.install()
