"""The warp intrinsics that Numba calls by NVVM's names, defined in terms of LLVM's."""

import re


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


def with_llvm_intrinsics(module: str) -> str:
    for intrinsic, (name, definition) in _ONLY_IN_NVVM.items():
        module, is_used = re.subn(rf'(?m)^declare .*@"{re.escape(intrinsic)}".*', "", module)
        if is_used:
            module = f"{module.replace(intrinsic, name)}\n{definition}"
    # LLVM would merge the calls in the two arms of an `if`, and so change which threads are active.
    module = re.sub(
        r'asm sideeffect "activemask[^"]*", "=r"\s*\(\)', r"\g<0> convergent nomerge", module
    )
    # In LLVM's name for it, a final p says that the result includes a predicate.
    return re.sub(r"llvm\.nvvm\.match\.all\.sync\.i\d\d", r"\g<0>p", module)
