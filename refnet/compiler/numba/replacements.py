"""Functions that take the place of numba.cuda's. The table in `patches.py` says where and why."""

import inspect
import re
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

from refnet.compiler.availability import has_nvvm, require_nvidia_compiler
from refnet.compiler.numba.checks import write_index_check
from refnet.compiler.numba.errors import Failure, failure_of
from refnet.compiler.patching import Function

_OPTIONS_OF_NUMBA_CUDA = ("forceinline", "launch_bounds", "lto", "shared_memory_carveout")


class Compilation(NamedTuple):
    cc: tuple[int, int]  # the compute capability to compile for
    indices: list[tuple[Any, Any, int]]  # of the element being located, each with its size and axis
    failures: list[Failure]  # of the functions that the one being compiled has called so far


compilation: ContextVar[Compilation] = ContextVar("compilation")  # the one in this thread, if any


def target_device(original: Function) -> Any:
    return SimpleNamespace(compute_capability=compilation.get().cc)


def describe_nvvm(original: Function) -> Any:
    """All that Numba asks of NVVM while it writes LLVM IR."""
    if has_nvvm():
        return original()
    layout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
    return SimpleNamespace(data_layout=layout, get_ir_version=lambda: (2, 0, 3, 1))


def load_nothing(original: Function, kernel: Any) -> None:
    pass


def stop_at_llvm(original: Function, library: Any) -> str:
    return library.get_llvm_str()


def link_nrt(original: Function, kernel: Any, link: list[Any], context: Any, ir: str) -> None:
    """NRT is Numba's runtime, which allocates arrays in kernels. Declare its calls as PTX would."""
    declarations = (f".extern .func {name}();" for name in re.findall(r'@"(NRT_\w+)"', ir))
    original(kernel, link, context, "".join(declarations))


def compile_with_lines(original: Function, *args: Any, **flags: Any) -> Any:
    """Compile a kernel or a device function. If that fails, note the line for its caller."""
    # debug=True gives line numbers and more, which lineinfo=True would cut down to the lines.
    flags["lineinfo"] = not flags["debug"]
    failures = compilation.get().failures
    own = slice(len(failures), None)
    try:
        return original(*args, **flags)
    except Exception as error:
        if failure := failure_of(error, failures[own]):
            failures[own] = [failure]
        raise


def refuse_newer_options(original: Function, kernel: Any, *args: Any, **options: Any) -> None:
    for option in options.keys() - inspect.signature(original).parameters.keys():
        if option in _OPTIONS_OF_NUMBA_CUDA:
            require_nvidia_compiler(f"@cuda.jit({option}=...)")
    original(kernel, *args, **options)


def divide_as_a_kernel_does(
    original: Function, context: Any, *args: Any, flags: Any = None, **options: Any
) -> Any:
    """A helper, such as that for `x ** -2`, gets the error model of the kernel that calls it."""
    from numba.core import compiler

    flags = flags or compiler.Flags()
    flags.error_model = "python" if context.error_model.raise_on_fp_zero_division else "numpy"
    return original(context, *args, flags=flags, **options)


def bind_arguments(original: Function, dispatcher: Any, args: Any, keywords: Any) -> Any:
    _, args = dispatcher.fold_argument_types(args, keywords)
    return original(dispatcher, args, {})


def wrap_with_lines(
    original: Function,
    context: Any,
    library: Any,
    function: Any,
    debug: bool,
    lineinfo: bool,
    *args: Any,
) -> Any:
    return original(context, library, function, debug, not debug, *args)


def line_of_definition(original: Function, function: Any) -> int:
    return original(function) or function.__code__.co_firstlineno + 1


def omit_argument_types(original: Function, builder: Any, *args: Any) -> Any:
    if builder.emission_kind == "FullDebug":
        return original(builder, *args)
    module = builder.module
    return module.add_debug_info("DISubroutineType", {"types": module.add_metadata([])})


def allocate_bfloat16(original: Function, *args: Any, dtype: Any, **options: Any) -> Any:
    """To LLVM a bfloat16 is a 16-bit integer, just as a float16 is."""
    from numba.cuda import types

    return original(*args, dtype=types.float16 if dtype == types.bfloat16 else dtype, **options)


# The next three turn Numba's bounds checks on, and write those of `checks.py` in their place.


def note_index(
    original: Function, context: Any, builder: Any, index: Any, size: Any, axis: int = 0
) -> None:
    compilation.get().indices.append((index, size, axis))


def check_indexing(
    original: Function, context: Any, builder: Any, *args: Any, **options: Any
) -> Any:
    element, *view = original(context, builder, *args, **options | {"boundscheck": True})
    _write_checks(builder, element)
    return element, *view


def check_item_pointer(
    original: Function, context: Any, builder: Any, *args: Any, **options: Any
) -> Any:
    """Numba asks for `wraparound` only where an index is the program's, and so may be negative."""
    if not options.get("wraparound"):
        return original(context, builder, *args, **options)
    element = original(context, builder, *args, **options | {"boundscheck": True})
    _write_checks(builder, element)
    return element


def _write_checks(builder: Any, element: Any) -> None:
    indices = compilation.get().indices
    for index, size, axis in indices:
        write_index_check(builder, element, index, size, axis)
    indices.clear()
