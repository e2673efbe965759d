"""Typical Triton kernels give NumPy's results, and raise no false alarm."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, softmax

from refnet.emulator import KernelError, device_array, emulate, profile
from tests.helpers import assert_close
from tests.peers.conftest import peer

peer("triton")

from tests.emulator.frontends import triton_tutorials as kernels  # noqa: E402


def test_persistent_softmax(rng):
    x, y = rng.normal(size=(11, 208)).astype(np.float32), device_array((11, 208), np.float32)
    emulate(kernels.persistent_softmax)[(3,)](x, y, *x.shape, BLOCK=256)
    assert_close(y, softmax(x.astype(float), axis=1))


def test_a_spin_lock_orders_programs_unless_its_atomics_are_relaxed(rng):
    x = rng.integers(100, size=(9, 200)).astype(np.float32)
    sums, lock = np.zeros(200, np.float32), np.zeros(1, np.int32)
    launch = emulate(kernels.column_sums_under_a_lock)[(9,)]
    launch(x, sums, lock, 200, BLOCK=256, ORDER="acq_rel")
    assert sums.tolist() == x.sum(axis=0).tolist()
    with pytest.raises(KernelError, match="of 'sums' in a race"):
        launch(x, sums, lock, 200, BLOCK=256, ORDER="relaxed")


@pytest.mark.thorough(dtype=["float16"], stages=[3])
@pytest.mark.parametrize(("stages", "shape"), [(3, (48, 80, 144)), (1, (37, 45, 51))])
@pytest.mark.parametrize(
    ("dtype", "precision", "result_type"),
    [
        ("float16", None, "float32"),
        ("bfloat16", None, "float32"),
        ("float32", "tf32", "float32"),
        ("float32", "tf32x3", "float32"),
        ("float32", "ieee", "float32"),
        ("float64", None, "float64"),
        ("int8", None, "int32"),
    ],
)
def test_matmul(dtype, precision, result_type, stages, shape, rng):
    """Every type holds these small integers and their sums, so the result is exact."""
    m, n, k = shape
    a, b = rng.integers(-9, 10, (m, k)), rng.integers(-9, 10, (k, n))
    c, dtype = device_array((m, n), result_type), getattr(ml_dtypes, dtype, dtype)
    with profile() as p:
        compiled = emulate(kernels.matmul)[2, 3](
            a.astype(dtype), b.astype(dtype), c, *shape, 32, 32, precision, num_stages=stages
        )
    assert c.tolist() == (a @ b).tolist()
    assert ("cp.async" in compiled.asm["ptx"]) == (stages > 1)
    assert p.arrays["c"].bytes_written == c.nbytes


@pytest.mark.thorough
def test_hoppers_tensor_cores_are_refused_by_name():
    a, c = np.ones((64, 64), np.float16), np.ones((64, 64), np.float32)
    with pytest.raises(KernelError, match=r"tl\.dot.*does not know the PTX instruction 'wgmma"):
        emulate(kernels.matmul, arch="sm_90")[1, 1](a, a, c, 64, 64, 64, 64, 32, None)


@pytest.mark.thorough
def test_flash_attention(rng):
    q, k, v = rng.normal(size=(3, 75, 32)).astype(np.float16)
    y = device_array(q.shape, np.float32)
    emulate(kernels.causal_flash_attention)[(3,)](q, k, v, y, 75, 0.2, FEATURES=32, TILE=32)
    scores = np.where(np.tri(75), 0.2 * q.astype(float) @ k.T, -np.inf)
    # The weights are rounded to float16 for the second product.
    assert_close(y, softmax(scores, axis=1) @ v, rtol=0, atol=2**-11 * float(np.abs(v).max()))


def test_dropout():
    x, y, bits = np.ones(4096, np.float32), np.empty(4096, np.float32), np.empty(4096, np.uint32)
    emulate(kernels.dropout)[(16,)](x, y, bits, 0.75, 0, BLOCK=256)
    assert bits[0] == 0x6627E8D5  # Random123's known answer for Philox4x32-10 on zeros
    assert set(y) == {0, 4}
    assert abs(np.count_nonzero(y) - 1024) < 4 * (4096 * 0.75 * 0.25) ** 0.5


ALONG_A_ROW = {
    "cumsum": np.cumsum,
    "sort": np.sort,
    "flip": np.flip,
    "argmax": lambda x: np.full(512, x.argmax()),
    "histogram": lambda x: np.bincount(x, minlength=512),
    "gather": lambda x: x[x],
    "transpose": lambda x: x.reshape(16, -1).T.ravel(),
}


@pytest.mark.thorough(operation=["cumsum", "argmax"])
@pytest.mark.parametrize("operation", ALONG_A_ROW)
def test_operations_across_threads(operation, rng):
    x, y = rng.integers(300, size=512, dtype=np.int32), device_array(512, np.int32)
    emulate(kernels.along_a_row)[(1,)](x, y, operation, BLOCK=512)
    assert y.tolist() == ALONG_A_ROW[operation](x).tolist()


def test_threads_may_hold_differently_rounded_copies_of_a_sum(rng):
    x, y = rng.normal(size=128).astype(np.float32), device_array(128, np.float32)
    emulate(kernels.along_a_row)[(1,)](x, y, "sum of squares", BLOCK=128)
    assert_close(y, np.full(128, np.sum(x.astype(float) ** 2)))


@pytest.mark.thorough(dtype=["float32"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice(dtype):
    x, y = np.linspace(0.01, 0.99, 64, dtype=dtype), device_array((5, 64), dtype)
    emulate(kernels.special_functions)[(1,)](x, y)
    exact, large = x.astype(float), (1e6 * x).astype(float)
    expected = [np.arcsin(exact), np.tanh(exact), erf(exact), exact**exact, np.sin(large)]
    assert_close(y, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.thorough(dtype=["float32"])
@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "int64"])
def test_atomics(dtype, rng):
    x = rng.integers(-2, 3, size=(64, 4)) - [0, 0, 1, 3]  # the last column is all negative
    sums, maxima = np.zeros(4, dtype), np.full(4, -np.inf, np.float32)
    emulate(kernels.scatter)[(2,)](x.astype(dtype), sums, maxima, BLOCK=128)
    assert (sums.tolist(), maxima.tolist()) == (x.sum(axis=0).tolist(), x.max(axis=0).tolist())
