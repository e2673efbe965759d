"""Address operands, and the reads and writes of memory of which instructions are made."""

import re

import numpy as np

from refnet.emulator.codegen.operands import operands_of, reader, unknown
from refnet.emulator.errors import Fault, LoadError
from refnet.emulator.ptx.program import TYPES, U32, Instruction, Program, integer
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.runtime.lanes import Lanes
from refnet.emulator.runtime.memory import Access

_ADDRESS = re.compile(r"\[([^-+\]]+)(?:\+?([-+]\w+))?\]")

SPACES = {"global", "shared", "local", "const", "param"}
SCOPES = {"cta", "cluster", "gpu", "sys"}
SEMANTICS = {"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"}
_CACHE_HINT = re.compile(r"nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+")


def flags_of(instruction: Instruction) -> set[str]:
    """The modifiers that change what is moved, and not just where or in what order."""
    flags = set(instruction.modifiers) - SPACES - SCOPES - SEMANTICS
    return {flag for flag in flags if not _CACHE_HINT.fullmatch(flag)}


def without_cache_policy(instruction: Instruction, *counts: int) -> tuple[str, ...]:
    extra = "L2::cache_hint" in instruction.modifiers
    operands = operands_of(instruction, *(count + extra for count in counts))
    return operands[:-1] if extra else operands


def type_of(instruction: Instruction) -> np.dtype:
    if len(instruction.types) != 1 or instruction.types[0].kind == "b":
        raise unknown(instruction)
    return instruction.types[0]


class Address:
    """An operand `[base+offset]`."""

    def __init__(self, operand: str, program: Program) -> None:
        if not (match := _ADDRESS.fullmatch(operand)):
            raise LoadError(f"expected an address in brackets, not {quote(operand)}")
        self.name, self.offset = match[1], (integer(match[2] or "0") + 2**31) % 2**32 - 2**31
        self._narrow = program.register_types.get(self.name) == U32
        self._base = reader(self.name, TYPES["s32" if self._narrow else "s64"], program)
        if not self._narrow:
            self.offset = (integer(match[2] or "0") + 2**63) % 2**64 - 2**63

    def of_running(self, lanes: Lanes) -> np.ndarray:
        addresses = self._base(lanes) + self.offset if self.offset else self._base(lanes)
        if self._narrow:
            addresses = addresses.view(U32).astype(np.int64)
        return lanes.of_running(addresses)

    def locate(self, lanes: Lanes, verb: str, dtype: np.dtype, count: int) -> list[Access]:
        return lanes.memory.locate(verb, self.of_running(lanes), lanes.running, dtype, count)


def read(
    lanes: Lanes, accesses: list[Access], instruction: Instruction
) -> tuple[np.ndarray, np.ndarray | None]:
    """The items, of shape (count, lanes), and the sanitizer's record of any that are undefined."""
    if len(accesses) == 1:
        return _read_one(lanes, accesses[0], instruction)
    shape = accesses[0].count, sum(len(access.lanes) for access in accesses)
    values, causes = np.empty(shape, accesses[0].dtype), None
    for access in accesses:
        values[:, access.which], found = _read_one(lanes, access, instruction)
        if found is not None:
            causes = np.zeros(shape, np.int64) if causes is None else causes
            causes[:, access.which] = found
    return values, causes


def _read_one(
    lanes: Lanes, access: Access, instruction: Instruction
) -> tuple[np.ndarray, np.ndarray | None]:
    check_space(access, instruction)
    causes = lanes.sanitizer.check_read(access, instruction) if lanes.sanitizer else None
    count(lanes, access, instruction)
    return access.region.view(access.dtype).take(access.index), causes


def write(
    lanes: Lanes,
    access: Access,
    instruction: Instruction,
    values: np.ndarray,
    causes: np.ndarray | None = None,
) -> None:
    region, items = access.region, access.region.view(access.dtype)
    check_space(access, instruction)
    if lanes.sanitizer:
        lanes.sanitizer.check_write(access, instruction, values)
    count(lanes, access, instruction)
    if lanes.is_stalled:
        lanes.is_stalled = items[access.index].tobytes() == values.tobytes()
    items[access.index] = values
    mark_written(access)
    if lanes.sanitizer and causes is not None:
        lanes.sanitizer.undefined.store(access, instruction, causes)
    if lanes.sanitizer and region.space != "local":
        lanes.sanitizer.check_stored(access, instruction, values)


def check_space(access: Access, instruction: Instruction) -> None:
    """An instruction that names no state space takes a generic address, and may reach any."""
    space, modifiers = access.region.space, instruction.modifiers
    if space in modifiers or SPACES.isdisjoint(modifiers):
        return
    if not (space == "local" and "param" in modifiers):  # where the parameters of calls are kept
        problem = f"{access.region.name}, which is in {space} memory, with {instruction.name!r}"
        raise Fault(f"{access.verb} {problem}", access.lanes[0])


def mark_written(access: Access) -> None:
    if (unwritten := access.region.unwritten) is not None:
        access.region.as_items(unwritten, access.dtype)[access.index] = 0


def count(lanes: Lanes, access: Access, instruction: Instruction) -> None:
    for profile in lanes.profiles:
        profile._count_access(access, instruction, lanes)
