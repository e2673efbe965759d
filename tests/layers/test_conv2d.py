import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refnet
from tests.helpers import assert_close, f32, run


def with_weight(weight, *options, **keywords):
    filters, channels, *kernel_size = np.shape(weight)
    channels *= keywords.get("groups", 1)
    layer = refnet.Conv2d(channels, filters, kernel_size, *options, **keywords)
    layer.params["weight"] = weight
    return layer


def by_definition(layer, x, dy):
    """y, dx, dweight and dbias from one loop over every product."""
    weight, bias = (np.asarray(param, np.float64) for param in layer.params.values())
    y, dx, dweight = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(weight.shape)
    for out, c, i, j, p, q in np.ndindex(*weight.shape, *dy.shape[2:]):
        channel = out // (len(weight) // layer.groups) * weight.shape[1] + c
        row = p * layer.stride[0] + i * layer.dilation[0] - layer.padding[0]
        col = q * layer.stride[1] + j * layer.dilation[1] - layer.padding[1]
        if 0 <= row < x.shape[2] and 0 <= col < x.shape[3]:
            y[:, out, p, q] += x[:, channel, row, col] * weight[out, c, i, j]
            dx[:, channel, row, col] += dy[:, out, p, q] * weight[out, c, i, j]
            dweight[out, c, i, j] += dy[:, out, p, q] @ x[:, channel, row, col]
    return y + bias[:, None, None], dx, dweight, dy.sum(axis=(0, 2, 3))


def test_by_hand(device):
    layer = with_weight([[[[1, 2], [3, 4]]]], bias_init=100).on(device)
    y, (dx,), grads = run(layer, np.arange(1, 10).reshape(1, 1, 3, 3))
    assert y.tolist() == [[[[137, 147], [167, 177]]]]
    assert dx.tolist() == [[[[1, 3, 2], [4, 10, 6], [3, 7, 4]]]]
    assert (grads["weight"].tolist(), grads["bias"].tolist()) == ([[[[12, 16], [24, 28]]]], [4])


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(pairs(1, 4), pairs(1, 4), pairs(0, 3), pairs(1, 4), st.integers(1, 2), pairs(0, 5))
@pytest.mark.thorough(device=["cpu"])
def test_small_integers_give_the_definition_exactly(
    device, kernel_size, stride, padding, dilation, groups, extra
):
    rng = np.random.default_rng(0)
    weight = rng.integers(-3, 4, (2 * groups, 3 - groups, *kernel_size))
    layer = with_weight(weight, stride, padding, dilation, groups=groups, bias_init="gaussian")
    layer.params["bias"] = np.arange(len(weight))
    least = np.multiply(dilation, np.subtract(kernel_size, 1)) + 1 - np.multiply(padding, 2)
    x = rng.integers(-3, 4, (2, layer.in_channels, *(np.maximum(least, 1) + extra)))
    dy = rng.integers(-3, 4, layer.output_shape(x.shape))
    y, (dx,), grads = run(layer.on(device), x, dy=dy)
    for got, expected in zip((y, dx, *grads.values()), by_definition(layer, x, dy), strict=True):
        assert_close(got, expected, rtol=0)


def test_same_puts_the_odd_padding_last_and_one_image_needs_no_batch(device):
    y, (dx,), _ = run(with_weight([[[[1, 10]]]], padding="same").on(device), [[[1, 2, 3]]])
    assert (y.tolist(), dx.tolist()) == ([[[21, 32, 3]]], [[[1, 11, 11]]])
    assert with_weight([[[[1, 10]]]], padding="valid")([[[1, 2, 3]]]).tolist() == [[[21, 32]]]


def test_a_pixel_that_no_window_reaches_has_no_effect_and_no_gradient(device):
    layer = with_weight([[[[2]]]], stride=(1, 2)).on(device)
    y, (dx,), grads = run(layer, f32([[[1, np.nan, 3, np.inf]]]))
    assert (y.tolist(), dx.tolist()) == ([[[2, 6]]], [[[2, 0, 2, 0]]])
    assert grads["weight"].item() == 4


def test_the_cache_holds_the_input_and_not_its_patches():
    layer, x = refnet.Conv2d(8, 8, 5, padding=2), np.ones((1, 8, 64, 64), np.float32)
    tracemalloc.start()
    y, cache = layer.forward(x)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(cache.x, x)
    assert kept < 1.1 * y.nbytes + x.nbytes  # The patches would be 25 times the input.


def test_flops_count_one_groups_channels():
    assert refnet.Conv2d(4, 6, 3, groups=2).flops((5, 4, 3, 4)) == 5 * 6 * 2 * (2 * 2 * 9 + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": (1, 2, 3)}, r"kernel_size is \(1, 2, 3\); expected an integer, or two"),
        ({"kernel_size": 1.5}, "kernel_size is 1.5; expected an integer"),
        ({"stride": (1, 0)}, "stride is 0; expected an integer of at least 1"),
        ({"padding": -1}, "padding is -1; expected an integer of at least 0"),
        ({"padding": "full"}, "padding is 'full'; expected one of 'valid', 'same'"),
        ({"padding": "same", "stride": 2}, r"no padding keeps the size with a stride of \(2, 2\)"),
        ({"dilation": 10**9}, "dilation is 1000000000; expected less: the limit is 65,536"),
        ({"groups": 4}, "groups is 4; expected a divisor of in_channels, 4, and out_channels, 6"),
        ({"kernel_size": 60_000}, r"weight would have shape \(6, 4, 60000, 60000\)"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        refnet.Conv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | options)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 8, 8, 3), r"x has shape \(1, 8, 8, 3\); expected \(batch, 3, height, width\)"),
        ((8, 8), r"expected \(batch, 3, height, width\)"),
        ((3, 2, 9), "4 × 11 with their padding; expected at least the kernel's span, 5 × 5"),
        ((1, 3, 2**15, 2**15), "the limit is 1,073,741,824"),
    ],
)
def test_a_bad_shape(shape, message):
    with pytest.raises(ValueError, match=message):
        refnet.Conv2d(3, 2, 3, padding=1, dilation=2).output_shape(shape)
