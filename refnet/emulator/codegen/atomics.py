"""Atomic updates, which lanes that want the same address make one after another, and fences."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from refnet.emulator.codegen.addressing import (
    Address,
    check_space,
    count,
    flags_of,
    mark_written,
    type_of,
    without_cache_policy,
)
from refnet.emulator.codegen.arithmetic.rounding import flush
from refnet.emulator.codegen.operands import Step, operands_of, reader, unknown
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx.program import TYPES, Instruction, Program, elements
from refnet.emulator.runtime.lanes import Lanes

Update = Callable[..., Any]

_UPDATES: dict[str, Update] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_HALVES = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


def atomic(instruction: Instruction, program: Program) -> Step:
    name, dtype, per_register, vector = _decode(instruction)
    has_result = instruction.opcode == "atom"  # red is atom without a place for the old value
    operands = without_cache_policy(instruction, 2 + has_result + (name == "cas"))
    location, *terms = operands[has_result:]
    if any(len(elements(operand)) != vector for operand in (*operands[:has_result], *terms)):
        raise LoadError(f"each operand of {instruction.name!r} must have {vector} registers")
    register = np.dtype(f"u{dtype.itemsize * per_register}")
    address, targets = Address(location, program), instruction.outputs
    sources = [[reader(o, register, program) for o in elements(term)] for term in terms]
    # An update whose result is dropped tells the thread nothing about what others have done.
    is_observed = not program.used_names.isdisjoint(targets)

    def step(lanes: Lanes) -> None:
        old = np.empty((len(lanes.running), vector * per_register), dtype)
        values = [
            np.stack([lanes.of_running(source(lanes)) for source in term], axis=1).view(dtype)
            for term in sources
        ]
        for access in address.locate(lanes, "updates", dtype, old.shape[1]):
            check_space(access, instruction)
            if lanes.sanitizer:
                lanes.sanitizer.check_update(access, instruction, is_observed)
            count(lanes, access, instruction)
            items, own = access.region.view(dtype), [value[access.which] for value in values]
            flushes = dtype == np.float32 and access.region.space == "global"
            before = items[access.index].tobytes() if lanes.is_stalled else b""
            for item, index in enumerate(access.index):
                operands = [value[:, item] for value in own]
                old[access.which, item], passes = _apply(name, flushes, items, index, operands)
                lanes.instructions += passes - 1
            lanes.is_stalled = lanes.is_stalled and items[access.index].tobytes() == before
            mark_written(access)
            if lanes.sanitizer:
                wrote = old[access.which, 0] == own[0][:, 0] if name == "cas" else True
                lanes.sanitizer.handoffs.note(access, instruction, is_observed, wrote)
        for target, value in zip(targets, old.view(register).T, strict=False):
            lanes.write(target, lanes.scatter(np.ascontiguousarray(value)))

    return step


def _decode(instruction: Instruction) -> tuple[str, np.dtype, int, int]:
    """The operation, its type, the items in each register, and the registers in each operand."""
    flags = flags_of(instruction) - {"noftz"}
    vector = next((size for size in (2, 4, 8) if f"v{size}" in flags), 1)
    half = next((flag for flag in flags if flag.removesuffix("x2") in _HALVES), None)
    dtype = _HALVES[half.removesuffix("x2")] if half else type_of(instruction)
    per_register = 2 if half and half.endswith("x2") else 1
    flags -= {half, f"v{vector}", *TYPES}
    is_float = dtype.kind not in "iu"
    if len(flags) != 1 or not flags <= ({"add"} if is_float else {"cas", *_UPDATES}):
        raise unknown(instruction)
    if vector * per_register * dtype.itemsize > 16:
        raise unknown(instruction)
    return flags.pop(), dtype, per_register, vector


def _add_with_flushing(old: np.ndarray, term: np.ndarray) -> np.ndarray:
    return flush(flush(old) + flush(term))


def _apply(
    name: str, flushes: bool, items: np.ndarray, index: np.ndarray, values: list[np.ndarray]
) -> tuple[np.ndarray, int]:
    """Update items[index] one lane after another. Return the old values and the count of passes."""
    if name == "cas":
        return _compare_and_swap(items, index, *values)
    update = _UPDATES[name]
    # In global memory a float32 addition flushes subnormal inputs and results to zero. Sums of
    # numbers above 2^-100 are multiples of 2^-123, and so are never subnormal.
    if flushes and any(((x != 0) & (np.abs(x) < 2.0**-100)).any() for x in (items[index], *values)):
        update = _add_with_flushing
    return _serialize(update, items, index, values[0])


def _serialize(
    update: Update, items: np.ndarray, index: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, int]:
    old, order = np.empty(len(index), items.dtype), np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    heads = np.flatnonzero(turn == 0)

    is_exchange = update is _UPDATES["exch"]
    if (is_exchange or isinstance(update, np.ufunc)) and len(heads) <= turn.max():
        for queue in np.split(order, heads[1:]):  # few items, with long queues
            states = np.concatenate([items[index[queue[:1]]], values[queue]])
            if isinstance(update, np.ufunc):
                states = update.accumulate(states, dtype=items.dtype)
            old[queue], items[index[queue[0]]] = states[:-1], states[-1]
        return old, len(heads)

    # The first lane of every item's queue goes at once, then the second of each, and so on.
    for now in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
        old[now] = items[index[now]]
        items[index[now]] = update(old[now], values[now])
    return old, int(turn.max()) + 1


def _compare_and_swap(
    items: np.ndarray, index: np.ndarray, expected: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, int]:
    """Lanes queue for each item. Most swaps fail, so one pass goes as far as the first success."""
    old, queued, passes = np.empty(len(index), items.dtype), np.argsort(index, kind="stable"), 0
    while len(queued):
        old[queued] = items[index[queued]]
        changes = (old[queued] == expected[queued]) & (new[queued] != old[queued])
        ahead = np.cumsum(changes) - changes
        is_served = ahead == ahead[np.searchsorted(index[queued], index[queued])]
        winners = queued[changes & is_served]
        items[index[winners]] = new[winners]
        queued, passes = queued[~is_served], passes + 1
    return old, passes


def fence(instruction: Instruction, program: Program) -> Step:
    if instruction.modifiers[:2] == ("proxy", "async"):
        return lambda lanes: None  # It orders only wgmma and others that the emulator refuses.
    if flags_of(instruction) - {"gl", "sc"}:
        raise unknown(instruction)
    operands_of(instruction, 0)

    def step(lanes: Lanes) -> None:
        # Every store is visible at once here, so a fence matters only to the sanitizer.
        if lanes.sanitizer:
            lanes.sanitizer.handoffs.pass_fence(lanes.running, instruction)

    return step
