"""The norms, on numbers whose squares or sums leave the range of their type.

Without eps, multiplying a row by a power of two changes no output, and divides dx by that power. So
the expected values are the formula's, in float64, on the same row at an ordinary size.
"""

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype
from refnet.testing import assert_matches, check_parity
from tests.helpers import assert_close, f32, run

NORMS = ["layer_norm", "rms_norm", "batch_norm2d"]
RTOL = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}
# The rows are ordinary; with squares that overflow; with sums that overflow; with squares that are
# subnormal; and with squares that underflow to 0. float16 is computed in float32, where all fit.
EXPONENTS = {
    "float16": [0, 12, -12],
    "bfloat16": [0, 66, 124, -70, -120],
    "float32": [0, 66, 124, -70, -120],
    "float64": [0, 532, 1020, -530, -1000],
}


def run_on_rows(name, device, x, dy, eps=0.0):
    """y, dx and dweight. For batch norm, each row of x becomes a channel."""
    is_batch_norm = name == "batch_norm2d"
    layer = refnet.LAYERS[name](x.shape[0 if is_batch_norm else 1], eps=eps)
    shape = (1, len(x), 1, -1) if is_batch_norm else x.shape
    layer = layer.astype(x.dtype).on(device)
    y, (dx,), grads = run(layer, x.reshape(shape), dy=dy.reshape(shape), train=True)
    return y.reshape(x.shape), dx.reshape(x.shape).astype(np.float64), grads["weight"]


def by_the_formula(name, x, dy, eps=0.0):
    def mean(a):
        return a.mean(axis=1, keepdims=True)

    centered, centered_dy = (a if name == "rms_norm" else a - mean(a) for a in (x, dy))
    std = np.sqrt(mean(centered**2) + eps)
    y = centered / std
    dweight = (dy * y).sum(axis=1 if name == "batch_norm2d" else 0)
    return y, (centered_dy - y * mean(dy * y)) / std, dweight


def check_every_size(name, dtype, width, device):
    powers = 2.0 ** np.array(EXPONENTS[dtype])[:, None]
    rng = np.random.default_rng(0)
    # Sorted, so that even the sum of a centred row overflows on the way.
    x = np.tile(np.sort(np.resize([1.0, 2, 3, 6, 7], width)), (len(powers), 1))
    dy = rng.integers(-3, 4, x.shape).astype(np.float64)
    y, dx, dweight = run_on_rows(name, device, (x * powers).astype(as_dtype(dtype)), dy)
    for got, expected in zip((y, dx * powers, dweight), by_the_formula(name, x, dy), strict=True):
        assert_close(got, expected, rtol=0, atol=RTOL[dtype] * np.abs(expected).max())


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.exhaustive(dtype=["float32"])
def test_rows_of_every_size_side_by_side(name, dtype, device):
    check_every_size(name, dtype.name, 24, device)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [3000, 16_387, 32_772])  # several warps; streamed, odd and even
@pytest.mark.exhaustive(device=["cpu"])
def test_long_rows_of_every_size(name, width, device):
    check_every_size(name, "float32", width, device)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("size", "eps"), [(1e20, 1e-5), (1e-25, 1e-50), (1e-22, 1e-44), (1e20, 1e40)]
)
def test_an_eps_that_float32_cannot_hold(name, size, eps, device):
    x, dy = f32([[1, 2, 3, 4]]) * np.float32(size), np.ones((1, 4))
    y, _, _ = run_on_rows(name, device, x, dy, eps)
    assert_close(y, by_the_formula(name, x.astype(np.float64), dy, eps)[0])


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm2d"])
def test_a_constant_row_whose_sum_overflows_gives_zeros(name, device):
    y, _, _ = run_on_rows(name, device, f32([[3e38] * 12]), np.ones((1, 12)), eps=1e-5)
    assert_close(y, np.zeros((1, 12)))


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm2d"])
@pytest.mark.parametrize(
    "row", [[3e38, -3e38, -3e38, -3e38], [1e-42, 2e-42, 3e-42, 4e-42]], ids=["x - mean", "rstd"]
)
def test_a_step_that_no_float32_holds_gives_nan(name, row, device):
    y, dx, _ = run_on_rows(name, device, f32([row]), np.ones((1, 4)))
    assert np.isnan(y).all()
    assert np.isnan(dx).all()


@pytest.mark.parametrize(("size", "running_var"), [(2e19, 0.1 * 8e38), (1e20, np.inf)])
def test_a_running_variance_is_right_until_it_overflows_and_then_gives_nan(
    size, running_var, device
):
    layer, x = refnet.BatchNorm2d(1).on(device), f32([-size, size]).reshape(2, 1, 1, 1)
    assert_close(layer(x, train=True).reshape(2), [-1, 1])
    assert_close(layer.buffers["running_var"], [running_var])
    assert_close(layer(x), x / np.sqrt(running_var) if running_var < np.inf else np.nan * x)


def test_a_small_weight_is_not_lost_in_a_small_rstd(device):
    layer = refnet.BatchNorm2d(1).on(device)
    layer.params["weight"] = [1e-10]
    assert_close(
        layer(f32([-1e37, 1e37]).reshape(2, 1, 1, 1), train=True).reshape(2), [-1e-10, 1e-10]
    )


def test_a_composite_that_ends_in_a_norm():
    x, y = f32([[1, 2, 3, 4]]) * 1e20, np.array([[-3, -1, 1, 3]]) / np.sqrt(5)
    assert_close(refnet.GateAddNorm(4, seed=0)(0 * x, x), y)
    assert_close(refnet.GatedResidualNetwork(4, 4, 4, weight_init=0.0)(x), y)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e20), ("float64", 1e160)])
@pytest.mark.exhaustive(dtype=["float32"])
def test_the_checks_accept_the_answer_and_refuse_zeros(name, dtype, size):
    shape = (4, 1, 1, 1) if name == "batch_norm2d" else (1, 4)
    layer = refnet.LAYERS[name](shape[1]).astype(dtype)
    row = np.array([[1.0, 2, 3, 4]])
    x = (row * size).astype(dtype).reshape(shape)
    check_parity(layer, x).assert_ok()
    if name != "batch_norm2d":  # `assert_matches` would use its running statistics.
        y = by_the_formula(name, row, row)[0].astype(dtype)
        assert_matches(layer, (x,), y)
        with pytest.raises(AssertionError):
            assert_matches(layer, (x,), 0 * y)


@pytest.mark.parametrize(("grad", "weight"), [(1e20, 0.999), (1e22, np.nan)])
def test_adam_does_not_take_a_square_that_overflows_for_a_step_of_0(grad, weight, device):
    layer = refnet.Linear(1, 1, bias=False, weight_init=1.0).on(device)
    refnet.Adam(layer, lr=1e-3).step({"weight": f32([[grad]])})
    assert_close(layer.params["weight"], [[weight]])
