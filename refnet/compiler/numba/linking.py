"""From the LLVM IR of a Numba kernel, and the files that it links, to code for an architecture.

Numba does this with cuda.core, which needs the CUDA driver. NVVM, NVRTC and nvJitLink do not.
Where those are not installed, `nvptx/` makes the PTX.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from refnet.compiler.architectures import Resources
from refnet.compiler.assembler_log import largest, resources_in
from refnet.compiler.availability import has_nvvm, require_nvidia_compiler
from refnet.compiler.cuda_cpp.nvrtc import compile_source
from refnet.compiler.numba.array_names import with_array_names
from refnet.compiler.numba.checks import with_checks
from refnet.compiler.numba.nvptx.backend import compile_ir
from refnet.compiler.numba.nvptx.libdevice import FLOAT16_WRAPPERS

Library = Any  # Numba's CUDACodeLibrary


class OptimisedResources(Resources):
    """What a kernel with debug=True would need without it.

    A GPU gets a build for debugging, which may need far more registers or far fewer.
    """


def ptx_modules(library: Library, cc: tuple[int, int], checked: bool) -> list[str]:
    """The kernel's module, and then any PTX files that it links."""
    modules = list(map(with_array_names, library.llvm_strs))
    if checked:
        modules = list(map(with_checks, modules))
    if not has_nvvm():
        linked, fastmath = _linked_ptx(library), bool(library._nvvm_options.get("fastmath"))
        return [compile_ir(list(map(_with_lines_only, modules)), cc, fastmath), *linked]
    ltoir, ptx = _linked_files(library, cc)
    if not ltoir:
        return [_run_nvvm(library, modules, cc).decode().strip("\0").strip(), *ptx]
    ltoir.insert(0, _run_nvvm(library, modules, cc, **{"gen-lto": None}))
    return [_link(ltoir, [], cc, "-ptx", "-lineinfo").code.decode().strip("\0"), *ptx]


def cubin(ptx: str, cc: tuple[int, int]) -> bytes:
    """Machine code. Its line numbers let compute-sanitizer and Nsight point into the Python."""
    return _link([_as_whole_program(ptx, cc)], [], cc, "-lineinfo").code


def entry_name(ptx: str) -> str:
    """The symbol of the one kernel in a module that Numba has compiled."""
    (name,) = re.findall(r"(?m)^(?:\.visible )?\.entry ([\w$]+)", ptx)
    return name


def resources(library: Library, cc: tuple[int, int]) -> Resources:
    """What a kernel needs on a GPU, from building it all the way as a real launch does."""
    log = _build_log(library, cc)
    own = resources_in(_lines_about(library._entry_name, log))  # A linked file may have kernels.
    needs = resources_in(log)._replace(registers=own.registers)
    return OptimisedResources(*needs) if "g" in library._nvvm_options else needs


def ptx_resources(
    ptx: str, kernel: str, cc: tuple[int, int], max_registers: int | None = None
) -> Resources:
    """What one kernel of a module of PTX needs on a GPU."""
    log = _assemble([_as_whole_program(ptx, cc)], [], cc, max_registers)
    return resources_in(_lines_about(kernel, log))


def _as_whole_program(ptx: str, cc: tuple[int, int]) -> bytes:
    """LTO IR that holds nothing but this PTX, as module-level inline assembly.

    nvJitLink assembles PTX itself only as relocatable code. There the slow path of a division is a
    call by the calling convention, which can cost dozens of registers. It assembles LTO IR as a
    whole program, as nvcc does by default, and passes inline assembly through unchanged.
    """
    from llvmlite import ir
    from numba.cuda.cudadrv import nvrtc, nvvm

    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    body = re.sub(r"(?m)^\s*\.(version|target|address_size)\b.*", "", ptx)  # NVVM writes its own.
    escaped = body.encode().hex("\\")
    text = f'{module}\nmodule asm "\\{escaped}"'
    return nvvm.compile_ir(text, arch=nvrtc.get_arch_option(*cc), **{"gen-lto": None})


def _lines_about(kernel: str, log: str) -> str:
    own_lines = re.search(rf"entry function '{re.escape(kernel)}'.*?Used .*?\n", log, re.DOTALL)
    return own_lines[0] if own_lines else log


def constant_bytes(library: Library, cc: tuple[int, int]) -> int:
    """Constant arrays are in bank 3 of constant memory. Bank 0 holds the kernel's parameters."""
    return largest(r"(\d+) bytes cmem\[3\]", _build_log(library, cc))


def _build_log(library: Library, cc: tuple[int, int]) -> str:
    require_nvidia_compiler("counting a kernel's registers and memory")
    ltoir, ptx = _linked_files(library, cc)
    ltoir.insert(0, _run_nvvm(library, library.llvm_strs, cc, **{"gen-lto": None}))
    return _assemble(ltoir, ptx, cc, library._max_registers)


def _assemble(
    ltoir: list[bytes], ptx: list[str], cc: tuple[int, int], max_registers: int | None
) -> str:
    """Build machine code for the sake of the log, which says what each kernel needs."""
    limit = [f"-maxrregcount={max_registers}"] if max_registers else []
    return _link(ltoir, ptx, cc, "-Xptxas=-v", "-verbose", "-no-cache", *limit).log


def _run_nvvm(library: Library, modules: list[str], cc: tuple[int, int], **options: Any) -> bytes:
    """Compile LLVM IR. It is always optimised, even under debug=True."""
    from numba.cuda.cudadrv import nvrtc, nvvm

    fastmath, arch = library._nvvm_options.get("fastmath", False), nvrtc.get_arch_option(*cc)
    modules = list(map(_with_lines_only, modules))
    return nvvm.compile_ir(modules, fastmath=fastmath, opt=3, arch=arch, **options)


def _with_lines_only(module: str) -> str:
    """Drop the debug information on variables, with which NVVM fails on some large kernels."""
    module = re.sub(r'call void @"llvm\.dbg\..*', "", module)
    module = module.replace("emissionKind: FullDebug", "emissionKind: DebugDirectivesOnly")
    module = re.sub(r"(?ms)^define [^\n]*!dbg (!\d+)\s.*?^\}", _with_lines_of_nrt_calls, module)
    # This flag must be declared as NVRTC declares it, or the two cannot be linked.
    return module.replace('i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"')


def _with_lines_of_nrt_calls(function: re.Match[str]) -> str:
    """LLVM can inline a call only if it has a line, and Numba gives some of its own none."""
    without_line = r'(?m)call .*@"NRT_\w+"\(.*\)$'
    return re.sub(
        without_line, rf"\g<0>, !dbg !DILocation(line: 0, scope: {function[1]})", function[0]
    )


def _linked_files(library: Library, cc: tuple[int, int]) -> tuple[list[bytes], list[str]]:
    """The files that a kernel links: those that give LTO IR, and those that are PTX.

    LTO is link-time optimisation. Numba's float16 and bfloat16 arithmetic is such a file, in C++.
    """
    from numba.cuda import LTOIR, CUSource, LinkableCode, PTXSource

    ltoir, ptx = [], []
    for file in map(LinkableCode.from_path_or_obj, library._linking_files):
        if isinstance(file, CUSource):
            ltoir.append(compile_cuda(_text(file.data), file.name, cc, "LTOIR"))
        elif isinstance(file, LTOIR):
            ltoir.append(file.data)
        elif isinstance(file, PTXSource):
            ptx.append(_text(file.data))
        else:
            raise NotImplementedError(
                f"the kernel links {file.name}, which is machine code; "
                "the emulator can link only CUDA C++, PTX and LTO IR"
            )
    return ltoir, ptx


def _linked_ptx(library: Library) -> list[str]:
    """The files that a kernel links, where there is nothing to compile them with."""
    texts = []
    for file in library._linking_files:  # paths, or with numba-cuda also objects such as PTXSource
        is_path = isinstance(file, str | Path)
        name = Path(file if is_path else file.name).name
        if name.endswith(".ptx"):
            texts.append(Path(file).read_text() if is_path else _text(file.data))
        elif name != FLOAT16_WRAPPERS:
            require_nvidia_compiler(f"linking {name} to a kernel")
    return texts


def _text(data: str | bytes) -> str:
    return data if isinstance(data, str) else data.decode()


@cache
def compile_cuda(
    source: str, name: str, cc: tuple[int, int], output: Literal["PTX", "LTOIR"]
) -> bytes:
    """Compile C++ that may include Numba's headers."""
    from numba import cuda

    numba_folder = Path(cuda.__file__).parent
    folders = [
        numba_folder / "include" / str(cuda.runtime.get_version()[0]),
        numba_folder / "memory_management",
        *filter(None, cuda.config.CUDA_NVRTC_EXTRA_SEARCH_PATHS.split(":")),
    ]
    options = [f"-arch=sm_{cc[0]}{cc[1]}", *(f"-I{folder}" for folder in folders)]
    options += ["-dlto", "-rdc=true"] if output == "LTOIR" else []
    return compile_source(source.encode(), name, options, output).code


class _Linked(NamedTuple):
    code: bytes
    log: str


def _link(ltoir: list[bytes], ptx: list[str], cc: tuple[int, int], *flags: str) -> _Linked:
    """Link with nvJitLink. The code is PTX if `-ptx` is among the flags, and else a cubin."""
    from cuda.bindings import nvjitlink

    def read(size_of: Any, fill: Any) -> bytes:
        data = bytearray(size_of(linker))
        fill(linker, data)
        return bytes(data)

    options = [f"-arch=sm_{cc[0]}{cc[1]}", *["-lto"] * bool(ltoir), *flags]
    linker = nvjitlink.create(len(options), options)
    try:
        for code in ltoir:
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
        for code in map(str.encode, ptx):
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "kernel")
        nvjitlink.complete(linker)
        if "-ptx" in flags:
            code = read(nvjitlink.get_linked_ptx_size, nvjitlink.get_linked_ptx)
        else:
            code = read(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return _Linked(code, read(nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode())
    except nvjitlink.nvJitLinkError as error:
        log = read(nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        error.add_note(log.decode().strip("\0"))
        raise
    finally:
        nvjitlink.destroy(linker)
