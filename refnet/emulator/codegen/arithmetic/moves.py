"""mov, which also splits and joins registers, and cvta."""

from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic.formats import join, side_by_side, split
from refnet.emulator.codegen.arithmetic.operations import Form, uniform
from refnet.emulator.codegen.arithmetic.registers import Registers, bind
from refnet.emulator.codegen.operands import Step
from refnet.emulator.ptx.program import elements
from refnet.emulator.ptx.source_lines import quote
from refnet.emulator.runtime.lanes import Lanes


def _copy(form: Form, registers: Registers) -> Step:
    return bind(uniform(lambda x: x, 1)(form), registers)


def _move_bits(form: Form, registers: Registers) -> Step:
    """mov.b64 {low, high}, whole splits a register, and mov.b64 whole, {low, high} joins two."""
    target, source = registers.operands(2)
    vector = target if target.startswith("{") else source
    if not vector.startswith("{"):
        return _copy(form, registers)
    names = elements(vector)
    if len(names) not in (1, 2, 4) or len(names) > form.dtype.itemsize:
        raise registers.error(f"cannot divide its bits among the elements of {quote(vector)}")
    part = np.dtype(f"u{form.dtype.itemsize // len(names)}")

    if vector != target:
        write, reads = (
            registers.target(target, form.dtype),
            [registers.source(n, part) for n in names],
        )
        return lambda lanes: write(lanes, join(side_by_side(*[read(lanes) for read in reads])))

    read, writes = registers.source(source, form.dtype), [registers.target(n, part) for n in names]

    def unpack(lanes: Lanes) -> None:
        for write, values in zip(writes, split(read(lanes), part).T.copy(), strict=True):
            write(lanes, values)

    return unpack


SYNTAX: dict[str, Callable[[Form, Registers], Step]] = {
    "mov.bits": _move_bits,
    "mov.pred|int|f32|f64": _copy,
    # All state spaces share one range of addresses here.
    "cvta{.to}.global|shared|local|const|param.u32|u64": _copy,
}
