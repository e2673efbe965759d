"""Everything that refnet replaces in Triton, so that a launch goes to the `Driver` of driver.py.

Triton still specialises, compiles and caches each kernel, and runs its heuristics and hooks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any

import triton
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.runtime.driver import DriverConfig, driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from refnet._util.first_use import once
from refnet.compiler.architectures import MAX_REGISTERS
from refnet.compiler.patching import Function, Patch, apply
from refnet.compiler.triton import autotuning
from refnet.compiler.triton.arguments import bind, for_compiler, grid_sizes
from refnet.compiler.triton.driver import MAX_THREADS, WARP, Driver
from refnet.compiler.triton.resources import of_binary

_in_this_thread: ContextVar[Driver | None] = ContextVar("triton_driver", default=None)


def _active_driver(original: Function, config: DriverConfig) -> Any:
    return _in_this_thread.get() or original(config)


def _run(
    original: Function, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **keywords: Any
) -> CompiledKernel:
    """Triton compiles for the arrays' addresses on our device, and the launch gets the arrays."""
    arguments = bind(kernel, args, keywords)
    device = driver.active.get_current_device()
    # Device 0 may have been a real GPU before, or an emulated one of another architecture.
    _, _, target, _, binder = kernel.device_caches[device]
    if not isinstance(binder, partial) or target != driver.active.get_current_target():
        *caches, binder = kernel.create_binder()
        kernel.device_caches[device] = *caches, partial(_specialise, kernel, binder)
    compiled = original(kernel, *args, grid=None, warmup=True, **keywords)
    if not warmup:
        compiled[grid_sizes(grid, arguments)](*arguments.values())
    return compiled


def _specialise(kernel: JITFunction, binder: Function, /, *args: Any, **keywords: Any) -> Any:
    args, keywords = for_compiler(kernel, args, keywords, driver.active.pointer)
    return binder(*args, **keywords)


def _hash_with_file(original: Function, source: ASTSource) -> str:
    return f"{original(source)}-{source.fn.fn.__code__.co_filename}"


def _load(original: Function, compiled: CompiledKernel) -> None:
    """The checks that Triton makes as it loads a kernel onto a GPU."""
    if compiled._run is not None:
        return
    for needed, limit, what in (
        (compiled.metadata.shared, driver.active.arch.max_shared_bytes, "shared memory"),
        (compiled.metadata.num_warps * WARP, MAX_THREADS, "threads"),
    ):
        if needed > limit:
            raise OutOfResources(needed, limit, what)
    used = of_binary(compiled)
    if (registers := used.registers * compiled.metadata.num_warps * WARP) > MAX_REGISTERS:
        raise OutOfResources(registers, MAX_REGISTERS, "registers")
    compiled.n_regs, compiled.n_spills = used.registers, used.stack_bytes // 4
    compiled._run = partial(_launch, compiled)


def _launch(compiled: CompiledKernel, x: int, y: int, z: int, *rest: Any) -> None:
    # The stream, the function's handle, two kinds of metadata and two hooks precede the arguments.
    driver.active.launch(compiled, (x, y, z), rest[6:])


class When(Enum):
    # From the first emulated launch on, but only in threads whose active driver is ours. So other
    # threads can go on launching on a real GPU.
    EMULATING = auto()


PATCHES = (
    Patch(
        "triton.runtime.driver:DriverConfig.active",
        _active_driver,
        When.EMULATING,
        "Triton has one active driver for the whole process, and `emulate` needs one for a thread.",
    ),
    Patch(
        "triton.runtime.jit:JITFunction.run",
        _run,
        When.EMULATING,
        "Triton's compiler takes only tensors, and its errors about arguments name no kernel.",
    ),
    Patch(
        "triton.runtime.autotuner:Autotuner.run",
        autotuning.run,
        When.EMULATING,
        "Timing each config on the emulator would be slow, and would say nothing of a GPU.",
    ),
    Patch(
        "triton.compiler.compiler:ASTSource.hash",
        _hash_with_file,
        When.EMULATING,
        "Triton's cache ignores a file's name, so a moved kernel's errors would give the old one.",
    ),
    Patch(
        "triton.compiler.compiler:CompiledKernel._init_handles",
        _load,
        When.EMULATING,
        "Triton would load the compiled kernel onto the GPU.",
    ),
)


@contextmanager
def active(ours: Driver) -> Iterator[None]:
    """Use the driver inside the block, in this thread alone."""
    _patch()
    token = _in_this_thread.set(ours)
    try:
        yield
    finally:
        _in_this_thread.reset(token)


def set_active(ours: Driver) -> None:
    """Use the driver from now on, in every thread."""
    _patch()
    driver.set_active(ours)


@once
def _patch() -> None:
    if not isinstance(triton.language.sum, JITFunction):
        raise RuntimeError(
            "Triton was imported in interpreter mode, in which it compiles nothing. "
            "Start again without TRITON_INTERPRET=1"
        )
    apply(PATCHES, When.EMULATING, only_if=_is_emulating)


def _is_emulating() -> bool:
    return isinstance(_in_this_thread.get() or driver._active, Driver)
