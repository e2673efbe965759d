"""Whether a kernel's calls can all be inlined, which is how the emulator runs them."""

from typing import NamedTuple

from refnet.compiler.cuda_cpp.mangling import qualified_name
from refnet.emulator.errors import LoadError
from refnet.emulator.ptx import wmma
from refnet.emulator.ptx.program import GRID_BARRIER, SYSTEM_CALLS
from refnet.emulator.ptx.source_lines import Line, describe, quote
from refnet.emulator.ptx.syntax import (
    MAX_NESTING,
    MAX_STATEMENTS,
    Function,
    Label,
    Location,
    Scope,
    Statement,
    elements,
)
from refnet.emulator.ptx.variables import Linker


class Call(NamedTuple):
    """`call (results), name, (arguments)`"""

    results: list[str]
    name: str
    arguments: list[str]

    @classmethod
    def of(cls, instruction: Statement) -> "Call":
        operands = list(instruction.operands)
        results = elements(operands.pop(0)) if operands and operands[0].startswith("(") else []
        return cls(results, "".join(operands[:1]), elements("".join(operands[1:2])))


def check_calls(kernel: Function, linker: Linker) -> None:
    """Sizes are remembered, so a kernel that would grow huge when inlined is refused quickly."""
    sizes: dict[tuple[Function, int], int] = {}
    visited = 0
    source: Line | None = None  # of the statement that is being looked at

    def size_of(scope: Scope, stack: tuple[Function, ...], depth: int) -> int:
        nonlocal visited, source
        if depth > MAX_NESTING:
            raise LoadError(f"its calls and scopes are nested more than {MAX_NESTING} deep")
        size, visited = len(scope), visited + len(scope)
        cases = max((len(s.targets) for s in scope if isinstance(s, Label)), default=0)
        for statement in scope:
            if isinstance(statement, list):
                size += size_of(statement, stack, depth + 1)
            elif isinstance(statement, Location):
                source = statement.users_line(stack[-1].module.files) or source
            elif isinstance(statement, Statement):
                size += sum(map(len, statement.operands)) // 256 + cases * (
                    statement.opcode == "brx"
                )
                size += wmma.MAX_STATEMENTS * (statement.opcode == "wmma")
                is_call = statement.opcode == "call"
                if is_call and (callee := _callee(statement, source, stack, linker)):
                    if (callee, depth) not in sizes:
                        sizes[callee, depth] = size_of(callee.body, (*stack, callee), depth + 1)
                    size += sizes[callee, depth]
        if max(size, visited) > MAX_STATEMENTS:
            raise LoadError(f"with its calls inlined, it has over {MAX_STATEMENTS:,} statements")
        return size

    size_of(kernel.body, (kernel,), 0)


def _callee(
    instruction: Statement, source: Line | None, stack: tuple[Function, ...], linker: Linker
) -> Function | None:
    """None for a function that the emulator supplies, and for a call through a pointer."""
    call = Call.of(instruction)
    callee = linker.find(call.name, stack[-1].module)[0]
    if call.name.startswith("%") or (callee is None and call.name in (*SYSTEM_CALLS, GRID_BARRIER)):
        return None
    if not isinstance(callee, Function):
        problem = "cannot be run, since that function is not part of the kernel's code"
    elif callee in stack:
        problem = "is recursive, and the emulator has no call stack"
    elif (len(call.results), len(call.arguments)) != (len(callee.results), len(callee.parameters)):
        problem = "has the wrong number of arguments or results"
    else:
        return callee
    name = quote(qualified_name(call.name))
    place = f"line {instruction.line} of the PTX" + (
        f", from {describe((source,))}" if source else ""
    )
    raise LoadError(f"{place}: the call of {name} {problem}")
