"""Algebra on whole float32 fragments of a warp's matrix, as `tensor_cores.py` lays them out.

With these a kernel needs one call for each step of its formula, and no loop over the elements.
Each function writes to its first argument, since a kernel cannot allocate a result.

The last operand is broadcast as in NumPy. A local array of shape (rows, 1) holds one number for
each of a lane's rows, and one of shape (1, columns) holds one for each of its columns.
"""

import numpy as np
from numpy import float32

from refnet.cuda.language import Real, Registers, cuda, device_function, unrolled
from refnet.cuda.tuned.device.instructions import ex2
from refnet.cuda.tuned.device.layout import ALL_LANES

PER_ROW = (2, 1)  # the shape of one number for each of a lane's two rows, in a matrix of 16 rows
LOG2_E = float32(np.log2(np.e))


@device_function
def fill(a: Registers, value: Real) -> None:
    """a[:] = value"""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            a[r, c] = value


@device_function
def assign(a: Registers, b: Registers) -> None:
    """a[:] = b"""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            a[r, c] = _broadcast(b, r, c)


@device_function
def subtract(result: Registers, a: Registers, b: Registers) -> None:
    """result = a - b"""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            result[r, c] = a[r, c] - _broadcast(b, r, c)


@device_function
def multiply(result: Registers, a: Registers, b: Registers) -> None:
    """result = a * b, element by element."""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            result[r, c] = a[r, c] * _broadcast(b, r, c)


@device_function
def scale_by(a: Registers, factor: Real) -> None:
    """a *= factor, which is one number."""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            a[r, c] *= factor


@device_function
def exp_of_difference(result: Registers, a: Registers, b: Registers) -> None:
    """result = exp(a - b).

    This exponential takes two instructions. math.exp takes several more, for digits that rounding
    to 16 bits would discard.
    """
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            result[r, c] = ex2((a[r, c] - _broadcast(b, r, c)) * LOG2_E)


@device_function
def add_row_sums(my_sums: Registers, a: Registers) -> None:
    """my_sums += a.sum(axis=1), over this lane's columns. `sum_across_lanes` completes a sum."""
    for r in unrolled(a.shape[0]):
        for c in unrolled(a.shape[1]):
            my_sums[r, 0] += float32(a[r, c])


@device_function
def row_maximum(result: Registers, a: Registers, at_least: Registers) -> None:
    """result = maximum(at_least, a.max(axis=1)), over the whole of each row.

    A row lies in four neighbouring lanes, which all get the result after two shuffles:

        lane                0    1    2    3
        first exchange      └────┘    └────┘
        second exchange     └────│────┘    │
                                 └─────────┘
    """
    for r in unrolled(a.shape[0]):
        largest = a[r, 0]
        for c in unrolled(a.shape[1]):
            largest = max(largest, a[r, c])
        largest = max(largest, cuda.shfl_xor_sync(ALL_LANES, largest, 1))
        largest = max(largest, cuda.shfl_xor_sync(ALL_LANES, largest, 2))
        result[r, 0] = max(at_least[r, 0], largest)


@device_function
def sum_across_lanes(my_sum: Real) -> Real:
    """The sum over the four lanes that share a row, by the same two exchanges."""
    my_sum += cuda.shfl_xor_sync(ALL_LANES, my_sum, 1)
    return my_sum + cuda.shfl_xor_sync(ALL_LANES, my_sum, 2)


@device_function
def _broadcast(b: Registers, r: int, c: int) -> Real:
    """b[r, c], where an axis of length 1 repeats. The compiler knows the shape, so this is free."""
    return b[r % b.shape[0], c % b.shape[1]]
