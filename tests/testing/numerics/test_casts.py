"""Casts in a formula that really round: to 8-bit floats, and to narrow integers."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2

from refnet.testing import Op, assert_matches
from tests.helpers import f32


def passes(op, inputs, got):
    try:
        assert_matches(op, inputs, got)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("x", "scale", "right", "wrong"),
    [
        (1.05, 1, [1], [1.05, 1.125]),
        (1.0625, 1, [1, 1.125], [1.25]),
        (1.0625001, 1, [1.125], [1]),
        (0.10625, 0.1, [1, 1.125], [0.8125, 1.375]),
        (0.10626, 0.1, [1.125], [1]),
    ],
)
def test_either_neighbour_passes_only_at_a_midpoint(x, scale, right, wrong):
    op = Op(lambda x: (x / scale).astype(float8_e4m3fn).astype(np.float32), "n")
    assert [y for y in right + wrong if passes(op, (f32([x]),), f32([y]))] == right


def test_overflow_and_the_gradient():
    op = Op(lambda x: x.astype(float8_e5m2).astype(np.float64), "n")
    x = f32([1e6, 1.1])
    assert passes(op, (x,), f32([np.inf, 1]))
    assert not passes(op, (x,), f32([57344, 1]))
    (dx,), _ = op.backward(f32([2, 3]), op.forward(x)[1])
    assert dx.tolist() == [2, 3]


def test_nibbles_are_unpacked_by_shifts_and_masks():
    def unpacked(packed, scale):
        signed = packed.astype(np.uint8).astype(np.int8)
        return np.stack([signed >> 4, (packed & 15).astype(np.int32) - 8]) * scale

    op, inputs = Op(unpacked, "n: index below 256, ()"), (np.array([0xF1, 0x7A]), f32(2))
    assert passes(op, inputs, f32([[-2, 14], [-14, 4]]))
    assert not passes(op, inputs, f32([[30, 14], [-14, 4]]))
