"""The checked variant of a Numba kernel, for two faults that no check of addresses can find.

One is an index that leaves its axis and stays within the array. The other is a read of a local
array that nothing has written, which the compiler would fold away.

Numba compiles each device function once, and reuses it in every kernel, on a GPU too. So the index
checks are written into the LLVM IR as comments, and only the checked variant uncomments them.
"""

import re
from collections.abc import Callable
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
# Empty assembly that is given the array's address may do anything to it, for all that LLVM knows.
_KEEP_IN_MEMORY = r'call void asm sideeffect "", "l,~{memory}"(\1)'


def with_checks(module: str) -> str:
    """A module of LLVM IR, with its index checks on and its local arrays left unwritten."""
    module = _ZERO_FILL.sub(_KEEP_IN_MEMORY, module)
    if f"; {_MARK}" not in module:
        return module
    module = module.replace(f"; {_MARK}refnet_check_index", "call void @refnet_check_index")
    return module.replace(f"; {_MARK}", "") + _CHECK_INDEX


class IndexMarker:
    """Replacements for Numba's indexing. They turn its own bounds checks on, and take them over."""

    def __init__(self) -> None:
        self._indices: list[tuple[Any, Any, int]] = []

    def do_boundscheck(
        self, original: Any, context: Any, builder: Any, index: Any, size: Any, axis: int = 0
    ) -> None:
        self._indices.append((index, size, axis))

    def basic_indexing(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`a[i, j]`, and views such as `a[i, 1:]`."""
        element, *view = original(*args, **options | {"boundscheck": True})
        self._mark(args[1], element)
        return element, *view

    def get_item_pointer(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Atomics and the like, which wrap the program's negative indices round here."""
        if not options.get("wraparound"):
            return original(*args, **options)
        element = original(*args, **options | {"boundscheck": True})
        self._mark(args[1], element)
        return element

    def _mark(self, builder: Any, element: Any) -> None:
        line = f", !dbg {builder.debug_metadata.get_reference()}" if builder.debug_metadata else ""
        for index, size, axis in self._indices:
            address = f"%{builder.block.scope.register('refnet_element', deduplicate=True)}"
            arguments = f"{_typed(index)}, {_typed(size)}, i32 {axis}, i8* {address}"
            builder.comment(f"{_MARK}{address} = bitcast {_typed(element)} to i8*")
            builder.comment(f"{_MARK}refnet_check_index({arguments}){line}")
        self._indices.clear()


def _typed(value: Any) -> str:
    return f"{value.type} {value.get_reference()}"
