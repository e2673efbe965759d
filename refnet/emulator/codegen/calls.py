"""The functions that a kernel may call although its PTX does not define them.

On a GPU the CUDA driver supplies them. See "System Calls" in NVIDIA's PTX Interoperability Guide.
"""

import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from refnet._util.tables import printable, without_escapes
from refnet.emulator.codegen.addressing import Address, write
from refnet.emulator.codegen.operands import Step, operands_of, unknown
from refnet.emulator.errors import Fault, LoadError
from refnet.emulator.ptx.program import Instruction, Program
from refnet.emulator.runtime.lanes import Lanes
from refnet.emulator.runtime.memory import device_array

_CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*+)(?P<width>\*|\d{0,4})(?:\.(?P<precision>\*|\d{0,4}))?"
    r"(?P<length>hh|h|ll|l|z|j|t)?(?P<kind>[diuoxXcspeEfFgGaA%])"
)
MAX_WIDTH = 9999
MAX_ALLOCATIONS = 30_000  # in one launch, since each takes a window of addresses
_ALLOCATION = "an allocation from malloc"


def _string(lanes: Lanes, lane: int, address: int) -> str:
    text = lanes.memory.bytes_from(address, lane)
    end = re.search(b"\0", text)
    return bytes(text[: end.start() if end else None]).decode(errors="replace")


def _printf(lanes: Lanes, lane: int, template: int, arguments: int) -> int:
    """Numba's print and Triton's device_print come here too.

    The arguments lie one after another in a buffer, each aligned to its size.
    """
    offset = taken = 0

    def take(code: str) -> int | float:
        nonlocal offset, taken
        size = struct.calcsize(code)
        start = offset + -offset % size
        buffer = lanes.memory.bytes_from(arguments, lane) if arguments else memoryview(b"")
        if start + size > len(buffer):
            raise Fault("gives printf fewer arguments than its format needs", lane)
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
            text = _string(lanes, lane, pointer) if pointer and kind == "s" else hex(pointer)
            return f"{spec}s" % (text if pointer or kind == "p" else "(null)")
        size = 1 if kind == "c" else {"": 4, "h": 2, "hh": 1}.get(length, 8)
        value = int(take("Q" if size == 8 else "I")) % 256**size
        is_negative = kind in "di" and value >= 256**size // 2
        return (spec + kind) % (value - is_negative * 256**size)

    text = _CONVERSION.sub(convert, _string(lanes, lane, template))
    sys.stdout.write(without_escapes(text))
    return taken


def _assertion_fails(lanes: Lanes, lane: int, message: int, *location: int) -> int:
    raise Fault(f"fails the assertion `{printable(_string(lanes, lane, message))}`", lane)


def _index_error(lanes: Lanes, lane: int, index: int, size: int, axis: int, address: int) -> int:
    """Called by refnet's checked builds of Numba's kernels, for an index beyond its axis."""
    region = lanes.memory.region_at(address)
    if region and 0 <= address - region.start < region.size:
        raise Fault(
            f"uses index {index} of {region.name}, out of bounds for axis {axis} with size {size}",
            lane,
        )
    return 0  # the access leaves the whole array too, and will itself be reported


def _malloc(lanes: Lanes, lane: int, size: int) -> int:
    """The memory lasts until the launch ends, where on a GPU it would last until it is freed."""
    if size > lanes.memory.free_heap_bytes:
        return 0
    if len(lanes.memory.arguments) > MAX_ALLOCATIONS:
        raise Fault(f"goes over the emulator's limit of {MAX_ALLOCATIONS:,} calls of malloc", lane)
    lanes.memory.free_heap_bytes -= size
    return lanes.memory.add_argument(_ALLOCATION, device_array(size, np.uint8))


def _free(lanes: Lanes, lane: int, address: int) -> int:
    if address:
        region = lanes.memory.region_at(address)
        if region is None or (region.name, region.start) != (_ALLOCATION, address):
            raise Fault("frees memory that malloc did not give, or that is already free", lane)
        lanes.memory.free_heap_bytes += region.size
        region.name, region.size = "an allocation that was freed", 0
    return 0


def _call_through_a_pointer(lanes: Lanes, lane: int) -> int:
    """It is refused only when it happens, since libraries have such calls on paths never taken."""
    raise Fault("makes an indirect call, and the emulator follows no pointers to functions", lane)


INDIRECT = "indirect"

# Each function, with the types of its arguments and of its result in the struct module's letters.
_FUNCTIONS: dict[str, tuple[Callable[..., int], str, str]] = {
    "vprintf": (_printf, "QQ", "i"),
    "__assertfail": (_assertion_fails, "QQIQQ", ""),
    "malloc": (_malloc, "Q", "Q"),
    "free": (_free, "Q", ""),
    INDIRECT: (_call_through_a_pointer, "", ""),
    "refnet_index_error": (_index_error, "qqiq", ""),
    "cudaCGGetIntrinsicHandle": (lambda lanes, lane, scope: 1, "I", "Q"),
}
GRID_BARRIER = "cudaCGSynchronize"  # how Numba's grid.sync() appears
BUILT_IN_FUNCTIONS = {*_FUNCTIONS, GRID_BARRIER}


def translate(instruction: Instruction, program: Program) -> Step:
    """The parser has rewritten the call as `call.NAME arguments..., result`."""
    name = instruction.name.removeprefix("call.")
    if name == GRID_BARRIER:
        return _grid_barrier(instruction, program)
    if name not in _FUNCTIONS:
        raise unknown(instruction)
    function, argument_types, result_type = _FUNCTIONS[name]
    operands = operands_of(instruction, len(argument_types + result_type))
    places = [_place(operand, program) for operand in operands]

    def step(lanes: Lanes) -> None:
        arguments = []
        for place, code in zip(places, argument_types, strict=False):
            (access,) = place.locate(lanes, "reads", np.dtype(code), 1)
            arguments.append(access.region.view(access.dtype)[access.index[0]].tolist())
        calls = zip(lanes.running.tolist(), *arguments, strict=True)
        results = [function(lanes, *call) for call in calls]
        if result_type:
            _give_back(lanes, places[-1], instruction, np.array(results, result_type))

    return step


def _grid_barrier(instruction: Instruction, program: Program) -> Step:
    status = _place(operands_of(instruction, 3)[-1], program)

    def step(lanes: Lanes) -> None:
        if lanes.sanitizer:
            lanes.sanitizer.clocks.pass_grid_barrier()
        _give_back(lanes, status, instruction, np.zeros(len(lanes.running), np.int32))

    return step


def _place(operand: str, program: Program) -> Address:
    if operand not in program.variables:
        raise LoadError("the arguments of a system call must be .param variables")
    return Address(f"[{operand}]", program)


def _give_back(lanes: Lanes, place: Address, call: Instruction, results: np.ndarray) -> None:
    (access,) = place.locate(lanes, "writes", results.dtype, 1)
    write(lanes, access, call, results[None])
