"""Moving a row between global memory and its group's registers. `layout.py` explains the terms.

Neighbouring threads take neighbouring vectors, so that a warp's accesses are coalesced (see the
CUDA C++ Best Practices Guide, "Coalesced Access to Global Memory"). With a group of two threads and
vectors of four, a tile of 16 columns is divided like this, where k indexes a thread's fragment:

    column   0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15
    rank     0 0 0 0   1 1 1 1   0 0  0  0    1  1  1  1
    k        0 1 2 3   0 1 2 3   4 5  6  7    4  5  6  7
"""

from typing import NamedTuple

from numpy import bool_, int32, int64, uint64

from refnet.cuda.language import (
    Real,
    Registers,
    cuda,
    device_function,
    load_vector,
    store_vector,
    vec_size_of,
)
from refnet.cuda.runtime.executor import Buffer
from refnet.cuda.tuned.device.layout import ALL_LANES, Layout


class Row(NamedTuple):
    """One thread's view of its row."""

    number: int  # from 0 to outer * inner
    exists: bool  # False in the last block's idle groups, which reduce but touch no memory
    start: int  # the offset of the row's first element
    stride: int
    n: int
    tiles: int
    rank: int  # this thread's index in its group
    group_bits: int
    interleave_bits: int
    vec_size: int


@device_function
def find_row(layout: Layout, vec_size: int) -> Row:
    """The row that this thread works on. Offsets are 64-bit, as all of Numba's integers are."""
    rows, n, inner, tiles, group_bits, interleave_bits = layout
    if vec_size > 1:  # Vectors imply these values, and as constants they simplify the code below.
        inner, interleave_bits = 1, 0

    # From high to low, a thread's index holds the high bits of its row number, its rank, and the
    # low `interleave_bits` bits of its row number.
    thread = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    high = thread >> (group_bits + interleave_bits)
    number = (high << interleave_bits) + (thread & ((1 << interleave_bits) - 1))
    rank = (thread >> interleave_bits) & ((1 << group_bits) - 1)

    along_inner = int64(uint64(number) % uint64(inner))  # Unsigned division is far cheaper.
    start = (number - along_inner) * n + along_inner
    exists = number < rows
    return Row(number, exists, start, inner, n, tiles, rank, group_bits, interleave_bits, vec_size)


@device_function
def other_row(row: Row, number: int, rows: int) -> Row:
    """The same thread's view of row `number` of a `(rows, n)` matrix."""
    _, _, _, _, n, tiles, rank, group_bits, interleave_bits, vec_size = row
    exists = number < rows
    return Row(number, exists, number * n, 1, n, tiles, rank, group_bits, interleave_bits, vec_size)


@device_function
def row_at(row: Row, number: int) -> Row:
    """The same columns of row `number` in any matrix of the same width. Idle groups stay idle."""
    return other_row(row, number, rows=number + 1 if row.exists else 0)


@device_function
def broadcast_row(row: Row) -> Row:
    """The same columns of an `(n,)` array that is broadcast to all rows, such as a weight."""
    return other_row(row, number=0, rows=1 if row.exists else 0)


@device_function
def column_of(values: Registers, row: Row, tile: int, k: int) -> int:
    """The column that values[k] holds."""
    first = (tile * len(values) << row.group_bits) + row.rank * row.vec_size
    within_vector = k & (row.vec_size - 1)
    return first + ((k - within_vector) << row.group_bits) + within_vector


@device_function
def in_bounds(values: Registers, row: Row, tile: int, k: int) -> bool_:
    """Whether values[k] holds a column of the row, and not padding."""
    # This is column_of(k) < n, rearranged so that only the last comparison depends on k.
    remaining = row.n - column_of(values, row, tile, k=0) if row.exists else 0
    limit = min((remaining + (1 << row.group_bits) - 1) >> row.group_bits, len(values))
    return int32(k & -row.vec_size) < int32(limit)


@device_function
def index_of_column(values: Registers, row: Row, tile: int, column: int) -> int32:
    """The k for which values[k] holds this column, or -1 if it is not in this fragment."""
    distance = column - column_of(values, row, tile, k=0)
    k = ((distance >> row.group_bits) & -row.vec_size) + (distance & (row.vec_size - 1))
    found = 0 <= k < len(values) and column_of(values, row, tile, k) == column
    return int32(k if found else -1)


@device_function
def load_row(values: Registers, x: Buffer, row: Row, tile: int, padding: Real) -> None:
    """Load this thread's fragment of a tile, with `padding` past the row's end."""
    for k in range(len(values)):
        values[k] = padding
    for k in range(0, len(values), vec_size_of(x) if row.vec_size > 1 else 1):
        if in_bounds(values, row, tile, k):
            offset = row.start + column_of(values, row, tile, k) * row.stride
            if row.vec_size > 1:
                load_vector(values, k, x, offset, vec_size_of(x))
            else:
                values[k] = x[uint64(offset)]  # An unsigned index skips Numba's test for < 0.


@device_function
def store_row(y: Buffer, values: Registers, row: Row, tile: int) -> None:
    """Store this thread's fragment of a tile, without its padding."""
    for k in range(0, len(values), vec_size_of(y) if row.vec_size > 1 else 1):
        if in_bounds(values, row, tile, k):
            offset = row.start + column_of(values, row, tile, k) * row.stride
            if row.vec_size > 1:
                store_vector(values, k, y, offset, vec_size_of(y))
            else:
                y[uint64(offset)] = values[k]


@device_function
def load_weights(values: Registers, weight: Buffer, given: bool, row: Row, tile: int) -> None:
    """Load each column's weight, or 1 if none is given, with 0 past the row's end."""
    if given:
        load_row(values, weight, broadcast_row(row), tile, padding=0)
    else:
        for k in range(len(values)):
            values[k] = in_bounds(values, row, tile, k)


@device_function
def read_scalar(per_row: Buffer, row: Row, zero: Real) -> Real:
    """This row's entry in an array with one entry for each row, converted to the type of `zero`.

    In each warp, one lane of the group reads it and broadcasts it with a shuffle. So every thread
    of the block must make this call.
    """
    lane = cuda.threadIdx.x & 31
    reader = lane & ~(((1 << row.group_bits) - 1) << row.interleave_bits)
    value = zero
    if lane == reader and row.exists:
        value = type(zero)(per_row[uint64(row.number)])
    return cuda.shfl_sync(ALL_LANES, value, reader)


@device_function
def write_scalar(per_row: Buffer, row: Row, value: Real) -> None:
    if row.exists and row.rank == 0:
        per_row[uint64(row.number)] = value
