"""Which executor runs the kernels: a GPU, the emulator or Numba's simulator.

Numba fixes its mode, compiler or simulator, when `numba.cuda` is first imported. So the choice is
made once, before that import.
"""

import logging
import os
import sys

from refnet._util.first_use import once
from refnet.compiler import availability
from refnet.cuda.runtime.executor import Executor

EXECUTORS = {
    "gpu": "the compiled kernels run on an NVIDIA GPU",
    "emulator": "the compiled kernels run on the CPU, not on a GPU",
    "simulator": "the kernels' Python source runs on the CPU, very slowly, not on a GPU",
}


class ExecutorError(RuntimeError):
    """The executor that was asked for cannot run here."""


@once
def executor() -> str:
    """What runs the kernels in this process: "gpu", "emulator" or "simulator".

    The first that is available is chosen, unless REFNET_EXECUTOR names one.
    """
    forced = os.environ.get("REFNET_EXECUTOR")
    if not forced:
        available = (name for name in ("gpu", "emulator") if not why_unavailable(name))
        name = next(available, "simulator")
    elif forced not in EXECUTORS:
        raise ExecutorError(f"REFNET_EXECUTOR is {forced!r}; expected gpu, emulator or simulator")
    else:
        name = forced
    if reason := why_unavailable(name):
        raise ExecutorError(f"refnet cannot use the {name} executor: {reason}")

    if name == "simulator":
        availability.enable_simulator()
    availability.load_numba()
    if name != "gpu":
        logging.getLogger("refnet").warning("refnet: using the %s: %s.", name, EXECUTORS[name])
    return name


@once
def current_executor() -> Executor:
    """The executor that `executor()` names."""
    return {"gpu": _gpu, "emulator": _emulator, "simulator": _simulator}[executor()]()


# Each executor is imported only if it is chosen, since each needs packages that the others do not.


def _gpu() -> Executor:
    from numba import cuda

    from refnet.cuda.runtime.gpu_executor import GpuExecutor

    return GpuExecutor(cuda)


def _emulator() -> Executor:
    from refnet.cuda.runtime.emulator_executor import EmulatorExecutor

    return EmulatorExecutor()


def _simulator() -> Executor:
    from numba import cuda

    from refnet.cuda.runtime.numba_executor import SimulatorExecutor

    return SimulatorExecutor(cuda)


def why_unavailable(name: str) -> str | None:
    """Why an executor cannot run in this process and what to do about it, or None if it can."""
    if name == "simulator":
        if "numba.cuda" in sys.modules and not availability.simulating():
            return (
                "numba.cuda was imported too early. Move the line `from numba import cuda` below "
                "a call to refnet.cuda.executor(), or set NUMBA_ENABLE_CUDASIM=1"
            )
        return None
    if (reason := availability.why_no_compiler()) or name == "emulator":
        return reason
    if availability.emulator_is_installed.is_set():
        return "`refnet run` or refnet.emulator.install() has put the emulator in its place"

    from numba import cuda

    if cuda.is_available():
        return None
    return (
        "no NVIDIA GPU with a working driver was found. Check that nvidia-smi lists one; "
        "if it shows CUDA 12, install the cu12 extra"
    )
