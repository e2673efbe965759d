"""What refnet replaces in Numba to compile kernels, and the functions that put it in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

from refnet._util.first_use import once
from refnet.compiler import availability
from refnet.compiler.architectures import architecture
from refnet.compiler.numba import array_names, errors, replacements
from refnet.compiler.numba.lock import compiler_lock
from refnet.compiler.numba.replacements import Compilation, compilation
from refnet.compiler.patching import Function, Patch, apply


class When(Enum):
    COMPILING = auto()  # while a kernel is compiled for the emulator, and only in that thread
    WITHOUT_GPU = auto()  # once the emulator is imported and no GPU can be used, or installed
    BFLOAT16 = auto()  # once refnet's kernels are imported, on a GPU too


def _compile_without_gpu(original: Function, /, *args: Any, **options: Any) -> Any:
    with compiling(architecture().cc):
        return original(*args, **options)


_ARRAYOBJ, _CGUTILS = map(availability.numba_module_name, ("np.arrayobj", "core.cgutils"))

_IN_BOTH = (
    Patch(
        "numba.cuda.dispatcher:get_current_device",
        replacements.target_device,
        When.COMPILING,
        "Numba compiles for the current GPU, and there may be none.",
    ),
    Patch(
        "numba.cuda.cudadrv.nvvm:NVVM",
        replacements.describe_nvvm,
        When.COMPILING,
        "Numba loads NVIDIA's compiler to ask which dialect of LLVM IR it takes.",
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
        "numba.cuda.dispatcher:compile_cuda",
        replacements.compile_with_lines,
        When.COMPILING,
        "Messages and profiles need line numbers, even if the decorator or an error gives none.",
    ),
    Patch(
        "numba.cuda.cudaimpl:_get_unique_smem_id",
        array_names.note_the_name,
        When.COMPILING,
        "Messages and profiles name shared arrays, which Numba only numbers.",
    ),
    Patch(
        f"{_ARRAYOBJ}:basic_indexing",
        replacements.check_indexing,
        When.COMPILING,
        "The sanitizer checks each index of `a[i, j]`, and of views such as `a[i, 1:]`.",
    ),
    Patch(
        f"{_CGUTILS}:get_item_pointer",
        replacements.check_item_pointer,
        When.COMPILING,
        "The sanitizer checks the indices of atomics too, which take this other path.",
    ),
    Patch(
        f"{_CGUTILS}:do_boundscheck",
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
)

_IN_NUMBA_CUDA = (
    Patch(
        "numba.cuda.dispatcher:_Kernel.maybe_link_nrt",
        replacements.link_nrt,
        When.COMPILING,
        "It searches for the declarations of PTX, and the patch of `get_asm_str` gives it LLVM IR.",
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
        "numba.cuda.cudaimpl:_generic_array",
        replacements.allocate_bfloat16,
        When.BFLOAT16,
        "Numba refuses to make a local or shared array of bfloat16.",
    ),
)

_IN_BUILT_IN_TARGET = (
    Patch(
        "numba.core.base:BaseContext._compile_subroutine_no_cache",
        replacements.divide_as_a_kernel_does,
        When.COMPILING,
        "Numba's own helpers would raise on a division by 0, which silently ends the thread.",
    ),
    Patch(
        "numba.cuda.dispatcher:_Kernel.__init__",
        replacements.refuse_newer_options,
        When.COMPILING,
        "Its error for an option such as `launch_bounds` does not say that numba-cuda has it.",
    ),
    Patch(
        "numba.cuda.dispatcher:CUDADispatcher.get_call_template",
        replacements.bind_arguments,
        When.COMPILING,
        "It fails on a function that has `*args` or a default, as Numba's own `max` and `sum` do.",
    ),
    Patch(
        "numba.cuda.target:CUDATargetContext.prepare_cuda_kernel",
        replacements.wrap_with_lines,
        When.COMPILING,
        "A kernel loses its line numbers if the function that Numba wraps it in has none.",
    ),
    Patch(
        "numba.core.lowering:get_func_body_first_lineno",
        replacements.line_of_definition,
        When.COMPILING,
        "Given line numbers, Numba warns of a kernel with no file, such as one typed at a prompt.",
    ),
    Patch(
        "numba.core.debuginfo:DIBuilder._di_subroutine_type",
        replacements.omit_argument_types,
        When.COMPILING,
        "Along with line numbers Numba describes the types of arguments, and fails on some.",
    ),
)

PATCHES = (*_IN_BOTH, *(_IN_NUMBA_CUDA if availability.has_numba_cuda() else _IN_BUILT_IN_TARGET))


@contextmanager
def compiling(cc: tuple[int, int]) -> Iterator[None]:
    """Inside the block, this thread compiles for the emulator, and no other thread compiles."""
    with compiler_lock():
        if compilation.get(None):  # This is a device function, inside its caller's compilation.
            yield
            return
        if not availability.has_numba_cuda():
            import refnet.compiler.numba.built_in_additions  # noqa: F401
        token = compilation.set(Compilation(cc, indices=[], failures=[]))
        try:
            with apply(PATCHES, When.COMPILING, only_if=partial(compilation.get, None)):
                yield
        except Exception as error:
            errors.shorten(error, compilation.get().failures)
            raise
        finally:
            compilation.reset(token)


def allow_signatures() -> None:
    """Let a kernel with a signature be defined where Numba cannot compile it for a GPU."""
    from numba import cuda

    if not availability.simulating() and (cuda.cuda_error() or not _numba_finds_nvvm()):
        always_compile_for_the_emulator()


def _numba_finds_nvvm() -> bool:
    """The built-in target can use a CUDA toolkit that is installed outside Python."""
    from numba.cuda.cudadrv import nvvm

    return availability.has_nvvm() if availability.has_numba_cuda() else nvvm.is_available()


@once
def always_compile_for_the_emulator() -> None:
    availability.restore_row_stack()
    apply(PATCHES, When.WITHOUT_GPU)


@once
def allow_bfloat16_arrays() -> None:
    apply(PATCHES, When.BFLOAT16)
