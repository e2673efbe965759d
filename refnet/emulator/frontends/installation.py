"""Putting the emulator in the place of the GPU, for a whole process."""

import os
from functools import partial

from refnet._util.import_hooks import when_imported
from refnet._util.instrumentation import MAX_INSTRUCTIONS, sanitizing
from refnet.compiler.architectures import architecture
from refnet.compiler.availability import emulator_is_installed
from refnet.emulator.frontends import numba_device, torch_device, triton_kernels
from refnet.emulator.frontends.cuda_runtime.state import process
from refnet.emulator.runtime.launch import Options


def install(
    *,
    max_instructions: int | None = MAX_INSTRUCTIONS,
    arch: str | None = None,
    every_config: bool = False,
) -> None:
    """From now on, Numba's and Triton's own launches run on the emulator, with every check on.

    PyTorch then has one card, which is the emulator too. This is `refnet run` for a notebook. None
    of those libraries is imported until the program imports it.
    """
    options = Options(
        architecture(arch),
        checked=True,
        max_instructions=max_instructions,
        every_config=every_config,
    )
    if emulator_is_installed.is_set() and options.arch != architecture():
        raise ValueError(f"arch is {arch!r}, but the emulator is installed as {architecture()}")
    when_imported("numba.cuda", partial(numba_device.install, options))
    when_imported("triton.knobs", triton_kernels.turn_interpreter_off)
    when_imported("triton", partial(triton_kernels.install, options))
    when_imported("torch", torch_device.install)
    when_imported("torch.utils.cpp_extension", torch_device.install_extensions)
    process.options = options
    emulator_is_installed.set()
    os.environ["REFNET_ARCH"] = str(options.arch)  # for the device's attributes, and for layers
    os.environ.pop("TRITON_INTERPRET", None)  # which Triton reads as it is imported
    sanitizing.set(True)
