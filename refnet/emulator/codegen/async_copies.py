"""cp.async, which copies from global to shared memory while the thread goes on.

The copy is made at once here. On a GPU it may land at any moment before the thread waits for its
group, so until then the sanitizer lets nobody touch the destination.
"""

import numpy as np

from refnet.emulator.codegen.addressing import Address, flags_of, read, without_cache_policy, write
from refnet.emulator.codegen.operands import Step, operands_of, reader, unknown
from refnet.emulator.errors import Fault, LoadError
from refnet.emulator.ptx.program import PRED, TYPES, U32, Instruction, Program, integer
from refnet.emulator.runtime.lanes import Lanes


def translate(instruction: Instruction, program: Program) -> Step:
    flags = flags_of(instruction)
    if flags == {"async"} and {"shared", "global"} <= set(instruction.modifiers):
        return _copy(instruction, program)
    if flags not in ({"async", "commit_group"}, {"async", "wait_group"}, {"async", "wait_all"}):
        raise unknown(instruction)
    commits, waits = "wait_group" not in flags, "commit_group" not in flags
    (allowed,) = operands_of(instruction, 0 if commits else 1) or ("0",)
    still_pending = min(integer(allowed), 2**31)

    def step(lanes: Lanes) -> None:
        if lanes.sanitizer and commits:
            lanes.sanitizer.copies.commit(lanes.running)
        if lanes.sanitizer and waits:
            lanes.sanitizer.wait_for_copies(still_pending)

    return step


def _copy(instruction: Instruction, program: Program) -> Step:
    """The last operand may say to read fewer bytes, or none, and fill the rest with zeros."""
    to, source, literal, *rest = without_cache_policy(instruction, 3, 4)
    destination, origin, size = Address(to, program), Address(source, program), integer(literal)
    if size not in (4, 8, 16):
        raise LoadError(f"cp.async copies 4, 8 or 16 bytes, not {size}")
    is_predicate = bool(rest) and program.register_types.get(rest[0].lstrip("!")) == PRED
    last = reader(rest[0] if rest else literal, PRED if is_predicate else U32, program)

    def step(lanes: Lanes) -> None:
        lengths = lanes.of_running(size * ~last(lanes) if is_predicate else last(lanes))
        if lengths.max() > size:
            message = f"reads {lengths.max()} bytes for a copy of {size}"
            raise Fault(message, lanes.running[lengths.argmax()])
        addresses = origin.of_running(lanes)
        copied = np.zeros((len(lengths), size), np.uint8)
        causes = None
        for length in np.flatnonzero(np.bincount(lengths)[1:]) + 1:
            chosen, dtype = lengths == length, U32 if length % 4 == 0 else TYPES["u8"]
            count, readers = int(length) // dtype.itemsize, lanes.running[chosen]
            accesses = lanes.memory.locate("reads", addresses[chosen], readers, dtype, count, size)
            items, found = read(lanes, accesses, instruction)
            copied[chosen, :length] = np.ascontiguousarray(items.T).view(np.uint8)
            if found is not None:
                causes = np.zeros(copied.shape, np.int64) if causes is None else causes
                causes[chosen, :length] = found.T.repeat(dtype.itemsize, axis=1)

        words = copied.view(U32).T
        if causes is not None:
            causes = causes.reshape(len(lengths), -1, 4).max(axis=2).T
        for access in destination.locate(lanes, "writes", U32, size // 4):
            if access.region.space != "shared":
                raise Fault(f"copies to {access.region.name}, which is not shared", access.lanes[0])
            own_causes = None if causes is None else causes[:, access.which]
            write(lanes, access, instruction, words[:, access.which], own_causes)
            if lanes.sanitizer:
                lanes.sanitizer.copies.start(access, lanes.sanitizer.clocks.epoch(access.lanes))

    return step
