"""The functions that a kernel may call although its PTX does not define them.

On a GPU the CUDA driver supplies them. See "System Calls" in NVIDIA's PTX Interoperability Guide.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from refnet._util.tables import printable, without_escapes
from refnet.emulator.machine.state import Space
from refnet.emulator.ptx.program import INDIRECT_CALL, SYSTEM_CALLS, Instruction, Program
from refnet.emulator.runtime.memory import MAX_ARRAYS, Memory
from refnet.emulator.runtime.supervision import supervisor

_CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*+)(?P<width>\*|\d{0,4})(?:\.(?P<precision>\*|\d{0,4}))?"
    r"(?P<length>hh|h|ll|l|z|j|t)?(?P<kind>[diuoxXcspeEfFgGaA%])"
)
MAX_WIDTH = 9999


class CallError(Exception):
    """What the calling thread did wrong. A launch can go on after it, unless it is fatal."""

    def __init__(self, message: str, is_fatal: bool = False) -> None:
        super().__init__(message)
        self.is_fatal = is_fatal


class Caller(NamedTuple):
    memory: Memory
    block: Any
    thread: int  # within the block

    def bytes_from(self, address: int, for_writing: int = 0) -> memoryview:
        """All from an address to the end of its array. `for_writing` marks some as written."""
        if (found := self.memory.locate(address)) is None:
            raise CallError(f"reads address {address % 2**64:#x}, {self.memory.explain(address)}")
        record, offset = found
        if for_writing and (record.space != Space.LOCAL or offset + for_writing > record.size):
            raise CallError("has no room for the result of a call", is_fatal=True)
        start = record.data + offset
        if record.place >= 0:
            place = record.place + self.thread * record.stride + offset
            start = self.block.memory + place
            if self.block.written:
                ctypes.memset(self.block.written + place, 1, for_writing)
        return memoryview((ctypes.c_ubyte * (record.size - offset)).from_address(start)).cast("B")

    def string(self, address: int) -> str:
        text = self.bytes_from(address)
        end = re.search(b"\0", text)
        return bytes(text[: end.start() if end else None]).decode(errors="replace")


def make_call(instruction: Instruction, program: Program, caller: Caller) -> None:
    """Its operands are the variables that hold the arguments, and then the one for the result."""
    name = instruction.name.removeprefix("call.")
    argument_types, result_type = SYSTEM_CALLS[name]
    places = [program.variables[operand.text].address for operand in instruction.operands]
    arguments: list[int] = []
    for place, code in zip(places, argument_types, strict=False):
        if len(data := caller.bytes_from(place)) < struct.calcsize(code):
            raise CallError(f"gives {name} an argument that is too small", is_fatal=True)
        arguments += struct.unpack_from(code, data)
    result = _FUNCTIONS[name](caller, *arguments)
    if result_type:
        room = caller.bytes_from(places[-1], for_writing=struct.calcsize(result_type))
        struct.pack_into(result_type, room, 0, result)


def _printf(caller: Caller, template: int, arguments: int) -> int:
    """Numba's print and Triton's device_print come here too.

    The arguments lie one after another in a buffer, each aligned to its size.
    """
    offset = taken = 0

    def take(code: str) -> int | float:
        nonlocal offset, taken
        size = struct.calcsize(code)
        start = offset + -offset % size
        buffer = caller.bytes_from(arguments) if arguments else memoryview(b"")
        if start + size > len(buffer):
            raise CallError("gives printf fewer arguments than its format needs")
        offset, taken = start + size, taken + 1
        return struct.unpack_from(code, buffer, start)[0]

    def convert(match: re.Match[str]) -> str:
        kind, length = match["kind"], match["length"] or ""
        if kind == "%":
            return "%"
        width, precision = (
            str(max(-MAX_WIDTH, min(take("i"), MAX_WIDTH))) if part == "*" else part
            for part in (match["width"], match["precision"])
        )
        start = f"%{match['flags']}{width if width != '0' else ''}"
        spec = start if precision is None or "-" in precision else f"{start}.{precision}"
        if kind in "aA":
            return f"{start}s" % float(take("d")).hex()
        if kind in "eEfFgG":
            return (spec + kind) % take("d")
        if kind in "sp":
            pointer = int(take("Q"))
            text = caller.string(pointer) if pointer and kind == "s" else hex(pointer)
            return f"{spec}s" % (text if pointer or kind == "p" else "(null)")
        size = 1 if kind == "c" else {"": 4, "h": 2, "hh": 1}.get(length, 8)
        value = int(take("Q" if size == 8 else "I")) % 256**size
        is_negative = kind in "di" and value >= 256**size // 2
        return (spec + kind) % (value - is_negative * 256**size)

    text = _CONVERSION.sub(convert, caller.string(template))
    if supervisor.get().prints:
        sys.stdout.write(without_escapes(text))
    return taken


def _assertion_fails(caller: Caller, message: int, *location: int) -> int:
    raise CallError(f"fails the assertion `{printable(caller.string(message))}`", is_fatal=True)


def _index_error(caller: Caller, index: int, size: int, axis: int, address: int) -> int:
    """Called by refnet's checked builds of Numba's kernels, for an index beyond its axis."""
    region = caller.memory.region_at(address)
    if region and 0 <= address - region.record.start < region.record.size:
        raise CallError(
            f"uses index {index} of {region.name}, out of bounds for axis {axis} with size {size}"
        )
    return 0  # the access leaves the whole array too, and will itself be reported


def _malloc(caller: Caller, size: int) -> int:
    if len(caller.memory.arguments) > MAX_ARRAYS:
        problem = f"goes over the emulator's limit of {MAX_ARRAYS:,} calls of malloc"
        raise CallError(problem, is_fatal=True)
    return caller.memory.malloc(size)


def _free(caller: Caller, address: int) -> int:
    if address and not caller.memory.free(address):
        raise CallError("frees memory that malloc did not give, or that is already free")
    return 0


def _call_through_a_pointer(caller: Caller) -> int:
    """It is refused only when it happens, since libraries have such calls on paths never taken."""
    problem = "makes an indirect call, and the emulator follows no pointers to functions"
    raise CallError(problem, is_fatal=True)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "vprintf": _printf,
    "__assertfail": _assertion_fails,
    "malloc": _malloc,
    "free": _free,
    INDIRECT_CALL: _call_through_a_pointer,
    "refnet_index_error": _index_error,
    "cudaCGGetIntrinsicHandle": lambda caller, scope: 1,
}
