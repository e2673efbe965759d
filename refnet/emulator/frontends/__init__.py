"""`emulate`, and one module for each language in which it takes kernels.

numba_kernels.py    Numba, with numba_arguments.py
triton_kernels.py   Triton, with triton_tuning/ for @triton.autotune
cuda_kernels.py     CUDA C++, which is compiled and then launched as PTX is
host_code.py        such kernels in a file that has host code too
ptx_kernels.py      PTX from any compiler, with c_arguments.py
cpp_signatures.py   the names and types that C++ gave a kernel, from its PTX
host_arrays.py      other libraries' arrays as NumPy's
titles.py           what the profiler's tables call a kernel
installation.py     putting the emulator in a GPU's place, for an unchanged program
device/             the one stand-in device that such a program sees
numba_device/       that device as Numba sees it
torch_device/       that device as PyTorch sees it
cuda_runtime/       that device as CUDA C++ sees it
startup/            what makes Python install the emulator under `refnet run`
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from refnet._util.instrumentation import MAX_INSTRUCTIONS
from refnet._util.tracebacks import hide_own_frames
from refnet.compiler.architectures import architecture
from refnet.compiler.availability import why_no_compiler
from refnet.compiler.numba import toolchain
from refnet.emulator.frontends import numba_kernels, ptx_kernels, triton_kernels
from refnet.emulator.runtime.launch import Options
from refnet.emulator.runtime.limits import unpack


def emulate(
    kernel: Any,
    *,
    max_instructions: int | None = MAX_INSTRUCTIONS,
    arch: str | None = None,
    every_config: bool = False,
) -> "EmulatedKernel":
    """A kernel that runs on the CPU, on arrays in place, with every check on.

    The kernel is a @cuda.jit or @triton.jit function, or comes from `load_cuda` or `load_ptx`.
    Launch it as `emulate(kernel)[blocks, threads](*args)`. As in Numba, the brackets may go on with
    a stream, which is ignored, and bytes of shared memory. For Triton they hold the grid alone.

    Threads that are still running after `max_instructions` are taken to be in an endless loop.
    `arch` is the GPU's architecture, such as "sm_90". With `every_config`, all the configs of a
    @triton.autotune are run and compared, since a GPU may choose any of them.
    """
    options = Options(
        architecture(arch),
        checked=True,
        max_instructions=max_instructions,
        every_config=every_config,
    )
    if isinstance(kernel, ptx_kernels.LoadedKernel):
        options = options if arch else options._replace(arch=kernel._arch)
        return EmulatedKernel(partial(ptx_kernels.launch, kernel, options), unpack)
    if triton_kernels.is_kernel(kernel):
        return EmulatedKernel(partial(triton_kernels.launch, kernel, options))
    if reason := why_no_compiler():
        raise RuntimeError(f"emulate() runs compiled kernels, but {reason}")
    if not toolchain.is_kernel_type(kernel.__class__):
        raise TypeError(
            f"emulate: got {kernel.__class__.__name__}; expected a @cuda.jit kernel, "
            "a @triton.jit kernel, or one from load_cuda or load_ptx"
        )
    return EmulatedKernel(partial(numba_kernels.launch, kernel, options), unpack)


@hide_own_frames
def _launch(launch: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    return launch(*args, **named)


class EmulatedKernel:
    def __init__(self, launch: Callable[..., Any], check: Callable[[Any], Any] = bool) -> None:
        self._launch, self._check = launch, check

    def __getitem__(self, configuration: Any) -> Callable[..., Any]:
        self._check(configuration)  # a mistake in the brackets is reported at the brackets
        return partial(_launch, self._launch, configuration)

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise TypeError("the launch lacks its brackets: emulate(kernel)[blocks, threads](*args)")
