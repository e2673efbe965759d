"""`for i in unrolled(n)`, which is to Numba what `#pragma unroll` is to CUDA C++.

A local array stays in registers only if every index into it is a constant, so every loop over it
must be unrolled. The compiler does that unasked for short loops alone. A longer one needs a hint,
which LLVM reads from the branch that goes back to the top of the loop ("llvm.loop" in its manual).
"""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import intrinsic, lower_builtin, models, register_model


class UnrolledRange(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("unrolled_range", types.int64)


@register_model(UnrolledRange)
class _Model(models.StructModel):
    def __init__(self, manager: Any, type_: Any) -> None:
        members = [("counter", types.EphemeralPointer(types.int64)), ("stop", types.int64)]
        super().__init__(manager, type_, members)


UNROLLED_RANGE = UnrolledRange()
ENTRY = "before_unrolled"  # the name of the basic block from which such a loop is entered


@intrinsic
def unrolled(typing_context: Any, stop: Any) -> Any:
    """range(stop), fully unrolled. `stop` must be a constant once functions have been inlined."""
    _ = _next_index  # The key of the PTX cache covers only the code that an intrinsic names.

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _start_block(builder, ENTRY)
        iterator = context.make_helper(builder, UNROLLED_RANGE)
        iterator.counter = cgutils.alloca_once_value(builder, args[0].type(0))
        iterator.stop = args[0]
        return iterator._getvalue()

    return UNROLLED_RANGE(types.int64), generate


def _next_index(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    _start_block(builder, "next_index")
    _ask_for_unrolling(builder.function)
    iterator = context.make_helper(builder, UNROLLED_RANGE, args[0])
    index = builder.load(iterator.counter)
    builder.store(builder.add(index, index.type(1)), iterator.counter)
    result.set_valid(builder.icmp_signed("<", index, iterator.stop))
    result.yield_(index)


lower_builtin("iternext", UnrolledRange)(iternext_impl(RefType.UNTRACKED)(_next_index))


def _start_block(builder: Any, name: str) -> None:
    block = builder.append_basic_block(name)
    builder.branch(block)
    builder.position_at_end(block)


def _ask_for_unrolling(function: Any) -> None:
    """Numba has begun the latest loop, and has yet to write the branches that go back to its top.

    So the top's code moves to a new block. The old one gets a single branch, which has the hint:

        entry ──> old ──> body          entry ──> new ──> body
                   ^────────┘                      ^─ old <─┘
    """
    entry = next(block for block in reversed(function.blocks) if block.name.startswith(ENTRY))
    (old,), new = entry.terminator.operands, function.append_basic_block("unrolled")
    entry.terminator.replace_usage(old, new)
    new.instructions, new.terminator = old.instructions, old.terminator
    old.instructions, old.terminator = [], None

    module = function.module
    hint = module.add_metadata(["llvm.loop.unroll.full"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # LLVM requires a loop's metadata to list itself first.
    ir.IRBuilder(old).branch(new).set_metadata("llvm.loop", loop)
