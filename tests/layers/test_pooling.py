"""Pooling on values that can be checked by hand, and on sizes that take several tiles."""

import numpy as np
import pytest
from numpy import inf, nan

import refnet
from refnet import AvgPool2d, MaxPool2d
from refnet.testing import check_parity
from tests.helpers import run


def along_a_row(layer, row, device, dy=None):
    """y and dx for an image of one row. By default dy is 1, 2, 3, ..."""
    x = np.array([[[row]]], np.float32)
    shape = layer.output_shape(x.shape)
    dy = np.arange(1, shape[-1] + 1) if dy is None else dy
    y, (dx,), _ = run(layer.on(device), x, dy=np.reshape(dy, shape))
    return y.ravel().tolist(), dx.ravel().tolist()


@pytest.mark.parametrize(
    ("row", "y", "dx"),
    [
        ([-5, -2, -8, -9], [-2, -2, -2, -8], [0, 6, 4, 0]),  # The padding never wins,
        ([-inf, -inf, -inf], [-inf] * 3, [3, 3, 0]),  # even against -inf.
        ([7, 7, 7, 1], [7, 7, 7, 7], [3, 3, 4, 0]),  # The first of equal values wins,
        ([nan, 9, nan, 0, 1], [nan, nan, nan, nan, 1], [1, 0, 9, 0, 5]),  # and the last NaN.
    ],
)
def test_the_maximum_and_its_gradient(row, y, dx, device):
    np.testing.assert_equal(along_a_row(MaxPool2d((1, 3), 1, (0, 1)), row, device), (y, dx))


def test_ties_are_counted_along_the_rows(device):
    x = np.array([[[0, 5], [5, 0]]], np.float32)
    _, (dx,), _ = run(MaxPool2d(2).on(device), x, dy=[[[1]]])
    assert dx.tolist() == [[[0, 1], [0, 0]]]


def test_an_infinite_gradient_reaches_only_the_winner(device):
    assert along_a_row(MaxPool2d((1, 2)), [1, 2], device, dy=[inf]) == ([2], [0, inf])


@pytest.mark.parametrize(
    ("count_include_pad", "y", "dx"),
    [(True, [6, 18, 12], [2, 4, 2, 5]), (False, [9, 18, 24], [3, 5, 2, 8])],
)
def test_the_divisor_never_counts_what_lies_beyond_the_padding(count_include_pad, y, dx, device):
    layer = AvgPool2d((1, 3), 2, (0, 1), True, count_include_pad)
    assert along_a_row(layer, [6, 12, 18, 24], device, dy=[6, 6, 6]) == (y, dx)


@pytest.mark.parametrize(
    ("options", "width", "outputs"),
    [
        ((2, 2, 0), 5, 3),
        ((2, 2, 1), 3, 2),  # A third window would start in the padding,
        ((1, 3, 0), 5, 2),  # and here beyond the image.
        ((3, 2, 0), 2, 1),  # The only window may be cut short.
    ],
)
def test_the_size_in_ceil_mode(options, width, outputs):
    layer = MaxPool2d(*options, ceil_mode=True)
    assert layer.output_shape((1, width, width)) == (1, outputs, outputs)


@pytest.mark.parametrize("pool", [MaxPool2d, AvgPool2d])
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ((3, 2, 1, True), (1, 1, 70, 140)),  # tiles down and across
        ((3, 1, 1), (3, 70, 7, 7)),  # several planes in a tile
        ((2, 5), (1, 2, 70, 141)),  # pixels that are in no window
        (((17, 16), 9, 8), (1, 1, 30, 30)),  # more taps than a byte can number
        (((3, 1400), (1, 700)), (1, 1, 4, 2100)),  # a window too large for shared memory
    ],
    ids=str,
)
@pytest.mark.thorough(options=[(3, 2, 1, True)])
def test_every_way_of_tiling(pool, options, shape, rng):
    check_parity(pool(*options), rng.normal(size=shape).astype(np.float32)).assert_ok()


@pytest.mark.parametrize("pool", [MaxPool2d, AvgPool2d])
@pytest.mark.nvidia
def test_a_pixel_in_more_windows_than_shared_memory_holds(pool, monkeypatch, rng):
    from refnet.cuda.tuned.device import image_tiles

    monkeypatch.setattr(image_tiles, "TILE_SIZE", 8)
    module = f"refnet.cuda.tuned.{'max' if pool is MaxPool2d else 'avg'}_pool2d"
    monkeypatch.setattr(f"{module}.plan_tiles", image_tiles.plan_tiles.__wrapped__)
    check_parity(pool(3, 1, 1), rng.normal(size=(3, 2, 9, 33)).astype(np.float32)).assert_ok()


@pytest.mark.thorough
def test_a_winner_that_rounding_decides_is_no_mismatch():
    """tanh(4.6) and tanh(5) are both 1 in float16. So there the first wins, and not the larger."""
    model = refnet.Sequential(refnet.Tanh(), MaxPool2d((1, 2)))
    x = np.array([[[4.6, 5, 0.5, 0.25]]], np.float16)
    assert run(model, x, dy=[[[1, 1]]])[1][0][0, 0, :2].astype(bool).tolist() == [True, False]
    check_parity(model, x).assert_ok()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaxPool2d(0), "kernel_size is 0; expected an integer of at least 1"),
        (lambda: MaxPool2d(3, padding=2), "padding is 2; expected at most half"),
        (lambda: AvgPool2d(2, ceil_mode="yes"), "ceil_mode is 'yes'"),
        (lambda: MaxPool2d(2)(np.ones((4, 4))), r"expected \(batch, channels, height, width\)"),
        (lambda: AvgPool2d((3, 5), 1, 1)(np.ones((1, 4, 2))), "images of at least 1 × 3 pixels"),
        (lambda: MaxPool2d(2, 1, 1)(np.ones((1, 0, 2))), "images of at least 1 × 1 pixels"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
