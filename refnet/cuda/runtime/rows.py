"""Moving a row between global memory and its team's registers. `layout.py` explains the terms.

Neighbouring members take neighbouring packs, so that a warp's accesses coalesce. With a team of
two and packs of four, a tile of 16 columns is shared out like this:

    column   0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15
    member   0 0 0 0   1 1 1 1   0 0  0  0    1  1  1  1
    k        0 1 2 3   0 1 2 3   4 5  6  7    4  5  6  7
"""

from typing import NamedTuple

from numpy import bool_, int32, int64, uint64

from refnet.cuda.runtime.dialect import (
    Buffer,
    Real,
    Registers,
    cuda,
    device_function,
    load_pack,
    pack_size,
    store_pack,
)
from refnet.cuda.runtime.layout import ALL_LANES, Layout


class Row(NamedTuple):
    """One thread's view of its row."""

    number: int  # of outer * inner
    exists: bool  # the last block has spare teams; they join in reductions but touch no memory
    start: int  # the offset of the row's first element
    stride: int
    n: int
    tiles: int
    member: int  # this thread's place in its team
    team_bits: int
    across_bits: int
    pack: int


@device_function
def find_row(layout: Layout, pack: int) -> Row:
    """The row that this thread works on. Offsets are 64-bit, as all of Numba's integers are."""
    rows, n, inner, tiles, team_bits, across_bits = layout
    if pack > 1:  # known to be so, and the compiler can now drop the middle axis
        inner, across_bits = 1, 0

    thread = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    group = thread >> (team_bits + across_bits)
    number = (group << across_bits) + (thread & ((1 << across_bits) - 1))
    member = (thread >> across_bits) & ((1 << team_bits) - 1)

    along_inner = int64(uint64(number) % uint64(inner))  # unsigned division is far cheaper
    start = (number - along_inner) * n + along_inner
    return Row(number, number < rows, start, inner, n, tiles, member, team_bits, across_bits, pack)


@device_function
def other_row(row: Row, number: int, rows: int) -> Row:
    """The same thread's view of row `number` of a `(rows, n)` matrix."""
    _, _, _, _, n, tiles, member, team_bits, across_bits, pack = row
    return Row(number, number < rows, number * n, 1, n, tiles, member, team_bits, across_bits, pack)


@device_function
def row_at(row: Row, number: int) -> Row:
    """The same columns of row `number` of any matrix as wide. A spare team stays spare."""
    return other_row(row, number, number + 1 if row.exists else 0)


@device_function
def as_vector(row: Row) -> Row:
    """The same columns of a vector that all rows share, such as a weight."""
    return other_row(row, 0, 1 if row.exists else 0)


@device_function
def column_of(values: Registers, row: Row, tile: int, k: int) -> int:
    """The column that values[k] stands for."""
    first = (tile * len(values) << row.team_bits) + row.member * row.pack
    within = k & (row.pack - 1)
    return first + ((k - within) << row.team_bits) + within


@device_function
def owns(values: Registers, row: Row, tile: int, k: int) -> bool_:
    """Whether values[k] stands for a column of the row, and not for padding."""
    # Put this way, all but the last comparison is the same for every k and is computed once.
    ahead = row.n - column_of(values, row, tile, 0) if row.exists else 0
    owned = min((ahead + (1 << row.team_bits) - 1) >> row.team_bits, len(values))
    return int32(k & -row.pack) < int32(owned)


@device_function
def slot_of(values: Registers, row: Row, tile: int, column: int) -> int32:
    """The k for which values[k] stands for this column, or -1 if the thread does not hold it."""
    ahead = column - column_of(values, row, tile, 0)
    k = ((ahead >> row.team_bits) & -row.pack) + (ahead & (row.pack - 1))
    held = 0 <= k < len(values) and column_of(values, row, tile, k) == column
    return int32(k if held else -1)


@device_function
def load_row(values: Registers, x: Buffer, row: Row, tile: int, padding: Real) -> None:
    """Fill `values` with this thread's share of a tile, and with `padding` past the row's end."""
    for k in range(len(values)):
        values[k] = padding
    for k in range(0, len(values), pack_size(x) if row.pack > 1 else 1):
        if owns(values, row, tile, k):
            offset = row.start + column_of(values, row, tile, k) * row.stride
            if row.pack > 1:
                load_pack(values, k, x, offset, pack_size(x))
            else:
                values[k] = x[uint64(offset)]  # unsigned, to skip the check for a negative index


@device_function
def store_row(y: Buffer, values: Registers, row: Row, tile: int) -> None:
    for k in range(0, len(values), pack_size(y) if row.pack > 1 else 1):
        if owns(values, row, tile, k):
            offset = row.start + column_of(values, row, tile, k) * row.stride
            if row.pack > 1:
                store_pack(values, k, y, offset, pack_size(y))
            else:
                y[uint64(offset)] = values[k]


@device_function
def load_weights(values: Registers, weight: Buffer, given: bool, row: Row, tile: int) -> None:
    """Each column's weight, or 1 if none is given; 0 past the row's end."""
    if given:
        load_row(values, weight, as_vector(row), tile, 0)
    else:
        for k in range(len(values)):
            values[k] = owns(values, row, tile, k)


@device_function
def read_scalar(per_row: Buffer, row: Row, zero: Real) -> Real:
    """This row's entry in an array that has one a row, as the type of `zero`.

    Every thread of the block must call: one of each team in a warp reads, and hands it round.
    """
    lane = cuda.threadIdx.x & 31
    reader = lane & ~(((1 << row.team_bits) - 1) << row.across_bits)
    value = zero
    if lane == reader and row.exists:
        value = type(zero)(per_row[uint64(row.number)])
    return cuda.shfl_sync(ALL_LANES, value, reader)


@device_function
def write_scalar(per_row: Buffer, row: Row, value: Real) -> None:
    if row.exists and row.member == 0:
        per_row[uint64(row.number)] = value
