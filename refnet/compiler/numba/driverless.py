"""Letting Numba's own dispatcher compile with no driver, as a kernel with a signature needs."""

from functools import cache, wraps
from typing import Any

from refnet._util.tracebacks import hide_own_frames
from refnet.compiler import availability
from refnet.compiler.architectures import architecture
from refnet.compiler.numba import patches, toolchain


def allow_signatures() -> None:
    """Numba compiles such a kernel where it is defined, which fails if there is no driver."""
    from numba import cuda

    if not availability.simulating() and cuda.cuda_error():
        compile_for_the_emulator()


@cache
def compile_for_the_emulator() -> None:
    """From now on, whatever Numba compiles in this process is compiled as refnet's kernels are."""
    from numba.cuda.dispatcher import CUDADispatcher

    availability.restore_row_stack()
    for name in ("compile", "compile_device"):
        setattr(CUDADispatcher, name, _with_patches(getattr(CUDADispatcher, name)))


def _with_patches(method: Any) -> Any:
    @hide_own_frames
    @wraps(method)
    def patched(dispatcher: Any, *args: Any, **options: Any) -> Any:
        with toolchain.compiler_lock(), patches.patched_numba(architecture().cc):
            return method(dispatcher, *args, **options)

    return patched
