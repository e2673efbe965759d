"""What the notebooks share."""

import logging
import os
import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import display

import refnet
from refnet.compiler.availability import compiler_name, why_no_nvidia_compiler
from refnet.emulator import KernelError, emulate, install

_WHERE = {
    "gpu": "Kernels run on a GPU. Counts and checks of memory accesses come from the emulator.",
    "emulator": "Kernels run on the emulator: compiled for a GPU by {}, and executed by the CPU.",
}


def start() -> str:
    """Choose what runs the kernels, say so, and give its name: gpu or emulator."""
    logging.getLogger("refnet").setLevel(logging.ERROR)  # its notice would say the same
    executor = refnet.cuda.executor()
    if executor == "simulator":
        raise RuntimeError(
            "The course needs the emulator or a GPU, but the simulator has been chosen. "
            "Start Jupyter again without REFNET_EXECUTOR=simulator or NUMBA_ENABLE_CUDASIM=1."
        )
    print(_WHERE[executor].format(compiler_name()))
    if executor == "emulator":
        install()  # Numba's own kernel[blocks, threads](...) now runs there.
    # The lessons' arrays are small and on the host, on purpose.
    warnings.filterwarnings("ignore", ".*(Grid size|Host array used)")
    warnings.filterwarnings("ignore", "IProgress not found")  # A download's bar is then text.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9's default, less its warning
    np.set_printoptions(precision=4, linewidth=100)
    plt.rcParams.update({"figure.constrained_layout.use": True, "axes.titlesize": "medium"})
    return executor


def show_figure(description: str) -> None:
    """Display the current figure, with alternative text for a reader who cannot see it."""
    figure = plt.gcf()
    display(figure, metadata={"image/png": {"alt": description}})
    plt.close(figure)


def has_nvidia_compiler() -> bool:
    """refnet's tuned kernels and CUDA C++ need it. The plain kernels and your own do not."""
    return why_no_nvidia_compiler() is None


def left_out(what: str, why: str | None = None) -> None:
    """Say what cannot run here, and what to install. By default that is NVIDIA's compiler."""
    print(f"Left out: {what}.")
    print(why or why_no_nvidia_compiler())


def available_kernels() -> tuple[str, ...]:
    """Which of refnet's kernels can run here. If the tuned ones cannot, it says so."""
    if has_nvidia_compiler():
        return "plain", "tuned"
    left_out("the tuned kernels")
    return ("plain",)


def show_fault(kernel: Any, blocks: int, threads: int, *args: Any) -> None:
    """Launch a faulty kernel on the emulator, GPU or not, and print what the sanitizer finds."""
    try:
        emulate(kernel)[blocks, threads](*args)
    except KernelError as error:
        print(str(error).replace(": ", ":\n  ", 2).replace(" in a race", "\n  in a race"))
    else:
        raise AssertionError("the sanitizer found no fault")


def assert_coalesced(profile: Any) -> None:
    """A coalesced request for 32 float32 values moves 4 sectors, and uses all their 128 bytes."""
    sectors = profile.sectors_per_request
    used = (profile.bytes_read + profile.bytes_written) / profile.requests
    assert (sectors, used) == (4, 128), (
        f"On average a request moves {sectors:.1f} sectors for {used:.0f} bytes, "
        "where a coalesced one moves 4 for 128."
    )
