"""Ranges of bytes, against Python's sets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refnet.emulator.frontends.device.ranges import (
    Strided,
    difference,
    first_overlap,
    rounded_in,
    rounded_out,
    union,
)

RANGES = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=6).map(
    lambda pairs: np.array([(start, start + size) for start, size in pairs], int).reshape(-1, 2)
)


def as_set(ranges):
    return {byte for start, end in ranges for byte in range(start, end)}


@given(RANGES, RANGES)
def test_union_and_overlap(a, b):
    both = union([a, b])
    assert as_set(both) == as_set(a) | as_set(b)
    assert (np.diff(both.ravel()) > 0).all()
    assert as_set(difference(union([a]), union([b]))) == as_set(a) - as_set(b)
    units = [set(range(start, start + 4)) for start in range(0, 72, 4)]
    assert as_set(rounded_in(both, 4)) == set().union(*(u for u in units if u <= as_set(both)))
    assert as_set(rounded_out(both, 4)) == set().union(*(u for u in units if u & as_set(both)))

    common, overlap = as_set(a) & as_set(b), first_overlap(union([a]), union([b]))
    if common:
        assert overlap[0] == min(common) and as_set([overlap]) <= common
        assert overlap[1] not in common
    else:
        assert overlap is None


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([-8, 0, 2, 4, 6, 16])), max_size=3))
def test_the_bytes_of_an_array(axes):
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    starts = [1000 + int(np.dot(index, strides)) for index in np.ndindex(shape)]
    expected = {start + byte for start in starts for byte in (0, 1)}
    assert as_set(Strided(1000, shape, strides, 2).ranges()) == expected
