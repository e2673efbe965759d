"""Linking a kernel's modules of LLVM IR, optimising them, and generating PTX."""

import re
from functools import cache
from typing import Any

from refnet.compiler.availability import require_nvidia_compiler
from refnet.compiler.numba.nvptx.accesses import with_accesses_pinned, with_accesses_unpinned
from refnet.compiler.numba.nvptx.intrinsics import with_llvm_intrinsics
from refnet.compiler.numba.nvptx.layout import in_flow_order
from refnet.compiler.numba.nvptx.libdevice import with_libdevice
from refnet.compiler.numba.nvptx.lines import SourceLines

# Every function gets these. Most keep LLVM from making accesses that the source does not have.
_ATTRIBUTES = (
    "alwaysinline",  # LLVM must see where the barriers are before it optimises.
    "sanitize_thread",  # A load is not moved out of the `if` that guards it, where it might race.
    '"no-builtins"',  # A loop that fills or copies an array does not become one over its bytes.
    '"no-jump-tables"="true"',  # A chain of `elif` does not become a table in memory.
)
_FLUSH_SUBNORMALS = '"denormal-fp-math-f32"="preserve-sign"'  # as NVVM does under fastmath=True


def compile_ir(modules: list[str], cc: tuple[int, int], fastmath: bool) -> str:
    """The first module holds the kernel, and the others hold the functions that it calls."""
    import llvmlite.binding as llvm

    # A device function is listed once for each of its callers.
    texts = (_in_llvms_dialect(text, fastmath) for text in dict.fromkeys(modules))
    module, *others = map(llvm.parse_assembly, texts)
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if function.linkage == llvm.Linkage.weak_odr:  # a device function, to drop once inlined
            function.linkage = llvm.Linkage.internal
    module.verify()

    machine = _target_machine(cc)
    module = _optimized(module, machine)
    if any(function.name == "numba_attempt_nocopy_reshape" for function in module.functions):
        require_nvidia_compiler("reshape in a kernel")  # numba-cuda has that function in C++.
    lines = SourceLines(with_accesses_unpinned(str(module)))
    ptx = machine.emit_assembly(llvm.parse_assembly(lines.numbered_ir))
    return lines.restore(in_flow_order(ptx))


def _in_llvms_dialect(module: str, fastmath: bool) -> str:
    """Numba writes LLVM IR for NVVM, which supplies some functions that LLVM does not."""
    from numba.cuda.cudadrv import nvvm

    module = nvvm.llvm_replace(module)  # This adds Numba's own definitions of some atomics.
    module = with_llvm_intrinsics(with_libdevice(module))

    def with_attributes(header: re.Match[str]) -> str:
        rest = re.sub(r"\b(noinline|optnone)\b", "", header[2])
        return " ".join((header[1], *_ATTRIBUTES, *[_FLUSH_SUBNORMALS] * fastmath, rest))

    module = re.sub(r"(?m)^(define .*\))(.*)", with_attributes, module)
    # LLVM's linker drops a linkonce function that nothing calls yet, though a later module may.
    return module.replace("define linkonce_odr ", "define weak_odr ")


def _optimized(module: Any, machine: Any) -> Any:
    """Loops are not unrolled, since threads with different counts would then fall out of step."""
    import llvmlite.binding as llvm

    options = llvm.PipelineTuningOptions(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False

    inliner = llvm.create_new_module_pass_manager()
    inliner.add_always_inliner_pass()
    inliner.add_sroa_pass()  # It moves variables to registers, so the accesses left are to arrays.
    inliner.run(module, llvm.create_pass_builder(machine, options))

    module = llvm.parse_assembly(with_accesses_pinned(str(module)))
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


@cache
def _target_machine(cc: tuple[int, int]) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(f"sm_{cc[0]}{cc[1]}", features="+ptx87")
