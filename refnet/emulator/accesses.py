"""Loads, stores and atomic updates."""

import re

import numpy as np

from refnet.emulator.arithmetic import U32, Function
from refnet.emulator.errors import KernelError
from refnet.emulator.lanes import Lanes
from refnet.emulator.memory import Access, as_items
from refnet.emulator.operands import Step, reader, unknown, writer
from refnet.emulator.program import TYPES, Instruction, Program, elements

_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\d+))?\]")
_SPACES = {"global", "shared", "local", "const", "param"}
_HINTS = {"nc", "ca", "cg", "cs", "cv", "lu", "wb", "wt", "volatile", "before_swap", "v2", "v4"}


class _Place:
    """An operand `[base+offset]`, at which each lane accesses `count` items."""

    def __init__(
        self, instruction: Instruction, operand: str, count: int, program: Program
    ) -> None:
        match = _ADDRESS.fullmatch(operand)
        if match is None:
            raise KernelError(f"the emulator does not know the PTX address {operand!r}")
        self.instruction, self.dtype, self.count = instruction, instruction.types[0], count
        self._name, self._offset = match[1], int(match[2] or 0)
        self._narrow = program.register_types.get(self._name) == U32
        if "param" not in instruction.modifiers:
            self._base = reader(self._name, TYPES["s32" if self._narrow else "s64"], program)

    @property
    def parameters(self) -> list[str]:
        """Parameters are kept in registers, one for each item."""
        offsets = (self._offset + item * self.dtype.itemsize for item in range(self.count))
        return [f"{self._name}+{offset}" if offset else self._name for offset in offsets]

    def locate(self, lanes: Lanes, verb: str) -> list[Access]:
        addresses = self._base(lanes) + self._offset
        if self._narrow:
            addresses = addresses.view(U32).astype(np.int64)
        addresses = lanes.of_running(addresses)
        return lanes.memory.locate(verb, addresses, lanes.running, self.dtype, self.count)

    def announce(self, lanes: Lanes, access: Access, values: np.ndarray | None = None) -> None:
        if lanes.sanitizer:
            lanes.sanitizer.check(access, self.instruction, values)
        for profile in lanes.profiles:
            profile._count_access(access, self.instruction, lanes)
        if access.verb != "reads" and access.region.unwritten is not None:
            as_items(access.region.unwritten, self.dtype)[access.index] = 0


def _check_modifiers(instruction: Instruction) -> None:
    if set(instruction.modifiers) - TYPES.keys() - _SPACES - _HINTS:
        raise unknown(instruction)


def load(instruction: Instruction, program: Program) -> Step:
    _check_modifiers(instruction)
    dtype, (targets, source) = instruction.types[0], instruction.operands
    writers = [writer(target, dtype, program) for target in elements(targets)]
    place = _Place(instruction, source, len(writers), program)
    parameters = place.parameters

    def from_parameters(lanes: Lanes) -> None:
        for write, name in zip(writers, parameters, strict=True):
            write(lanes, lanes.read(name, dtype))

    def from_memory(lanes: Lanes) -> None:
        values = np.empty((len(writers), len(lanes.running)), dtype)
        for access in place.locate(lanes, "reads"):
            place.announce(lanes, access)
            values[:, access.which] = access.region.view(dtype).take(access.index)
        for write, value in zip(writers, values, strict=True):
            write(lanes, lanes.spread(value))

    return from_parameters if "param" in instruction.modifiers else from_memory


def store(instruction: Instruction, program: Program) -> Step:
    _check_modifiers(instruction)
    dtype, (target, operands) = instruction.types[0], instruction.operands
    sources = [reader(operand, dtype, program) for operand in elements(operands)]
    place = _Place(instruction, target, len(sources), program)

    def to_parameters(lanes: Lanes) -> None:
        for name, source in zip(place.parameters, sources, strict=True):
            lanes.write(name, source(lanes))

    def to_memory(lanes: Lanes) -> None:
        all_values = np.array([lanes.of_running(source(lanes)) for source in sources])
        for access in place.locate(lanes, "writes"):
            values = all_values[:, access.which]
            place.announce(lanes, access, values)
            access.region.view(dtype)[access.index] = values
            if lanes.sanitizer:
                lanes.sanitizer.check_stored(access, values)

    return to_parameters if "param" in instruction.modifiers else to_memory


_UPDATES: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def atomic(instruction: Instruction, program: Program) -> Step:
    flags = set(instruction.modifiers) - TYPES.keys() - _SPACES
    if len(flags) != 1 or not flags <= _UPDATES.keys():
        raise unknown(instruction)
    update, dtype = _UPDATES[flags.pop()], instruction.types[0]
    # red is an atom whose result nobody wants.
    target, address, *operands = ("_",) * (instruction.opcode == "red") + instruction.operands
    place = _Place(instruction, address, 1, program)
    sources = [reader(operand, dtype, program) for operand in operands]

    def step(lanes: Lanes) -> None:
        old = np.empty(len(lanes.running), dtype)
        values = [lanes.of_running(source(lanes)) for source in sources]
        for access in place.locate(lanes, "updates"):
            place.announce(lanes, access)
            own_values = [value[access.which] for value in values]
            items = access.region.view(dtype)
            old[access.which], turns = _take_turns(update, items, access.index[0], own_values)
            lanes.instructions += turns - 1
        if target != "_":
            lanes.write(target, lanes.spread(old))

    return step


def _take_turns(
    update: Function, items: np.ndarray, index: np.ndarray, values: list[np.ndarray]
) -> tuple[np.ndarray, int]:
    """Update items[index] one lane after another. Gives what each found, and the passes made."""
    old, order = np.empty(len(index), items.dtype), np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    heads = np.flatnonzero(turn == 0)

    if isinstance(update, np.ufunc) and len(heads) <= turn.max():  # few items, with long queues
        for queue in np.split(order, heads[1:]):
            terms = np.concatenate([items[index[queue[:1]]], values[0][queue]])
            running = update.accumulate(terms, dtype=items.dtype)
            old[queue], items[index[queue[0]]] = running[:-1], running[-1]
        return old, len(heads)

    # All the first comers together, then all the second.
    for now in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
        old[now] = items[index[now]]
        items[index[now]] = update(old[now], *[value[now] for value in values])
    return old, int(turn.max()) + 1
