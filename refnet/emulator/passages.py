"""A program cut into passages: runs of instructions that are executed from first to last."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise

from refnet.emulator.arithmetic import PRED, U32
from refnet.emulator.errors import KernelError, prefixed
from refnet.emulator.instructions import translate
from refnet.emulator.operands import Reader, Step, reader
from refnet.emulator.program import Instruction, Line, Program, describe

JUMPS = ("bra", "ret", "exit")
MEETINGS = ("bar", "barrier", "shfl", "vote", "match")


@dataclass
class Passage:
    instructions: list[Instruction]
    following: int
    steps: list[Step] = field(default_factory=list)  # for all the instructions but a final jump
    # On entry, lanes wait for their whole block, or for the members of their warp that they name.
    is_barrier: bool = False
    members: Reader | None = None
    # At the end, the lanes for which the condition holds go to `target`; None is the way out.
    jumps: bool = False
    condition: Reader | None = None
    target: int | None = None
    lines: Counter[Line] = field(default_factory=Counter)  # instructions by line of the kernel
    stores: bool = False

    @property
    def successors(self) -> list[int]:
        ahead = [self.following] if not self.jumps or self.condition else []
        return ahead + ([] if self.target is None else [self.target])


def divide(program: Program) -> dict[int, Passage]:
    """The passages, each under the position of its first instruction."""
    instructions = _mark_loads_before_swaps(program.instructions)
    starts = {0, len(instructions), *program.labels.values()}
    for position, instruction in enumerate(instructions):
        if instruction.opcode in MEETINGS:
            starts.add(position)
        elif instruction.opcode in JUMPS:
            starts.add(position + 1)

    passages = {}
    for start, end in pairwise(sorted(starts)):
        passage = passages[start] = Passage(instructions[start:end], following=end)
        for instruction in passage.instructions:
            with prefixed(describe(instruction.origin)):
                _add(passage, instruction, program)
    return passages


def _add(passage: Passage, instruction: Instruction, program: Program) -> None:
    passage.lines.update(instruction.origin[-1:])
    if instruction.opcode in JUMPS:
        passage.jumps = True
        if instruction.guard:
            passage.condition = reader(instruction.guard, PRED, program)
        if instruction.opcode == "bra":
            passage.target = program.labels[instruction.operands[0]]
        return

    passage.steps.append(translate(instruction, program))
    if instruction.opcode in ("st", "atom", "red"):
        passage.stores |= not {"param", "local"} & set(instruction.modifiers)
    elif instruction.opcode in MEETINGS:
        if instruction.guard:
            raise KernelError(f"the emulator cannot run {instruction.name!r} under a guard")
        if instruction.opcode.startswith("bar") and "warp" not in instruction.modifiers:
            passage.is_barrier = True
        else:
            passage.members = reader(instruction.operands[-1], U32, program)


def _mark_loads_before_swaps(instructions: list[Instruction]) -> list[Instruction]:
    """Numba's atomic max of floats, among others, is a plain load and then a loop of swaps."""
    swaps = [instruction for instruction in instructions if "cas" in instruction.modifiers]

    def feeds_a_swap(load: Instruction) -> bool:
        return any(
            load.operands[1] == swap.operands[1]
            or ("volatile" in load.modifiers and load.origin == swap.origin)
            for swap in swaps
        )

    return [
        replace(i, modifiers=(*i.modifiers, "before_swap"))
        if i.opcode == "ld" and feeds_a_swap(i)
        else i
        for i in instructions
    ]


def reachable(passages: dict[int, Passage], start: int) -> set[int]:
    found, frontier = set(), [start]
    while frontier:
        if (position := frontier.pop()) in passages and position not in found:
            found.add(position)
            frontier += passages[position].successors
    return found
