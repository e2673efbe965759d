"""Sizes on both sides of each point at which a kernel, or its layout, changes."""

import numpy as np
import pytest
from numba import cuda

import refnet
from refnet.core.backends import TUNED
from refnet.cpu.arrange import concatenate, split, swap_axes
from refnet.cpu.weighted_sum import weighted_sum_backward, weighted_sum_forward
from refnet.cuda import to_device
from refnet.cuda.tuned.device.layout import plan_rows
from refnet.cuda.tuned.device.rows import column_of, find_row
from refnet.cuda.tuned.matmul import matmul
from refnet.emulator import emulate
from refnet.testing import check_parity
from tests.helpers import assert_close, run

# Layouts change where a row outgrows a power of two. Multiples of 4 get vectorised loads.
EDGES = [8, 32, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768]
WIDTHS = [1, 2, *(edge + step for edge in EDGES for step in (-1, 0, 1, 4))]


def row_layers(n, axis=-1):
    yield refnet.Softmax(axis)
    yield refnet.LogSoftmax(axis)
    yield refnet.Reduction("sum", axis, end_axis=axis)
    yield refnet.Reduction("max", axis, end_axis=axis)
    if axis == -1:
        layer, rng = refnet.LayerNorm(n), np.random.default_rng(n)
        layer.load_params({"weight": rng.normal(size=n), "bias": rng.normal(size=n)})
        yield layer


def check_rows(x, axis, rng):
    n = x.shape[axis]
    for layer in row_layers(n, axis):
        check_parity(layer.astype(x.dtype), x).assert_ok()
    labels = rng.integers(0, n, np.delete(x.shape, axis))
    labels.flat[0], labels.flat[-1] = 0, n - 1
    check_parity(refnet.SoftmaxCrossEntropy(axis), x, labels).assert_ok()
    loss = refnet.SoftmaxCrossEntropy(axis, class_weight=rng.random(n), label_smoothing=0.1)
    check_parity(loss, x, (rng.random(x.shape) / n).astype(x.dtype)).assert_ok()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.thorough
def test_widths(width, rng):
    check_rows(rng.normal(size=(3, width)).astype(np.float32), -1, rng)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("width", [256, 257, 264, 16_384, 32_776, 32_777])
@pytest.mark.thorough
@pytest.mark.exhaustive(dtype=["float16"], width=[257, 32_776])
def test_widths_in_other_types(width, dtype, rng):
    check_rows(rng.normal(size=(2, width)).astype(dtype), -1, rng)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "shape",
    [
        (3, 8, 2),
        (3, 9, 3),
        (2, 64, 4),
        (2, 65, 5),
        (1, 256, 31),
        (2, 512, 32),
        (1, 513, 33),
        (1, 8193, 2),
    ],
)
def test_middle_axis(shape, rng):
    check_rows(rng.normal(size=shape).astype(np.float32), 1, rng)


@pytest.mark.parametrize("rows", [7, 8, 9, 127, 129, 1030])
@pytest.mark.thorough
def test_rows_around_a_block_and_a_chunk(rows, rng):
    check_rows(rng.normal(size=(rows, 5)).astype(np.float32), -1, rng)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(1030, 1), (9, 257), (9, 8192), (9, 8196), (3, 32_772)])
def test_rms_norm_in_registers_and_streamed(shape, rng):
    layer = refnet.RMSNorm(shape[1])
    layer.load_params({"weight": rng.normal(size=shape[1])})
    check_parity(layer, rng.normal(size=shape).astype(np.float32)).assert_ok()


@pytest.mark.parametrize("size", [1, 7, 8, 9, 1023, 1024, 1025, 2049])
def test_elementwise_tails(size, dtype, rng):
    check_parity(refnet.Tanh(), rng.normal(size=size).astype(dtype)).assert_ok()


@pytest.mark.parametrize(("size", "expected_launches"), [(16_384, 1), (16_388, 2), (1_000_003, 2)])
def test_a_long_reduction_is_split_and_drops_nothing(size, expected_launches, launches, rng):
    x = rng.integers(1, 4, size)
    assert float(refnet.Reduction().on("cuda")(x.astype(np.float32))) == x.sum()
    assert len(launches) == expected_launches


@pytest.mark.parametrize(
    ("m", "n", "depth", "threads"),
    [
        (2, 1, 1, 64),  # One row would go to the matrix-vector kernels.
        (32, 32, 8, 64),
        (33, 31, 9, 64),
        (36, 68, 23, 64),
        (5, 7, 1030, 64),
        (1408, 1408, 4, 64),
        (1410, 1284, 12, 256),
    ],
)
@pytest.mark.parametrize("transposed", ["a", "b", "neither"])
@pytest.mark.thorough
def test_matmul_of_small_integers_is_exact(m, n, depth, threads, transposed, launches, rng):
    a, b = rng.integers(-4, 5, (m, depth)), rng.integers(-4, 5, (depth, n))
    bias = None if transposed == "a" else rng.integers(-4, 5, n)
    flags = (transposed == "a", transposed == "b")
    stored = [a.T if flags[0] else a, b.T if flags[1] else b, bias]
    c = matmul(*(None if v is None else to_device(np.float32(v)) for v in stored), *flags)
    assert_close(c, a @ b + (0 if bias is None else bias), rtol=0)
    assert launches[0][1][1] == threads
    assert len(launches) == 1 + (transposed == "a" and depth > 1000)


@pytest.mark.parametrize(
    ("batch", "m", "n", "depth", "threads"),
    [(3, 33, 35, 9, 64), (2, 5, 4, 520, 64), (32, 130, 132, 3, 256)],
)
@pytest.mark.parametrize("transposed", ["a", "b"])
def test_a_batch_of_products_is_exact(batch, m, n, depth, threads, transposed, launches, rng):
    a, b = rng.integers(-4, 5, (batch, m, depth)), rng.integers(-4, 5, (batch, depth, n))
    flags = (transposed == "a", transposed == "b")
    stored = (x.swapaxes(1, 2) if flag else x for x, flag in zip((a, b), flags, strict=True))
    assert_close(matmul(*(to_device(np.float32(x)) for x in stored), None, *flags), a @ b, rtol=0)
    assert launches[0][1][1] == threads


@pytest.mark.parametrize("inner", [1, 4, 2049])
def test_rows_are_moved_and_weighed_exactly(inner, rng):
    x, weights = rng.integers(-4, 5, (2, 3, 5, inner)), rng.integers(-4, 5, (6, 1, 5))
    rows, on_device = x.reshape(6, 5, inner), to_device(np.float32(x))
    assert_close(TUNED.run(swap_axes, on_device), x.swapaxes(1, 2), rtol=0)
    first, nothing, rest = TUNED.run(split, on_device.reshape(rows.shape), (2, 0, 3))
    assert_close(TUNED.run(concatenate, rest, nothing, first), np.roll(rows, 3, axis=1), rtol=0)

    operands = on_device.reshape(rows.shape), to_device(np.float32(weights))
    y = TUNED.run(weighted_sum_forward, *operands)
    dx, dweights = TUNED.run(weighted_sum_backward, y, *operands)
    assert_close(y, total := weights @ rows, rtol=0)
    assert_close(dx, weights.swapaxes(1, 2) * total, rtol=0)
    assert_close(dweights, total @ rows.swapaxes(1, 2), rtol=0)


@pytest.mark.parametrize("count", [1, 9, 2049])
def test_numbers_of_quantiles(count, rng):
    layer = refnet.QuantileLoss(rng.uniform(0.01, 0.99, count))
    check_parity(
        layer, rng.normal(size=(3, count)).astype("f4"), rng.normal(size=3).astype("f4")
    ).assert_ok()


@pytest.mark.thorough
def test_the_large_tile_in_float16(monkeypatch, rng):
    monkeypatch.setattr("refnet.cuda.tuned.matmul.has_tensor_cores", lambda dtype: False)
    a, b = rng.integers(-4, 5, (1410, 12)), rng.integers(-4, 5, (12, 1284))
    assert_close(matmul(to_device(np.float16(a)), to_device(np.float16(b))), a @ b, rtol=0)


def test_padding_is_never_multiplied_into_a_result():
    layer = refnet.Linear(3, 2, weight_init=1).on("cuda")
    y, _, grads = run(layer, np.float32([[np.inf, 1, 1], [1, 1, 1]]))
    assert_close(y, [[np.inf, np.inf], [3, 3]])
    assert_close(grads["weight"], [[np.inf, 2, 2]] * 2)


@cuda.jit
def record_offsets(layout, tile, offsets):
    row = find_row(layout, 1)
    values = cuda.local.array(8, np.float32)
    if row.exists and row.rank == 1:
        offsets[row.number] = row.start + column_of(values, row, tile, 7) * row.stride


@pytest.mark.parametrize("inner", [1, 3])
def test_offsets_do_not_wrap_at_32_bits(inner):
    n, offsets = 2**33 + 1, np.zeros(5 * inner, np.int64)
    plan = plan_rows((5, n, inner), np.dtype("float32"), registers=8, max_threads=32)
    group_size, tile = 1 << plan.layout.group_bits, plan.layout.tiles - 2
    emulate(record_offsets)[5, 32](plan.layout, tile, offsets)
    column = (tile * 8 + 7) * group_size + 1
    assert offsets.tolist() == [
        (o * n + column) * inner + i for o in range(5) for i in range(inner)
    ]
