"""The checked variant of a Numba kernel, for two faults that no check of addresses can find.

One is an index that leaves its axis and stays within the array. The other is a read of a local
array that nothing has written, which the compiler would fold away.

Numba compiles each device function once, and reuses it in every kernel, on a GPU too. So the index
checks are written into the LLVM IR as comments, and only the checked variant uncomments them.
"""

import re
from typing import Any

_MARK = "refnet: "

# Seen as unsigned, a negative index is too large as well. Numba has added the size to such an
# index by now, so the message takes it off again.
_CHECK_INDEX = """
declare void @refnet_index_error(i64, i64, i32, i8* nocapture readnone) inaccessiblememonly

define internal void @refnet_check_index(i64 %index, i64 %size, i32 %axis, i8* %element) alwaysinline {
  %inside = icmp ult i64 %index, %size
  br i1 %inside, label %done, label %outside
outside:
  %negative = icmp slt i64 %index, 0
  %unwrapped = sub i64 %index, %size
  %given = select i1 %negative, i64 %unwrapped, i64 %index
  call void @refnet_index_error(i64 %given, i64 %size, i32 %axis, i8* %element)
  br label %done
done:
  ret void
}
"""  # noqa: E501

# Numba fills a local array with zeros, though it promises nothing of the contents.
_ZERO_FILL = re.compile(r'store \[.*\] zeroinitializer, (\[.*\]\* %"_cudapy_lmem[^"]*").*')
# LLVM must assume that inline assembly, even if it is empty, writes to an array whose address it
# gets. So the array stays in memory, where the sanitizer can see a read of it.
_KEEP_IN_MEMORY = r'call void asm sideeffect "", "l,~{memory}"(\1)'


def with_checks(module: str) -> str:
    """A module of LLVM IR, with its index checks on and its local arrays left unwritten."""
    module = _ZERO_FILL.sub(_KEEP_IN_MEMORY, module)
    if f"; {_MARK}" not in module:
        return module
    module = module.replace(f"; {_MARK}refnet_check_index", "call void @refnet_check_index")
    return module.replace(f"; {_MARK}", "") + _CHECK_INDEX


def write_index_check(builder: Any, element: Any, index: Any, size: Any, axis: int) -> None:
    """Write the check of one index as comments. `element` is the address that it leads to."""
    line = f", !dbg {builder.debug_metadata.get_reference()}" if builder.debug_metadata else ""
    address = f"%{builder.block.scope.register('refnet_element', deduplicate=True)}"
    arguments = f"{_typed(index)}, {_typed(size)}, i32 {axis}, i8* {address}"
    builder.comment(f"{_MARK}{address} = bitcast {_typed(element)} to i8*")
    builder.comment(f"{_MARK}refnet_check_index({arguments}){line}")


def _typed(value: Any) -> str:
    return f"{value.type} {value.get_reference()}"
