"""A program's control-flow graph. A basic block is a run of instructions with no branch in or out.

Each convergence point is a block of its own. That is an instruction at which threads have to wait
for one another, such as a barrier or a shuffle.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

from refnet.emulator.codegen.calls import GRID_BARRIER
from refnet.emulator.codegen.instructions import translate
from refnet.emulator.codegen.operands import Reader, Step, operands_of, reader
from refnet.emulator.errors import KernelError, LoadError
from refnet.emulator.ptx.program import (
    CONVERGENCE_POINTS,
    MATRIX_INSTRUCTIONS,
    PRED,
    U32,
    Instruction,
    Program,
)
from refnet.emulator.ptx.source_lines import describe, quote

T = TypeVar("T")

BRANCHES = ("bra", "ret", "exit")


@dataclass(eq=False)
class BasicBlock:
    instructions: list[Instruction]
    fallthrough: int
    steps: list[Step] = field(default_factory=list)  # for all the instructions but a final branch
    # On entry, lanes may wait for their "warp", their thread "block" or the "grid".
    waits_for: str | None = None
    members: Reader | None = None  # which lanes of the warp
    # At the end, the lanes for which the condition holds go to `target`; None means exit.
    branches: bool = False
    condition: Reader | None = None
    target: int | None = None
    stores: bool = False
    polls: bool = False  # whether it looks at memory that another thread may be about to change
    closes_polling_loop: bool = False
    predecessors: list[int] = field(default_factory=list)

    @property
    def successors(self) -> list[int]:
        ahead = [self.fallthrough] if not self.branches or self.condition else []
        return ahead + ([] if self.target is None else [self.target])


def split_into_blocks(program: Program) -> dict[int, BasicBlock]:
    """The blocks, each under the position of its first instruction."""
    instructions = _mark_loads_before_cas(program.instructions)
    starts = {0, len(instructions), *program.labels.values()}
    for position, instruction in enumerate(instructions):
        if _waits_for(instruction):
            starts |= {position, position + 1}
        elif instruction.opcode in BRANCHES:
            starts.add(position + 1)

    blocks = {}
    for start, end in pairwise(sorted(starts)):
        block = blocks[start] = BasicBlock(instructions[start:end], fallthrough=end)
        for instruction in block.instructions:
            try:
                _add(block, instruction, program)
            except KernelError as error:
                raise LoadError(f"{_place(instruction)}: {error}") from None

    for start, block in blocks.items():
        for successor in block.successors:
            blocks[successor].predecessors.append(start)
    _mark_polling_loops(blocks)
    return blocks


def _place(instruction: Instruction) -> str:
    line, source = f"line {instruction.ptx_line}", describe(instruction.origin)
    if source.startswith(f"{line} "):  # the PTX is itself the source
        return f"{line} of the PTX{source.removeprefix(line)}"
    return f"{line} of the PTX" + f", from {source}" * bool(instruction.origin)


def _waits_for(instruction: Instruction) -> str | None:
    if instruction.opcode in ("bar", "barrier") and "warp" not in instruction.modifiers:
        return "block"
    if instruction.opcode in CONVERGENCE_POINTS:
        return "warp"
    return "grid" if GRID_BARRIER in instruction.modifiers else None


def _add(block: BasicBlock, instruction: Instruction, program: Program) -> None:
    if instruction.opcode in BRANCHES:
        block.branches = True
        if instruction.guard:
            block.condition = reader(instruction.guard, PRED, program)
        for label in operands_of(instruction, int(instruction.opcode == "bra")):
            if label not in program.labels:
                raise LoadError(f"there is no label {quote(label)}")
            block.target = program.labels[label]
        return

    block.steps.append(translate(instruction, program))
    modifiers = set(instruction.modifiers)
    # The compiler may merge a store before an early return with one after a barrier. That must not
    # count as storing after skipping the barrier.
    if instruction.opcode in ("st", "atom", "red") and not instruction.is_merged:
        block.stores |= not {"param", "local"} & modifiers
    if instruction.opcode == "atom" or {"volatile", "relaxed", "acquire", "cv"} & modifiers:
        block.polls |= not program.used_names.isdisjoint(instruction.outputs)
    block.waits_for = _waits_for(instruction)
    if block.waits_for == "warp":
        mask = "-1" if instruction.opcode in MATRIX_INSTRUCTIONS else instruction.operands[-1]
        block.members = reader(mask, U32, program)


def _mark_loads_before_cas(instructions: list[Instruction]) -> list[Instruction]:
    """Some atomics, such as max of floats, are made from a load and a compare-and-swap loop.

    The sanitizer has to take that plain load for a part of the atomic, or it would see a race.
    """
    swaps = [i for i in instructions if "cas" in i.modifiers and len(i.operands) > 2]
    if not swaps:
        return instructions
    copied_from = defaultdict(list, {"": [swap.operands[2] for swap in swaps]})
    for move in instructions:
        for target in move.outputs if move.opcode == "mov" else ():
            copied_from[target] += move.inputs
    expected, addresses = reachable("", copied_from.__getitem__), {s.operands[1:2] for s in swaps}

    def is_part_of_a_swap(load: Instruction) -> bool:
        return load.operands[1:2] in addresses or not expected.isdisjoint(load.outputs)

    return [
        replace(i, starts_cas_loop=True) if i.opcode == "ld" and is_part_of_a_swap(i) else i
        for i in instructions
    ]


def _mark_polling_loops(blocks: dict[int, BasicBlock]) -> None:
    """Mark each branch that jumps backward over a block that polls memory.

    That finds every polling loop, since a loop has a backward branch over each of its blocks.
    """
    latest_poll = -1
    for start, block in blocks.items():
        latest_poll = start if block.polls else latest_poll
        block.closes_polling_loop = block.target is not None and block.target <= latest_poll


def reachable(start: T, neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found, frontier = set(), [start]
    while frontier:
        if (position := frontier.pop()) not in found:
            found.add(position)
            frontier += neighbours(position)
    return found
