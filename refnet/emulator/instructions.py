"""Turns each instruction, once, into a *step*: a function that applies it to the running lanes."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refnet.emulator.arithmetic import PRED, U32, Function, operation
from refnet.emulator.errors import KernelError
from refnet.emulator.lanes import WARP, Lanes
from refnet.emulator.parser import TYPES, Instruction, Program, constant, elements

Step = Callable[[Lanes], None]
Reader = Callable[[Lanes], np.ndarray]
Writer = Callable[[Lanes, np.ndarray], None]

SPECIAL_REGISTER = re.compile(r"%(n?(tid|ctaid)\.[xyz]|laneid|warpid|dynamic_smem_size)")
ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\d+))?\]")
SPACES = {"global", "shared", "local", "const", "param"}
CACHE_HINTS = {"nc", "ca", "cg", "cs", "cv", "lu", "wb", "wt", "volatile"}


def unknown(instruction: Instruction) -> KernelError:
    return KernelError(f"the emulator does not know the PTX instruction {instruction.name!r}")


def translate(instruction: Instruction, program: Program) -> Step:
    if instruction.guard:
        step = translate(replace(instruction, guard=None), program)
        return _guarded(step, reader(instruction.guard, PRED, program))
    if instruction.opcode == "mov" and any("{" in operand for operand in instruction.operands):
        return _regroup(instruction, program)
    return _TRANSLATORS.get(instruction.opcode, _compute)(instruction, program)


def reader(operand: str, dtype: np.dtype, program: Program) -> Reader:
    if operand.startswith("!"):
        read = reader(operand[1:], dtype, program)
        return lambda lanes: ~read(lanes)
    if (value := constant(operand, dtype)) is not None:
        return lambda lanes: value
    # The launch puts parameters, and the addresses of variables, in registers of their names.
    if not (
        program.register_type(operand) is not None
        or SPECIAL_REGISTER.fullmatch(operand)
        or operand in program.variables
        or operand in program.parameters
    ):
        raise KernelError(f"the emulator does not know the PTX operand {operand!r}")
    return lambda lanes: lanes.read(operand, dtype)


def _writer(register: str, dtype: np.dtype, program: Program) -> Writer:
    """Loads and conversions may write a register that is wider than their type, and extend."""
    declared = program.register_type(register)
    if declared is None or declared.itemsize <= dtype.itemsize:
        return lambda lanes, value: lanes.write(register, value)
    bits = dtype if dtype.kind != "f" else np.dtype(f"u{dtype.itemsize}")
    wide = np.dtype(f"{bits.kind}{declared.itemsize}")
    return lambda lanes, value: lanes.write(register, value.view(bits).astype(wide))


def _guarded(step: Step, guard: Reader) -> Step:
    def guarded(lanes: Lanes) -> None:
        mask, diverged = lanes.mask, lanes.diverged
        lanes.run_only(mask & guard(lanes), diverged=True)
        if len(lanes.running):
            step(lanes)
        lanes.run_only(mask, diverged)

    return guarded


def _compute(instruction: Instruction, program: Program) -> Step:
    found = operation(instruction)
    if found is None or "|" in instruction.operands[0]:
        raise unknown(instruction)
    function, (target, *operands) = found.function, instruction.operands
    sources = [reader(o, dtype, program) for o, dtype in zip(operands, found.sources, strict=True)]
    if instruction.opcode == "cvt":
        write = _writer(target, instruction.types[0], program)
        return lambda lanes: write(lanes, function(sources[0](lanes)))
    return lambda lanes: lanes.write(target, function(*[source(lanes) for source in sources]))


def _regroup(instruction: Instruction, program: Program) -> Step:
    """mov.b64 {low, high}, whole splits a register, and mov.b64 whole, {low, high} joins two."""
    dtype = instruction.types[0]
    targets, operands = map(elements, instruction.operands)
    target_type, source_type = (f"u{dtype.itemsize // len(side)}" for side in (targets, operands))
    sources = [reader(operand, np.dtype(source_type), program) for operand in operands]

    def regroup(lanes: Lanes) -> None:
        whole = np.stack(np.broadcast_arrays(*[source(lanes) for source in sources]), axis=1)
        for target, part in zip(targets, whole.view(target_type).T, strict=True):
            lanes.write(target, part.copy())

    return regroup


def _address(operand: str, program: Program) -> Reader:
    """The address that each running lane means by `[base+offset]`."""
    match = ADDRESS.fullmatch(operand)
    if match is None:
        raise KernelError(f"the emulator does not know the PTX address {operand!r}")
    narrow = program.register_type(match[1]) == U32
    base, offset = reader(match[1], TYPES["s32" if narrow else "s64"], program), int(match[2] or 0)
    if narrow:
        return lambda lanes: lanes.of_running((base(lanes) + offset).view(U32).astype(np.int64))
    return lambda lanes: lanes.of_running(base(lanes) + offset)


def _accessed_type(instruction: Instruction) -> np.dtype:
    if set(instruction.modifiers) - TYPES.keys() - SPACES - CACHE_HINTS - {"v2", "v4"}:
        raise unknown(instruction)
    return instruction.types[0]


def _load(instruction: Instruction, program: Program) -> Step:
    dtype = _accessed_type(instruction)
    targets, source = instruction.operands
    writers = [_writer(target, dtype, program) for target in elements(targets)]
    if "param" in instruction.modifiers:
        parameter = reader(source.strip("[]"), dtype, program)
        return lambda lanes: writers[0](lanes, parameter(lanes))
    address, items_of_lane = _address(source, program), np.arange(len(writers))[:, None]

    def load(lanes: Lanes) -> None:
        values = np.empty((len(writers), len(lanes.running)), dtype)
        places = lanes.memory.locate(address(lanes), lanes.running, dtype, len(writers), "reads")
        for items, index, which in places:
            values[:, which] = items.take(index + items_of_lane)
        for write, value in zip(writers, values, strict=True):
            write(lanes, lanes.spread(value))

    return load


def _store(instruction: Instruction, program: Program) -> Step:
    dtype = _accessed_type(instruction)
    if "param" in instruction.modifiers:
        raise unknown(instruction)
    target, operands = instruction.operands
    address = _address(target, program)
    sources = [reader(operand, dtype, program) for operand in elements(operands)]

    def store(lanes: Lanes) -> None:
        places = lanes.memory.locate(address(lanes), lanes.running, dtype, len(sources), "writes")
        for items, index, which in places:
            for item, source in enumerate(sources):
                items[index + item] = lanes.of_running(source(lanes))[which]

    return store


_ATOMICS: dict[str, Function] = {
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


def _atomic(instruction: Instruction, program: Program) -> Step:
    flags = set(instruction.modifiers) - TYPES.keys() - SPACES
    if len(flags) != 1 or not flags <= _ATOMICS.keys():
        raise unknown(instruction)
    update, dtype = _ATOMICS[flags.pop()], instruction.types[0]
    # red is an atom whose result nobody wants.
    target, place, *operands = ("_",) * (instruction.opcode == "red") + instruction.operands
    address = _address(place, program)
    sources = [reader(operand, dtype, program) for operand in operands]

    def atomic(lanes: Lanes) -> None:
        old = np.empty(len(lanes.running), dtype)
        values = [lanes.of_running(source(lanes)) for source in sources]
        for items, index, which in lanes.memory.locate(
            address(lanes), lanes.running, dtype, 1, "updates"
        ):
            # Lanes that want the same item take turns: all the first comers, then all the second.
            order = np.argsort(index, kind="stable")
            index, who = index[order], np.arange(len(old))[which][order]
            turn = np.arange(len(index)) - np.searchsorted(index, index)
            for now in np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1]):
                old[who[now]] = items[index[now]]
                items[index[now]] = update(old[who[now]], *[value[who[now]] for value in values])
        if target != "_":
            lanes.write(target, lanes.spread(old))

    return atomic


def _shuffle(instruction: Instruction, program: Program) -> Step:
    mode = instruction.modifiers[1]
    if instruction.modifiers[0] != "sync" or mode not in ("up", "down", "bfly", "idx"):
        raise unknown(instruction)
    target, _, found_target = instruction.operands[0].partition("|")
    value, *controls = (
        reader(operand, TYPES["s32"], program) for operand in instruction.operands[1:4]
    )

    def shuffle(lanes: Lanes) -> None:
        operand, packed = (control(lanes) for control in controls)
        operand, clamp, segment = operand & 31, packed & 31, (packed >> 8) & 31
        lane = lanes.all % WARP
        limit = (lane & segment) | (clamp & ~segment)
        if mode == "idx":
            source = (lane & segment) | (operand & ~segment)
        else:
            source = (
                lane ^ operand if mode == "bfly" else lane + (-operand if mode == "up" else operand)
            )
        found = source >= limit if mode == "up" else source <= limit
        lanes.write(target, lanes.of_all(value(lanes))[lanes.all + (source - lane) * found])
        if found_target:
            lanes.write(found_target, found)

    return shuffle


def _vote(instruction: Instruction, program: Program) -> Step:
    mode = instruction.modifiers[1]
    if instruction.modifiers[0] != "sync" or mode not in ("all", "any", "uni", "ballot"):
        raise unknown(instruction)
    target = instruction.operands[0]
    opinion = reader(instruction.operands[1], PRED, program)
    members = reader(instruction.operands[2], U32, program)

    def vote(lanes: Lanes) -> None:
        voters = lane_bits(lanes.mask) & members(lanes)
        ayes = lane_bits(lanes.of_all(opinion(lanes))) & voters
        everyone, anyone = ayes == voters, ayes != 0
        results = {"ballot": ayes, "all": everyone, "any": anyone, "uni": everyone | ~anyone}
        lanes.write(target, results[mode])

    return vote


def lane_bits(mask: np.ndarray) -> np.ndarray:
    """For each lane, its warp's part of the mask as a 32-bit word."""
    return np.packbits(mask, bitorder="little").view(U32).repeat(WARP)


def _fence(instruction: Instruction, program: Program) -> Step:
    return lambda lanes: None  # every store is seen at once here


_TRANSLATORS: dict[str, Callable[[Instruction, Program], Step]] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "shfl": _shuffle,
    "vote": _vote,
    "membar": _fence,
}
