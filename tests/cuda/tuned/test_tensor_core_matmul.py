"""The 16-bit matrix product. Sums of small whole numbers are exact, in any order."""

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype, finfo
from refnet.cuda import to_device
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.cuda.tuned.linear import linear_backward, linear_forward
from refnet.cuda.tuned.matmul import matmul, matmul_as
from refnet.emulator import profile
from refnet.testing import check_implementation
from tests.helpers import python, run

needs_tensor_cores = pytest.mark.skipif(
    not has_tensor_cores(np.dtype("float16")), reason="this executor has no tensor cores"
)
# Each layout is a kernel of its own. The first three are those of a Linear layer.
TRANSPOSED = ["b", "neither", "a", "both"]
each_layout = pytest.mark.parametrize("transposed", TRANSPOSED)
each_type = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
quickly = pytest.mark.thorough(dtype=["float16"], transposed=TRANSPOSED[:3])


def product(a, b, bias, transposed, dtype):
    """a @ b + bias on the device, with the operands stored as `transposed` says."""
    flags = (transposed in ("a", "both"), transposed in ("b", "both"))
    stored = [x.mT if flag else x for x, flag in zip((a, b), flags, strict=True)]
    arrays = [x if x is None else to_device(x.astype(as_dtype(dtype))) for x in (*stored, bias)]
    return np.asarray(matmul(*arrays, *flags)).astype(float)


def rounded(x, dtype):
    return x.astype(as_dtype(dtype)).astype(float)


def assert_exact(batch, m, n, k, has_bias, transposed, dtype, rng):
    a, b = rng.integers(-4, 5, (*batch, m, k)), rng.integers(-4, 5, (*batch, k, n))
    bias = rng.integers(-4, 5, n) if has_bias else None
    expected = rounded(a.astype(float) @ b + (bias if has_bias else 0), dtype)
    np.testing.assert_array_equal(product(a, b, bias, transposed, dtype), expected, strict=True)


@quickly
@each_layout
@each_type
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        ((), 1, 1, 1),
        ((), 3, 2, 0),
        ((), 0, 5, 3),
        ((), 72, 8, 328),  # aligned rows, and twice round the ring of stages
        ((), 65, 67, 129),  # odd rows, with one element in each last tile
        ((), 20, 66, 12),  # even rows that are not aligned
        ((3,), 9, 72, 17),
        ((2,), 1100, 70, 8),  # a whole group of rows of blocks, and part of another
    ],
)
def test_small_integers_are_exact(batch, m, n, k, transposed, dtype, rng):
    assert_exact(batch, m, n, k, m % 2, transposed, dtype, rng)


@pytest.mark.thorough
@needs_tensor_cores
@each_layout
@each_type
@pytest.mark.exhaustive(dtype=["float16"], transposed=TRANSPOSED[:2])
def test_the_large_tile(transposed, dtype, launches, monkeypatch, rng):
    assert_exact((32,), 129, 131, 35, False, transposed, dtype, rng)
    monkeypatch.setattr("refnet.cuda.tuned.tensor_core_matmul.BUSY_BLOCKS", 1)
    with profile() as p:  # a whole group of rows of blocks, and part of another
        assert_exact((), 2056, 136, 136, True, transposed, dtype, rng)
    assert [configuration[0] for _, configuration, _ in launches] == [(32 * 4, 1), (17 * 2, 1)]
    assert p.bank_conflicts == 0
    assert [row[3] for cc in [(8, 0), (9, 0)] for row in p.resources(cc).rows] == ["0", "0"]


@needs_tensor_cores
@pytest.mark.parametrize("batch", [(), (2,)])
def test_split_k_adds_in_float32_and_gives_the_same_bits_twice(batch, launches, rng):
    assert_exact(batch, 9, 8, 1300, False, "a", "float16", rng)
    assert [configuration[0][1] for _, configuration, _ in launches] == [5, 1]

    # The first splits are beyond float16's range, and the last ones cancel them.
    a, b = np.full((1, 1024), 256.0), np.repeat([[256.0], [-256.0]], 512, axis=0)
    b[0] += 1
    assert product(a, b, None, "a", "float16") == 256

    a, b = rng.normal(size=(*batch, 9, 1300)), rng.normal(size=(*batch, 1300, 8))
    first, second = (product(a, b, None, "a", "float16") for _ in range(2))
    assert first.tobytes() == second.tobytes()


@quickly
@each_layout
@each_type
def test_against_float64(transposed, dtype, rng):
    a, b, bias = (rounded(rng.normal(size=s), dtype) for s in [(37, 203), (203, 75), (75,)])
    got, eps = product(a, b, bias, transposed, dtype), float(finfo(as_dtype(dtype)).eps)
    # One rounding to 16 bits, of a float32 sum whose terms add up to about 130 in magnitude.
    np.testing.assert_allclose(got, a @ b + bias, rtol=eps / 2, atol=1e-4)


@quickly
@each_layout
@each_type
@pytest.mark.parametrize("size", [24, 21])
def test_nan_and_infinity_stay_in_their_own_rows_and_columns(size, transposed, dtype):
    a, b = np.ones((2, 2, size, size))
    # Each of these elements lies in memory next to the end of another row, or of another matrix.
    a[1, 0, 0], a[0, 5, 0], a[0, 0, 7], b[1, 0, 3], b[0, 9, 0] = np.nan, *[np.inf] * 4
    expected = (a[..., None] * b[:, None]).sum(axis=2)
    np.testing.assert_array_equal(product(a, b, None, transposed, dtype), expected)


def test_a_float32_result_is_not_rounded_on_the_way():
    a = to_device(np.float16([[2048, 1]]))
    c = matmul_as(np.dtype("float32"), a, a, transpose_b=True)
    assert (c.dtype, float(c)) == (np.float32, 2048**2 + 1)


@needs_tensor_cores
@pytest.mark.thorough(dtype=["float16"])
@each_type
@pytest.mark.parametrize("width", [128, 125])
def test_a_linear_layer_works_on_tensor_cores_with_no_bank_conflicts(width, dtype):
    with profile() as p:
        run(refnet.Linear(width, width).astype(dtype).on("cuda"), np.ones((64, width), int))
    assert p.tensor_core_flops == 3 * (2 * 64 * 128 * 128)
    assert p.tensor_core_flops / p.flops > 0.95
    assert {"a_shared", "b_shared"} <= p.arrays.keys()
    assert p.bank_conflicts == 0


@needs_tensor_cores
@pytest.mark.thorough
@each_type
@pytest.mark.parametrize(
    "layer", [refnet.LSTM(64, 64), refnet.GatedResidualNetwork(64, 64, 64)], ids=["lstm", "grn"]
)
def test_so_do_the_other_layers(layer, dtype):
    with profile() as p:
        run(layer.astype(dtype).on("cuda"), np.ones((64, 2, 64), int))
    assert p.tensor_core_flops / p.flops > 0.8


def test_float32_is_never_rounded_for_tensor_cores():
    x = to_device(np.float32([[1 + 2**-20]]))
    with profile() as p:
        assert float(matmul(x, x)) == 1 + 2**-19
    assert p.tensor_core_flops == 0


@pytest.mark.thorough
@each_type
@pytest.mark.exhaustive(dtype=["bfloat16"])
def test_the_oracle_passes(dtype):
    def forward(x, weight, bias):
        y = linear_forward(*map(to_device, (as_rows(x), weight, bias)))
        return np.asarray(y).reshape(*x.shape[:-1], len(weight))

    def backward(dy, x, weight, bias):
        inputs = map(to_device, (as_rows(dy), as_rows(x), weight))
        dx, dweight, dbias = map(np.asarray, linear_backward(*inputs, has_bias=True))
        return dx.reshape(x.shape), dweight, dbias

    def as_rows(x):
        return x.reshape(-1, x.shape[-1])

    # Wider rows only go round the main loop more often, and take the emulator minutes.
    check_implementation("linear", forward, backward, dtype=dtype, max_width=300).assert_ok()


PRODUCT = """
import numpy as np
from refnet._util.dtypes import as_dtype
from refnet.cuda import to_device
from refnet.cuda.tuned.matmul import matmul
for dtype in "float16", "bfloat16":
    a = to_device(np.array([[1, 2], [3, 4]], as_dtype(dtype)))
    assert np.asarray(matmul(a, a)).tolist() == [[7, 10], [15, 22]]
from refnet.cuda.tuned import tensor_core_matmul
print(tensor_core_matmul._kernel.cache_info().currsize)
"""


@pytest.mark.thorough
def test_without_tensor_cores_the_other_kernel_does_the_job():
    done = python("-c", PRODUCT, REFNET_EXECUTOR="emulator", REFNET_ARCH="sm_75")
    assert done.stdout == "0\n", done.stderr


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_compiling_is_announced_once_and_only_while_the_cache_is_cold(tmp_path):
    settings = {"REFNET_EXECUTOR": "emulator", "REFNET_ARCH": "sm_80"}
    for notices in (1, 0):
        done = python("-c", PRODUCT, REFNET_CACHE_DIR=str(tmp_path), **settings)
        assert done.stdout == "1\n", done.stderr
        assert done.stderr.count("refnet: compiling the tensor-core matmul") == notices
