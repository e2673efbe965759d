"""mma, with which a warp computes D = A B + C. A is m × k, B is k × n, and C and D are m × n.

Each lane holds a *fragment* of each matrix. The ISA draws a figure for every shape and type, and
all are made of one tile. The warp's 32 lanes form 8 groups of 4. Each group holds a row of the
tile, and each lane a few neighbouring elements, such as the two float16s of one register:

    column   0  1   2  3   4  5   6  7
    row 0   lane 0  lane 1  lane 2  lane 3
    row 1   lane 4  lane 5  lane 6  lane 7
     ...
    row 7   lane 28 lane 29 lane 30 lane 31

So the values of one register, in the order of the lanes, are a tile in row-major order. A lane's
registers go down a matrix and then across. For m16n8k16 with float16 factors and float32 sums:

    A (16 × 16)      B, transposed (8 × 16)      C and D (16 × 8)
    | a[0] a[2] |    | b[0] b[1] |               | c[0], c[1] |   a lane has two elements of
    | a[1] a[3] |                                | c[2], c[3] |   each tile, here in two registers
"""

import re
from collections.abc import Callable

import numpy as np

from refnet.emulator.codegen.arithmetic import rounding
from refnet.emulator.codegen.arithmetic.floats import fused_multiply_add
from refnet.emulator.codegen.arithmetic.formats import F64, FORMATS, S32, S64, TF32_BITS, U32
from refnet.emulator.codegen.arithmetic.integers import saturate
from refnet.emulator.codegen.arithmetic.operations import Form
from refnet.emulator.codegen.arithmetic.registers import Registers
from refnet.emulator.codegen.operands import Step, unknown
from refnet.emulator.runtime.lanes import WARP, Lanes

TILE_ROWS, GROUP = 8, 4


def shape_of(form: Form) -> tuple[int, ...]:
    """m, n and k."""
    match = re.search(r"m(\d+)n(\d+)k(\d+)", " ".join(form.flags))
    assert match
    return tuple(map(int, match.groups()))


def _factor(fragments: np.ndarray, type_name: str, rows: int) -> np.ndarray:
    """Each warp's A, or its B transposed, from an array indexed by register and lane."""
    if type_name == "tf32":
        fragments = fragments & TF32_BITS
    values = fragments.view(FORMATS[type_name].element).astype(F64)
    down, warps = rows // TILE_ROWS, fragments.shape[1] // WARP
    tiles = values.reshape(len(fragments) // down, down, warps, TILE_ROWS, -1)
    return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def _accumulator(fragments: np.ndarray, dtype: np.dtype, rows: int) -> np.ndarray:
    """Each warp's C. A lane has two elements of a tile, in one register or in two."""
    down, warps = rows // TILE_ROWS, fragments.shape[1] // WARP
    tiles = fragments.reshape(down, -1, warps, TILE_ROWS, GROUP).transpose(2, 0, 3, 4, 1)
    return np.ascontiguousarray(tiles).reshape(warps, rows, -1).view(dtype)


def _accumulator_fragments(matrices: np.ndarray, register: np.dtype) -> np.ndarray:
    """The inverse of `_accumulator`."""
    warps, rows, _ = matrices.shape
    tiles = matrices.view(register).reshape(warps, rows // TILE_ROWS, TILE_ROWS, GROUP, -1)
    return tiles.transpose(1, 4, 0, 2, 3).reshape(-1, warps * WARP)


def multiply_accumulate(form: Form, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A B + C for every warp, in C's type. A and B come as float64.

    The ISA leaves the order and the rounding of the sums open, but for float64. Here they are
    rounded once, so the result does not depend on how NumPy orders them.
    """
    if c.dtype == F64:
        for k in range(a.shape[2]):
            c = fused_multiply_add()(a[:, :, k, None], b[:, None, k], c)
        return np.ascontiguousarray(c)
    exact = a @ b + c
    if c.dtype != S32:
        return rounding.narrow(exact, c.dtype, "rn")
    whole = exact.astype(S64)
    return saturate(whole, S32) if "satfinite" in form.flags else whole.astype(S32)


def _mma(form: Form, registers: Registers) -> Step:
    (m, n, k), (d_type, a_type, b_type, c_type) = shape_of(form), form.types
    if d_type != c_type or form.flags.index("row") > form.flags.index("col"):
        raise unknown(registers.instruction)
    register = F64 if d_type == "f64" else U32

    def names(operand: str, type_name: str, elements: int) -> list[str]:
        bytes_per_lane = elements * FORMATS[type_name].element.itemsize // WARP
        return registers.vector(operand, bytes_per_lane // register.itemsize)

    d_names, *source_names = map(
        names, registers.operands(4), form.types, (m * n, m * k, k * n, m * n)
    )
    writes = [registers.target(name, register) for name in d_names]
    sources = [[registers.source(name, register) for name in vector] for vector in source_names]

    def step(lanes: Lanes) -> None:
        a, b, c = (np.array([lanes.of_all(read(lanes)) for read in vector]) for vector in sources)
        d = multiply_accumulate(
            form,
            _factor(a, a_type, m),
            _factor(b, b_type, n).mT,
            _accumulator(c, FORMATS[c_type].element, m),
        )
        for write, values in zip(writes, _accumulator_fragments(d, register), strict=True):
            write(lanes, values)

    return step


def _transpose(form: Form, registers: Registers) -> Step:
    """movmatrix transposes the 8 × 8 tile of 16-bit elements that one register holds."""
    target, source = registers.operands(2)
    write, read = registers.target(target, U32), registers.source(source, U32)

    def step(lanes: Lanes) -> None:
        tiles = np.ascontiguousarray(lanes.of_all(read(lanes))).view(np.uint16).reshape(-1, 8, 8)
        write(lanes, tiles.mT.ravel().view(U32))

    return step


SYNTAX: dict[str, Callable[[Form, Registers], Step]] = {
    "mma.sync.aligned.m16n8k8|m16n8k16.row.col.f16|f32.f16.f16.f16|f32": _mma,
    "mma.sync.aligned.m16n8k8|m16n8k16.row.col.f32.bf16.bf16.f32": _mma,
    "mma.sync.aligned.m16n8k4|m16n8k8.row.col.f32.tf32.tf32.f32": _mma,
    "mma.sync.aligned.m16n8k16|m16n8k32.row.col.f16|f32.e4m3|e5m2.e4m3|e5m2.f16|f32": _mma,
    "mma.sync.aligned.m8n8k16|m16n8k16|m16n8k32.row.col{.satfinite}.s32.u8|s8.u8|s8.s32": _mma,
    "mma.sync.aligned.m8n8k4|m16n8k4|m16n8k8|m16n8k16.row.col{.rn}.f64.f64.f64.f64": _mma,
    "movmatrix.sync.aligned.m8n8.trans.b16": _transpose,
}
