"""Keeping each load and store in the arm of the `if` where the source has it.

LLVM would replace a store in each arm with one store after the `if`. The profiler would then show
no divergence, and it and the sanitizer would quote the wrong line. So while LLVM optimises, every
access is followed by a call that it may neither merge nor drop. The calls touch no array.
"""

import re

# LLVM has to assume that the second may not return, and so it moves no store past one.
_DECLARATIONS = """
declare void @refnet_after_load() nomerge memory(inaccessiblemem: readwrite) nounwind willreturn
declare void @refnet_after_store() nomerge memory(inaccessiblemem: readwrite)
"""


def with_accesses_pinned(ir: str) -> str:
    access = r"(?m)^  (?:%\S+ = )?(load|store) .*"
    return re.sub(access, r"\g<0>\n  call void @refnet_after_\1()", ir) + _DECLARATIONS


def with_accesses_unpinned(ir: str) -> str:
    return re.sub(r"(?m)^  .*call void @refnet_after_(load|store)\(\).*\n", "", ir)
