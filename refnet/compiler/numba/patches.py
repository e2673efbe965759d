"""The changes to numba-cuda that let it compile for the emulator.

They let it do without a GPU, and keep the line numbers, the names of shared arrays and the indices
that the sanitizer's messages and the profiler's tables need.
"""

import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from refnet.compiler.numba.checks import IndexMarker

Function = Callable[..., Any]

_in_place = threading.Event()


@contextmanager
def patched_numba(cc: tuple[int, int]) -> Iterator[None]:
    """The caller must hold Numba's compiler lock, so that no two threads patch at once."""
    from numba.cuda import cgutils, codegen, cudaimpl, debuginfo, dispatcher, lowering
    from numba.cuda.np import arrayobj

    def pretend_device(original: Function) -> Any:
        """Numba compiles for the current GPU, and there may be none."""
        return SimpleNamespace(compute_capability=cc)

    if _in_place.is_set():  # a device function, inside the compilation of its caller
        yield
        return
    marker = IndexMarker()
    with ExitStack() as stack:
        stack.callback(_in_place.clear)
        _in_place.set()
        for owner, name, replacement in (
            (dispatcher, "get_current_device", pretend_device),
            (dispatcher, "compile_cuda", _compile_with_lines),
            (dispatcher._Kernel, "bind", _load_nothing),
            (codegen.CUDACodeLibrary, "get_asm_str", _stop_at_llvm),
            (lowering, "get_func_def_lineno", _line_of_definition),
            (cudaimpl, "_get_unique_smem_id", _noting_the_name),
            (debuginfo.CUDADIBuilder, "_di_subroutine_type", _without_types),
            (dispatcher._Kernel, "maybe_link_nrt", _link_runtime),
            (arrayobj, "basic_indexing", marker.basic_indexing),
            (cgutils, "get_item_pointer", marker.get_item_pointer),
            (cgutils, "do_boundscheck", marker.do_boundscheck),
        ):
            stack.enter_context(_replaced(owner, name, replacement))
        yield


@contextmanager
def _replaced(owner: object, name: str, replacement: Function) -> Iterator[None]:
    """This thread's calls go to `replacement(original, ...)`. Other threads see no change."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(*args: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **options)
        return original(*args, **options)

    try:
        setattr(owner, name, dispatch)
        yield
    finally:
        setattr(owner, name, original)


def _compile_with_lines(original: Function, *args: Any, **flags: Any) -> Any:
    """Every function gets line numbers, whether or not its decorator asks for them."""
    return original(*args, **flags | {"lineinfo": not flags["debug"]})


def _line_of_definition(original: Function, function: Any) -> int:
    """Numba warns if it finds no source, as for a kernel typed at a prompt. Ours need none."""
    return original(function) or function.__code__.co_firstlineno + 1


def _load_nothing(original: Function, kernel: Any) -> None:
    """Numba would now load the kernel onto the GPU."""


def _stop_at_llvm(original: Function, library: Any) -> str:
    """Numba makes PTX here only to search it for calls of its helpers, which the IR has too."""
    return library.get_llvm_str()


def _without_types(original: Function, builder: Any, *args: Any) -> Any:
    """Line numbers need no types of arguments, some of which Numba fails to describe."""
    if builder.emission_kind == "FullDebug":
        return original(builder, *args)
    module = builder.module
    return module.add_debug_info("DISubroutineType", {"types": module.add_metadata([])})


def _link_runtime(original: Function, kernel: Any, link: list[Any], context: Any, ir: str) -> None:
    """Numba looks for calls of NRT, which allocates arrays in kernels, as PTX declares them."""
    declarations = (f".extern .func {name}();" for name in re.findall(r'@"(NRT_\w+)"', ir))
    original(kernel, link, context, "".join(declarations))


def _noting_the_name(original: Function, prefix: str) -> str:
    """Numba only numbers shared arrays. A comment says which variable each is being assigned to."""
    symbol, frame = original(prefix), inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("inst"), "target"):
        frame = frame.f_back
    if frame and (variable := frame.f_locals["inst"].target.unversioned_name).isidentifier():
        frame.f_locals["self"].builder.comment(f"{symbol} is {variable}")
    return symbol


def with_array_names(module: str) -> str:
    """LLVM IR in which the symbols of shared arrays end in their names, in hexadecimal."""
    for symbol, variable in re.findall(r"; (_cudapy_smem_\d+) is (\w+)", module):
        module = module.replace(f'"{symbol}"', f'"{symbol}_{variable.encode().hex()}"')
    return module


def variable_of(symbol: str) -> str:
    """The Python name of a shared array, from its symbol in the PTX; "" if that does not say."""
    named = re.fullmatch(r"_cudapy_smem_\d+_([0-9a-f]*)", symbol)
    return bytes.fromhex(named[1]).decode() if named else ""
