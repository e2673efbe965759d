"""From the LLVM IR of a Numba kernel to PTX with nothing of NVIDIA's, by LLVM's NVPTX back end.

That back end is part of llvmlite, which comes with Numba. Its PTX is for the emulator alone.
"""

import re
from functools import cache
from typing import Any

from refnet.compiler.numba.libdevice import with_libdevice

TRIPLE = "nvptx64-nvidia-cuda"


def _by_mode(name: str, result: str, parameters: str, cases: list[str]) -> str:
    """A function that picks an instruction by its argument `%mode`, which is always a constant."""
    targets = " ".join(f"i32 {mode}, label %case{mode}" for mode in range(1, len(cases)))
    lines = [f"switch i32 %mode, label %case0 [{targets}]"]
    for mode, case in enumerate(cases):
        lines += [f"case{mode}:", case.replace("%r", f"%r{mode}"), f"ret {result} %r{mode}"]
    return "\n".join((f'define internal {result} @"{name}"({parameters}) {{', *lines, "}"))


def _shuffle() -> str:
    names = [f"@llvm.nvvm.shfl.sync.{mode}.i32p" for mode in ("idx", "up", "down", "bfly")]
    arguments = "i32 %mask, i32 %value, i32 %lane, i32 %clamp"
    cases = [f"%r = call {{i32, i1}} {name}({arguments})" for name in names]
    parameters = "i32 %mask, i32 %mode, i32 %value, i32 %lane, i32 %clamp"
    declarations = "".join(f"declare {{i32, i1}} {name}({arguments})\n" for name in names)
    return declarations + _by_mode("refnet_shuffle", "{i32, i1}", parameters, cases)


def _vote() -> str:
    """The result has a place for a ballot's bits, and one for the other votes' verdict."""
    declarations, cases = "", []
    for mode in ("all", "any", "uni", "ballot"):
        type_, place = ("i32", 0) if mode == "ballot" else ("i1", 1)
        call = f"{type_} @llvm.nvvm.vote.{mode}.sync(i32 %mask, i1 %holds)"
        declarations += f"declare {call}\n"
        pair = f"insertvalue {{i32, i1}} zeroinitializer, {type_} %{mode}, {place}"
        cases.append(f"%{mode} = call {call}\n%r = {pair}")
    parameters = "i32 %mask, i32 %mode, i1 %holds"
    return declarations + _by_mode("refnet_vote", "{i32, i1}", parameters, cases)


# NVVM has one intrinsic for all shuffles and one for all votes, where LLVM has one for each kind.
_ONLY_IN_NVVM = {
    "llvm.nvvm.shfl.sync.i32": ("refnet_shuffle", _shuffle()),
    "llvm.nvvm.vote.sync": ("refnet_vote", _vote()),
}


def compile_ir(modules: list[str], cc: tuple[int, int], fastmath: bool) -> str:
    """The first module holds the kernel, and the others hold the functions that it calls."""
    import llvmlite.binding as llvm

    # A device function is listed once for each of its callers.
    module, *others = (llvm.parse_assembly(_translated(text)) for text in dict.fromkeys(modules))
    kernels = {function.name for function in module.functions if not function.is_declaration}
    for other in others:
        module.link_in(other)
    for function in module.functions:
        if not function.is_declaration and function.name not in kernels:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    module.verify()

    machine = _target_machine(cc)
    options = llvm.PipelineTuningOptions(speed_level=2)
    options.loop_unrolling = True
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    inliner = llvm.create_new_module_pass_manager()
    inliner.add_always_inliner_pass()
    inliner.run(module, builder)
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def _translated(module: str) -> str:
    """From the dialect of LLVM IR that NVVM takes to LLVM's own."""
    from numba.cuda.cudadrv import nvvm

    module = with_libdevice(nvvm.llvm_replace(module))  # Numba's definitions of some atomics
    for intrinsic, (name, definition) in _ONLY_IN_NVVM.items():
        module, is_used = re.subn(rf'(?m)^declare .*@"{re.escape(intrinsic)}".*', "", module)
        if is_used:
            module = f"{module.replace(intrinsic, name)}\n{definition}"
    module = re.sub(r"(llvm\.nvvm\.match\.all\.sync\.i\d\d)", r"\1p", module)
    # LLVM's linker drops a linkonce function that nothing calls yet, though a later module may.
    return module.replace("define linkonce_odr ", "define weak_odr ")


@cache
def _target_machine(cc: tuple[int, int]) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(f"sm_{cc[0]}{cc[1]}", "+ptx87")
