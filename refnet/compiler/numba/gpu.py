"""What a run on a GPU needs, and numba-cuda has no public call for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from refnet._util.first_use import defer_interrupts
from refnet.compiler.notices import announce

LARGE_GRID = (2**16, 1, 1)


@lru_cache(maxsize=4096)
def configure(kernel: Any, configuration: tuple[Any, ...]) -> Callable[..., None]:
    """`kernel[configuration]` for refnet's own kernels, whose grid is small if the input is.

    Numba warns about such a grid, and its only switch would silence the user's kernels too. So the
    launch is made for a large grid, and then given the real one.
    """
    from numba.cuda.dispatcher import _LaunchConfiguration, normalize_kernel_dimensions

    if "compile" not in vars(kernel):  # Numba calls it at the first launch with each signature.
        kernel.compile = _compiling(kernel)(kernel.compile)

    blocks, threads, stream, shared_bytes = configuration
    grid, block = normalize_kernel_dimensions(blocks, threads)
    launch = _LaunchConfiguration(kernel, LARGE_GRID, block, stream, shared_bytes)
    launch.griddim = grid
    return launch


@contextmanager
def _compiling(kernel: Any) -> Iterator[None]:
    announce(kernel)
    with defer_interrupts():
        yield


def flush_deallocations(context: Any) -> None:
    """Numba queues the memory of dropped arrays, and frees it in batches. Free it now."""
    # The context's own queue of this name holds streams and events, so ask the memory manager.
    # A memory manager that another library has plugged in may have no queue.
    if queue := getattr(context.memory_manager, "deallocations", None):
        queue.clear()
