"""Everything that refnet replaces in numba-cuda, and the functions that put it in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from refnet._util.first_use import once
from refnet.compiler import availability
from refnet.compiler.architectures import architecture
from refnet.compiler.numba import array_names, replacements
from refnet.compiler.numba.lock import compiler_lock
from refnet.compiler.numba.replacements import Compilation, compilation
from refnet.compiler.patching import Function, Patch, apply


class When(Enum):
    COMPILING = auto()  # while a kernel is compiled for the emulator, and only in that thread
    WITHOUT_GPU = auto()  # once the emulator is imported with no CUDA driver, or is installed
    INSTALLED = auto()  # once `refnet run` or `install()` has put the emulator in a GPU's place
    BFLOAT16 = auto()  # once refnet's kernels are imported, on a GPU too


class Device(NamedTuple):
    """The replacements that the emulator supplies, since this package may not import it."""

    driver_function: Function
    describe: Function
    check_stream: Function
    add_overload: Function
    load: Function
    linked_ptx: Function
    launch: Function
    allocate_nrt_counts: Function
    launch_nrt_kernel: Function


_device: Device | None = None


def _from_device(name: str) -> Function:
    return lambda *args, **options: getattr(_device, name)(*args, **options)


def _compile_without_gpu(original: Function, /, *args: Any, **options: Any) -> Any:
    with compiling(architecture().cc):
        return original(*args, **options)


PATCHES = (
    Patch(
        "numba.cuda.dispatcher:get_current_device",
        replacements.target_device,
        When.COMPILING,
        "Numba compiles for the current GPU, and there may be none.",
    ),
    Patch(
        "numba.cuda.dispatcher:_Kernel.bind",
        replacements.load_nothing,
        When.COMPILING,
        "Numba would load the compiled kernel onto the GPU.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_asm_str",
        replacements.stop_at_llvm,
        When.COMPILING,
        "Numba makes PTX here only to search it for calls of its helpers, which the IR has too.",
    ),
    Patch(
        "numba.cuda.dispatcher:_Kernel.maybe_link_nrt",
        replacements.link_nrt,
        When.COMPILING,
        "It searches for the declarations of PTX, and the row above gives it LLVM IR.",
    ),
    Patch(
        "numba.cuda.dispatcher:compile_cuda",
        replacements.compile_with_lines,
        When.COMPILING,
        "Messages and profiles need line numbers, whether or not the decorator asks for them.",
    ),
    Patch(
        "numba.cuda.lowering:get_func_def_lineno",
        replacements.line_of_definition,
        When.COMPILING,
        "Given line numbers, Numba warns of a kernel with no file, such as one typed at a prompt.",
    ),
    Patch(
        "numba.cuda.debuginfo:CUDADIBuilder._di_subroutine_type",
        replacements.omit_argument_types,
        When.COMPILING,
        "Along with line numbers Numba describes the types of arguments, and fails on some.",
    ),
    Patch(
        "numba.cuda.cudaimpl:_get_unique_smem_id",
        array_names.note_the_name,
        When.COMPILING,
        "Messages and profiles name shared arrays, which Numba only numbers.",
    ),
    Patch(
        "numba.cuda.np.arrayobj:basic_indexing",
        replacements.check_indexing,
        When.COMPILING,
        "The sanitizer checks each index of `a[i, j]`, and of views such as `a[i, 1:]`.",
    ),
    Patch(
        "numba.cuda.cgutils:get_item_pointer",
        replacements.check_item_pointer,
        When.COMPILING,
        "The sanitizer checks the indices of atomics too, which take this other path.",
    ),
    Patch(
        "numba.cuda.cgutils:do_boundscheck",
        replacements.note_index,
        When.COMPILING,
        "Numba's own check would stay in a device function that a GPU's kernels call as well.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher.compile",
        _compile_without_gpu,
        When.WITHOUT_GPU,
        "Numba compiles a kernel that has a signature as it is defined, and asks for a GPU then.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher.compile_device",
        _compile_without_gpu,
        When.WITHOUT_GPU,
        "It does the same with a device function that has a signature.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:Driver._cuda_python_wrap_fn",
        _from_device("driver_function"),
        When.INSTALLED,
        "Numba looks up each function of the CUDA driver here, by name.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:ExperimentalDevice",
        _from_device("describe"),
        When.INSTALLED,
        "This is cuda.core's Device, which calls the CUDA driver without going through Numba.",
    ),
    Patch(
        "numba.cuda.cudadrv.driver:_to_core_stream",
        _from_device("check_stream"),
        When.INSTALLED,
        "It makes one of cuda.core's streams, which needs the CUDA driver too.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher.add_overload",
        _from_device("add_overload"),
        When.INSTALLED,
        "Messages name a kernel and its arguments, and Numba's own cache does not keep the names.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_cufunc",
        _from_device("load"),
        When.INSTALLED,
        "Numba loads a kernel onto the GPU to learn its registers and its largest block.",
    ),
    Patch(
        "numba.cuda.codegen:CUDACodeLibrary.get_lto_ptx",
        _from_device("linked_ptx"),
        When.INSTALLED,
        "Numba's own linking, for `inspect_lto_ptx`, fails on a kernel that has line numbers.",
    ),
    Patch(
        "numba.cuda.dispatcher:_Kernel.launch",
        _from_device("launch"),
        When.INSTALLED,
        "The emulator runs the kernel's PTX in the GPU's place.",
    ),
    Patch(
        "numba.cuda.memory_management.nrt:_Runtime.allocate",
        _from_device("allocate_nrt_counts"),
        When.INSTALLED,
        "Numba's runtime, NRT, loads machine code to learn how much memory its counts need.",
    ),
    Patch(
        "numba.cuda.memory_management.nrt:_Runtime._single_thread_launch",
        _from_device("launch_nrt_kernel"),
        When.INSTALLED,
        "NRT reads and resets those counts with that machine code, which the emulator cannot run.",
    ),
    Patch(
        "numba.cuda.cudaimpl:_generic_array",
        replacements.allocate_bfloat16,
        When.BFLOAT16,
        "Numba refuses to make a local or shared array of bfloat16.",
    ),
)


@contextmanager
def compiling(cc: tuple[int, int]) -> Iterator[None]:
    """Inside the block, this thread compiles for the emulator, and no other thread compiles."""
    with compiler_lock():
        if compilation.get(None):  # This is a device function, inside its caller's compilation.
            yield
            return
        token = compilation.set(Compilation(cc, indices=[]))
        try:
            with apply(PATCHES, When.COMPILING, only_if=partial(compilation.get, None)):
                yield
        finally:
            compilation.reset(token)


def allow_signatures() -> None:
    """Let a kernel with a signature be defined on a machine that has no CUDA driver."""
    from numba import cuda

    if not availability.simulating() and cuda.cuda_error():
        _always_compile_for_the_emulator()


@once
def _always_compile_for_the_emulator() -> None:
    availability.restore_row_stack()
    apply(PATCHES, When.WITHOUT_GPU)


@once
def allow_bfloat16_arrays() -> None:
    apply(PATCHES, When.BFLOAT16)


def use_device(device: Device) -> None:
    """From now on this is Numba's only device, in every thread. A later call exchanges it."""
    global _device
    from numba.cuda.cudadrv.driver import driver

    if _device is None:
        if driver.devices:
            raise RuntimeError("Numba is already using a GPU. Call install() before it does")
        _always_compile_for_the_emulator()
        apply(PATCHES, When.INSTALLED)
        # Numba's one Driver object remembers the real driver's functions, or that it found none.
        vars(driver).clear()
        vars(driver).update(devices={}, is_initialized=False, initialization_error=None, pid=None)
    _device = device
