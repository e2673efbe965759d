"""Putting a kernel's basic blocks in the order in which control flows through them.

When threads diverge, the emulator runs those that are earliest in the code, and the rest wait. They
reconverge only if the place where two paths join comes after both. LLVM often puts a loop's end
before its start, or one arm of an `if` after the loop. Threads that once parted would then never
meet again, so a launch would take longer, and a profile would count requests that no GPU makes.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_BODY = re.compile(r"(?ms)(^\.visible \.entry .*?^\{\n)(.*?)(?=^\$L__func_end)")
_LABEL = re.compile(r"(\$L__BB\w+):")
_BRANCH = re.compile(r"\s*(?:@(!?%p\d+) )?bra(?:\.uni)?\s+(\$L__BB\w+);")
_NO_CODE = re.compile(r"\t\.loc\s|\$L__tmp|\s*$")
_EXIT = re.compile(r"\s*(ret|exit);")


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)  # without the branches at its end
    guard: str | None = None  # the predicate under which the first of two successors is taken
    successors: list[str] = field(default_factory=list)
    last_location: str = ""  # the `.loc` directive of its branches


def in_flow_order(ptx: str) -> str:
    return _BODY.sub(lambda kernel: kernel[1] + _reordered(kernel[2]), ptx)


def _reordered(body: str) -> str:
    blocks = _read(body)
    order = list(_flow_order(blocks, next(iter(blocks)), set(blocks)))
    exits = {label for label, block in blocks.items() if _only_returns(block)}
    return "".join(
        f"{line}\n"
        for label, following in zip(order, [*order[1:], None], strict=True)
        for line in (f"{label}:", *blocks[label].lines, *_branches(blocks[label], following, exits))
    )


def _read(body: str) -> dict[str, _Block]:
    """A `.loc` directive holds until the next, so each block repeats the one that is in force."""
    block = _Block()
    blocks, location, falls_through = {"$L__entry": block}, "", True
    for line in body.splitlines():
        label, branch = _LABEL.match(line), _BRANCH.match(line)
        if line.startswith("\t.loc"):
            location = line
        is_more_code = branch[1] if branch else not _NO_CODE.match(line)
        if label or (block.guard and is_more_code):  # A conditional branch ends its block.
            name = label[1] if label else f"$L__after{len(blocks)}"
            block.successors += [name] * falls_through
            block = blocks[name] = _Block([location])
            falls_through = True
        if branch:
            block.successors.append(branch[2])
            block.guard, falls_through = block.guard or branch[1], bool(branch[1])
            block.last_location = block.last_location or location
        elif not label and not block.successors:
            block.lines.append(line)
            falls_through &= not _EXIT.match(line)
    return blocks


def _flow_order(blocks: dict[str, _Block], start: str, region: set[str]) -> Iterator[str]:
    """The blocks of a region, each after all that lead to it, and each loop in one piece.

    A loop is a strongly connected component, which Kosaraju's algorithm finds. Without the branches
    back to its first block it is a region like any other, and may hold further loops.
    """
    predecessors: dict[str, list[str]] = {label: [] for label in region}
    for label in region:
        for successor in region.intersection(blocks[label].successors) - {start}:
            predecessors[successor].append(label)

    remaining = set(region)
    for head in reversed(_postorder(blocks, start, region)):
        loop, frontier = set(), [head]
        while frontier:
            if (label := frontier.pop()) in remaining:
                remaining.remove(label)
                loop.add(label)
                frontier += predecessors[label]
        yield from _flow_order(blocks, head, loop) if len(loop) > 1 else loop


def _postorder(blocks: dict[str, _Block], start: str, region: set[str]) -> list[str]:
    """The order in which a depth-first search is done with the blocks."""
    order, seen, path = [], {start}, [start]
    while path:
        unseen = [s for s in blocks[path[-1]].successors if s in region and s not in seen]
        if unseen:
            seen.add(unseen[0])
            path.append(unseen[0])
        else:
            order.append(path.pop())
    return order


def _only_returns(block: _Block) -> bool:
    return [line.strip() for line in block.lines if not _NO_CODE.match(line)] == ["ret;"]


def _branches(block: _Block, following: str | None, exits: set[str]) -> Iterator[str]:
    """Only those that are needed, given which block comes next.

    Threads that have nothing left to do return at once. If they waited at the kernel's end, the
    emulator would have to preserve their registers at every instruction of the others.
    """

    def go_to(label: str) -> str:
        return "ret;" if label in exits else f"bra \t{label};"

    guard, targets = block.guard, block.successors
    if guard and targets[0] == following:
        guard, targets = f"!{guard}".removeprefix("!!"), targets[::-1]
    yield block.last_location
    if guard:
        yield f"\t@{guard} {go_to(targets[0])}"
    if targets and targets[-1] != following:
        yield f"\t{go_to(targets[-1])}"
