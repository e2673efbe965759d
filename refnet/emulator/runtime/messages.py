"""The words for each kind of fault."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refnet.emulator.codegen.routines import Plan
from refnet.emulator.errors import KernelError, Race, RacingAccess
from refnet.emulator.machine.faults import Kind, Remedy
from refnet.emulator.machine.state import Space, Verb
from refnet.emulator.native.types import WARP
from refnet.emulator.ptx.program import MATRIX_INSTRUCTIONS
from refnet.emulator.ptx.source_lines import code_of, describe
from refnet.emulator.runtime.limits import Dim3
from refnet.emulator.runtime.memory import Memory
from refnet.emulator.runtime.supervision import supervisor

_VERBS = {"ld": "reads", "ldu": "reads", "ldmatrix": "reads", "st": "writes"}
_PAST = {"reads": "read", "writes": "wrote", "updates": "updated"}
_COLLECTIVES = {"shfl": "a shuffle", "vote": "a vote", "match": "a match", "redux": "a reduction"}
_REMEDIES = {
    Remedy.BARRIER: (
        ". Put a barrier between the two (syncthreads, or within one warp syncwarp), or if both "
        "threads are to update it, use an atomic"
    ),
    Remedy.OTHER_BLOCK: (
        ". A barrier does not order different blocks. Give each element to one thread, update it "
        "with an atomic, or split the work into two launches"
    ),
    Remedy.OWN_ELEMENT: ". Give each element to one thread, or update it with an atomic",
    Remedy.FENCES: (
        ". Use an atomic, or order the two with a flag or a lock. That needs a fence (threadfence) "
        "before it is released and another after it is acquired"
    ),
    Remedy.SECOND_FENCE: (
        ". A flag or a lock comes between them, but it orders them only with a fence "
        "(threadfence) after it is acquired"
    ),
    Remedy.ATOMIC: (
        ". volatile neither orders accesses nor prevents a lost update. Use an atomic such as "
        "atomicAdd, a barrier, or a lock with its fences"
    ),
    Remedy.SCOPE: (
        ", and one of the two is atomic only within its block. Use the form without _block"
    ),
    Remedy.WAIT_FOR_COPY: ", with a cp.async that it has not yet waited for",
    Remedy.ORDINARY_LOAD: (
        ". __ldg, like a const __restrict__ pointer, reads through a cache that does not see the "
        "kernel's own stores. Write to an array that does not overlap it, or use an ordinary load"
    ),
}
_RAISE_THE_LIMIT = (
    "If its loop does end, raise the limit: launch(kernel, max_instructions=...), the same for "
    "emulate, or refnet run --max-instructions"
)


class Messages(NamedTuple):
    """What it takes to turn the numbers of one launch into names."""

    plans: Sequence[Plan]
    memory: Memory
    grid: Dim3
    block: Dim3

    def error(self, step: int, thread: int, message: str) -> KernelError:
        origin = self.plans[step].instruction.origin
        return KernelError(f"{describe(origin)}: {self.thread(thread)} {message}")

    def thread(self, number: int) -> str:
        block, thread = self._position(number)
        return f"block {block}, thread {thread}"

    def of(self, fault: Any) -> KernelError:
        message = self._what(fault)
        if fault.used_at >= 0:
            used_at = self.plans[fault.used_at].instruction.origin
            if used_at != self.plans[fault.step].instruction.origin:
                message += f"; the value is used at {describe(used_at)}"
        if fault.kind != Kind.RACE:
            return self.error(fault.step, fault.thread, message)
        error = self.error(fault.step, fault.thread, message + _REMEDIES[fault.detail])
        error.race = self._race(fault)
        return error

    def identity(self, fault: Any) -> tuple[object, ...]:
        """Faults are the same if they are of one kind, at the same lines, in the same array."""
        steps = (fault.step, fault.other_step) if fault.kind == Kind.RACE else (fault.step,)
        lines = tuple(sorted({repr(self.plans[step].instruction.origin or step) for step in steps}))
        array = self.memory.regions[fault.region].name if fault.region >= 0 else None
        return fault.kind, lines, array

    def _position(self, number: int) -> tuple[Dim3, Dim3]:
        """The indices of a thread's block in the grid, and of the thread in its block."""
        x, y, z = self.block
        block, thread = divmod(number, x * y * z + -(x * y * z) % WARP)
        return _coordinates(block, self.grid), _coordinates(thread, self.block)

    def _race(self, fault: Any) -> Race:
        region = self.memory.regions[fault.region]
        itemsize = region.record.itemsize or fault.itemsize
        return Race(
            array=region.name.strip("'"),
            space=Space(region.record.space).name.lower(),
            size=region.record.size // itemsize,
            element=fault.offset // itemsize,
            first=self._access(fault.other_step, fault.other_thread, self._earlier_verb(fault)),
            second=self._access(fault.step, fault.thread, Verb(fault.verb).name.lower()),
        )

    def _access(self, step: int, thread: int, verb: str) -> RacingAccess:
        origin = self.plans[step].instruction.origin
        line, code = (origin[0].number, code_of(origin[0])) if origin else (None, "")
        return RacingAccess(*self._position(thread), verb, line, code)

    def _earlier_verb(self, fault: Any) -> str:
        """What the other thread of a race does. An asynchronous copy is from global to shared."""
        opcode = self.plans[fault.other_step].instruction.opcode
        if opcode == "cp":
            is_shared = self.memory.regions[fault.region].record.space == Space.SHARED
            return "writes" if is_shared else "reads"
        return _VERBS.get(opcode, "updates")

    def _what(self, fault: Any) -> str:
        instruction, verb = self.plans[fault.step].instruction, Verb(fault.verb).name.lower()
        if fault.region >= 0:
            return f"{verb} {self._in_array(fault)}"
        lane, detail = fault.thread % WARP, fault.detail
        match fault.kind:
            case Kind.NO_ARRAY:
                return f"{verb} address {detail % 2**64:#x}, {self.memory.explain(detail)}"
            case Kind.COPY_TOO_LONG:
                return f"reads {detail} bytes for a copy of {fault.itemsize}"
            case Kind.PARTIAL_WARP:
                return f"executes {instruction.opcode} without all 32 lanes of its warp"
            case Kind.NEVER_REACHED | Kind.BARRIER_DEADLOCK:
                opcode = instruction.opcode
                what = opcode if opcode in MATRIX_INSTRUCTIONS else "a barrier"
                if fault.other_thread < 0:
                    return f"waits at {what} for more threads than ever come"
                return f"waits at {what} that {self.thread(fault.other_thread)} never reaches"
            case Kind.OUTSIDE_MASK:
                what = _COLLECTIVES.get(instruction.opcode, "a syncwarp")
                return f"takes part in {what} as lane {lane}, which is outside its mask"
            case Kind.BAD_BARRIER:
                return (
                    f"arrives at barrier {fault.offset} for {detail} threads; barriers are "
                    "numbered from 0 to 15, and count whole warps of 32"
                )
            case Kind.MISSING_LANE:
                why = "has exited or never ran" if detail else "is outside its mask"
                return f"shuffles from lane {fault.offset}, which {why}"
            case Kind.DIVISION_BY_ZERO:
                return "divides an integer by zero. The result of a division by zero is undefined"
            case Kind.WARP_DEADLOCK:
                return "waits for lanes in its mask that never come"
            case Kind.SPIN_DEADLOCK:
                return "is still running, and waits for a change in memory that no thread makes"
            case Kind.ENDLESS:
                return f"is still running after {detail:,} instructions. {_about_the_limit()}"
            case Kind.NO_PROGRESS:
                return (
                    f"is still running after {detail:,} instructions, and no thread has left its "
                    f"loop for a long time. {_about_the_limit()}"
                )
            case Kind.LONG_WAIT:
                return (
                    f"is still running after {detail:,} instructions, and seems to wait for a "
                    "change in memory that no thread makes, as at a barrier that expects more "
                    f"threads than come. {_about_the_limit()}"
                )
        return "aborts the kernel"

    def _in_array(self, fault: Any) -> str:
        region = self.memory.regions[fault.region]
        name, size = region.name, region.record.size
        itemsize = region.record.itemsize or fault.itemsize
        is_beyond = fault.kind == Kind.OUT_OF_BOUNDS and fault.offset >= 0
        offset = max(fault.offset, size) if is_beyond else fault.offset  # It may start in bounds.
        element = f"element {offset // itemsize} of {name}"
        match fault.kind:
            case Kind.OUT_OF_BOUNDS:
                return f"out of bounds: {element}, which has {size // itemsize}"
            case Kind.MISALIGNED:
                return f"{fault.detail} bytes at {element}, which is misaligned"
            case Kind.READ_ONLY:
                return f"{name}, which is read-only"
            case Kind.WRONG_SPACE:
                space, instruction = Space(region.record.space), self.plans[fault.step].instruction
                return f"{name}, which is in {space.name.lower()} memory, with {instruction.name!r}"
            case Kind.TOO_MANY_ARRIVALS:
                return (
                    f"the barrier at {element}, which waits for only {fault.detail} more arrivals"
                )
            case Kind.UNWRITTEN:
                return f"{element}, which nothing has written"
        earlier, past = self.plans[fault.other_step].instruction, _PAST[self._earlier_verb(fault)]
        if fault.detail == Remedy.ORDINARY_LOAD and fault.other_thread == fault.thread:
            return f"{element}, which it {past} at {describe(earlier.origin)}"
        other = self.thread(fault.other_thread)
        return f"{element} in a race with {other}, which {past} it at {describe(earlier.origin)}"


def _coordinates(index: int, shape: Dim3) -> tuple[int, int, int]:
    x, y, _ = shape
    return index % x, index // x % y, index // (x * y)


def _about_the_limit() -> str:
    return "Does its loop end?" if supervisor.get().max_instructions else _RAISE_THE_LIMIT
