"""Kernels that anyone might write, against NumPy."""

import math

import numpy as np
import pytest
import scipy.special
from numba import cuda

from refnet.emulator import KernelError, emulate
from tests.helpers import assert_close

FULL = 0xFFFFFFFF


@cuda.jit
def axpy(a, x, y):
    for i in range(cuda.grid(1), len(y), cuda.gridsize(1)):
        y[i] += a * x[i]


@pytest.mark.parametrize("configuration", [(1, 1), (3, 7), (2, 64), (300, 128)])
def test_a_grid_stride_loop(configuration):
    x, y = np.arange(100.0), np.ones(100)
    emulate(axpy)[configuration](2, x, y)
    assert_close(y, 2 * x + 1)


def test_views_are_changed_in_place_and_may_overlap():
    base = np.arange(8.0)
    emulate(axpy)[1, 4](10, base[::-2], base[::2])
    assert base.tolist() == [70, 1, 52, 3, 34, 5, 16, 7]


@cuda.jit
def coordinates(out):
    x, y, z = cuda.grid(3)
    if x < out.shape[0] and y < out.shape[1] and z < out.shape[2]:
        out[x, y, z] = 100 * x + 10 * y + z


@pytest.mark.parametrize("order", ["C", "F"])
def test_three_dimensions(order):
    out = np.zeros((5, 6, 7), np.int16, order)
    emulate(coordinates)[(2, 3, 2), (3, 2, 4)](out)
    assert_close(out, np.tensordot([100, 10, 1], np.indices(out.shape), 1))


@cuda.jit
def collatz(starts, steps):
    i = cuda.grid(1)
    if i >= len(starts):
        return
    n = starts[i]
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps[i] += 1


def test_lanes_that_loop_for_different_times():
    steps = np.zeros(6, np.int32)
    emulate(collatz)[1, 32](np.array([1, 2, 3, 6, 7, 27]), steps)
    assert steps.tolist() == [0, 1, 7, 8, 16, 111]


@cuda.jit
def block_sums(x, sums):
    shared = cuda.shared.array(0, np.int64)
    t = cuda.threadIdx.x
    shared[t] = x[cuda.grid(1)]
    half = cuda.blockDim.x // 2
    while half:
        cuda.syncthreads()
        if t < half:
            shared[t] += shared[t + half]
        half //= 2
    if t == 0:
        sums[cuda.blockIdx.x] = shared[0]


def test_each_block_has_its_own_shared_memory(rng):
    x, sums = rng.integers(0, 100, (150, 128)), np.zeros(150, np.int64)
    emulate(block_sums)[150, 128, 0, 128 * 8](x.ravel(), sums)
    assert_close(sums, x.sum(axis=1))


SQUARES = np.arange(16) ** 2


@cuda.jit
def lookups(index, a, b, out):
    i = cuda.grid(1)
    table, mine = cuda.const.array_like(SQUARES), cuda.local.array(16, np.int64)
    for k in range(index[i] + 1):
        mine[k] = table[k] + i
    out[i] = mine[index[i]] + (a if i % 2 else b)[i]


def test_local_and_constant_arrays_and_a_choice_between_arrays(rng):
    index, lanes, out = rng.integers(0, 16, 40), np.arange(40), np.zeros(40, np.int64)
    emulate(lookups)[2, 20](index, np.full(40, 1000), np.full(40, 2000), out)
    assert_close(out, index**2 + lanes + np.where(lanes % 2, 1000, 2000))


@cuda.jit
def warp_functions(x, out):
    i = cuda.threadIdx.x
    out[0, i] = cuda.shfl_sync(FULL, x[i], 5)
    out[1, i] = cuda.shfl_up_sync(FULL, x[i], 2)
    out[2, i] = cuda.shfl_down_sync(FULL, x[i], 2)
    out[3, i] = cuda.shfl_xor_sync(FULL, x[i], 3)
    out[4, i] = cuda.popc(np.uint32(cuda.ballot_sync(FULL, x[i] % 3 == 0)))
    out[5, i] = cuda.any_sync(FULL, x[i] == 40) + 2 * cuda.all_sync(FULL, x[i] < 40)
    if i < 32:  # the other warp goes ahead to the barrier
        out[6, i] = cuda.shfl_sync(FULL, x[i], 31)
    cuda.syncthreads()
    out[7, i] = out[6, 0]


def test_shuffles_and_votes():
    x, out = np.arange(64), np.zeros((8, 64), np.int64)
    emulate(warp_functions)[1, 64](x, out)
    lane = x % 32
    expected = [x - lane + 5, x - 2 * (lane >= 2), x + 2 * (lane < 30), x ^ 3, [11] * 64]
    assert_close(out, [*expected, np.where(x < 32, 2, 1), 31 * (x < 32), [31] * 64])


@cuda.jit
def take_tickets(bins, counts, tickets, largest):
    i = cuda.grid(1)
    tickets[i] = cuda.atomic.add(counts, bins[i], 1)
    cuda.atomic.max(largest, bins[i], i)


def test_colliding_atomics_are_serialised(rng):
    bins = rng.integers(0, 3, 96)
    counts, tickets, largest = (np.zeros(size, np.int32) for size in (3, 96, 3))
    emulate(take_tickets)[3, 32](bins, counts, tickets, largest)
    assert_close(counts, np.bincount(bins))
    for which in range(3):
        assert sorted(tickets[bins == which]) == list(range(counts[which]))
        assert largest[which] == np.flatnonzero(bins == which).max()


@cuda.jit
def integer_functions(a, b, out):
    i = cuda.grid(1)
    out[0, i], out[1, i] = a[i] // b[i], a[i] % b[i]
    out[2, i], out[3, i] = a[i] // 7, a[i] >> (b[i] & 15)
    out[4, i], out[5, i] = cuda.clz(a[i]), abs(a[i]) ^ min(a[i], b[i])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers(dtype, rng):
    limits = np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max, 64, dtype) >> rng.integers(0, 30, 64, dtype)
    b, out = rng.choice([-9, -2, 3, 1000], 64).astype(dtype), np.zeros((6, 64), np.int64)
    emulate(integer_functions)[2, 32](a, b, out)
    zeros = [0 if n < 0 else limits.bits - n.bit_length() for n in a.tolist()]
    expected = [a // b, a % b, a // 7, a >> (b & 15), zeros, abs(a) ^ np.minimum(a, b)]
    np.testing.assert_array_equal(out, expected)


@cuda.jit
def float_functions(x, out):
    i = cuda.grid(1)
    v = x[i]
    out[0, i], out[1, i], out[2, i] = math.exp(v), math.expm1(v), math.tanh(v)
    out[3, i], out[4, i], out[5, i] = math.log(v), math.log1p(v), math.sqrt(v)
    out[6, i], out[7, i] = math.erf(v), math.floor(v)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_are_within_cudas_few_units_in_the_last_place(dtype):
    sizes = np.geomspace(1e-20, 80, 509)
    x = np.r_[sizes, -sizes, 0, 1, -1, np.inf, -np.inf, np.nan].astype(dtype)
    out = np.zeros((8, len(x)), dtype)
    emulate(float_functions)[4, 256](x, out)
    functions = [np.exp, np.expm1, np.tanh, np.log, np.log1p, np.sqrt, scipy.special.erf, np.floor]
    with np.errstate(all="ignore"):
        assert_close(out, [f(x.astype(float)) for f in functions], rtol=3 * np.finfo(dtype).eps)


@cuda.jit
def copy_shifted(source, shift, target):
    i = cuda.grid(1)
    target[i] = source[i + shift]


@pytest.mark.parametrize(
    ("shift", "size", "message"),
    [
        (
            1,
            8,
            "thread (3, 0, 0) reads out of bounds: element 8 of 'source', which has 8",
        ),
        (10**9, 8, "reads out of bounds: element 1000000000 of 'source'"),
        (-20, 8, "reads out of bounds: element -12 of 'source'"),
        (0, 6, "block (1, 0, 0), thread (2, 0, 0) writes out of bounds: element 6 of 'target'"),
        (0, 0, "writes out of bounds: element 0 of 'target', which has 0"),
    ],
)
def test_an_access_out_of_bounds(shift, size, message):
    memory = np.zeros(16)
    with pytest.raises(KernelError) as caught:
        emulate(copy_shifted)[2, 4](np.ones(8), shift, memory[:size])
    assert message in str(caught.value)
    assert "copy_shifted" in str(caught.value)
    assert not memory[size:].any()


def test_shared_memory_has_bounds_too():
    with pytest.raises(KernelError, match="writes out of bounds: element 31 of 'shared'"):
        emulate(block_sums)[2, 32, 0, 31 * 8](np.zeros(64, np.int64), np.zeros(2, np.int64))


@pytest.mark.parametrize(
    ("configuration", "kind", "message"),
    [
        ((0, 32), KernelError, "the grid is 0"),
        (((1, 65_536), 32), KernelError, "the grid is"),
        ((1, (32, 33)), KernelError, "1056 threads is over the limit of 1024"),
        ((1, 1, 0, 50_000), KernelError, "50000 bytes of shared memory"),
        ((np.int64(1), 1), TypeError, "Python ints"),
        (1, TypeError, r"kernel\[blocks, threads\]"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse(configuration, kind, message):
    with pytest.raises(kind, match=message):
        emulate(axpy)[configuration](2, np.ones(1), np.ones(1))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected a @cuda\.jit kernel"):
        emulate(print)
    with pytest.raises(TypeError, match="takes 3 arguments, not 1"):
        emulate(axpy)[1, 1](2)
    with pytest.raises(TypeError, match="argument 'x' is a list"):
        emulate(axpy)[1, 1](2, [1.0], np.ones(1))


@cuda.jit
def rarer_functions(x, out):
    i = cuda.grid(1)
    v, small = x[i], x[i] / (1 + x[i])
    out[0, i], out[1, i], out[2, i] = math.sin(v), math.cos(v), math.tan(v)
    out[3, i], out[4, i], out[5, i] = math.pow(v, small), math.lgamma(v), math.atan2(v, small)
    out[6, i], out[7, i], out[8, i] = math.asinh(v), math.log2(v), math.hypot(v, small)
    out[9, i], out[10, i], out[11, i] = math.erfc(small), math.fmod(v, 3), math.gamma(small)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_that_need_calls_tables_and_carries(dtype):
    x = np.geomspace(1e-3, 1e15, 64).astype(dtype)
    out = np.zeros((12, 64))
    emulate(rarer_functions)[2, 32](x, out)
    v = x.astype(float)
    small, special = v / (1 + v), scipy.special
    expected = [np.sin(v), np.cos(v), np.tan(v), v**small, special.gammaln(v), np.arctan2(v, small)]
    expected += [np.arcsinh(v), np.log2(v), np.hypot(v, small), special.erfc(small), np.fmod(v, 3)]
    assert_close(out, [*expected, special.gamma(small)], rtol=20 * np.finfo(dtype).eps)


@cuda.jit
def lane_sets(x, out):
    i = cuda.threadIdx.x
    out[0, i] = cuda.match_any_sync(FULL, x[i])
    out[1, i] = cuda.lanemask_lt()
    out[2, i] = cuda.brev(np.uint32(i))
    if i < 3:
        out[3, i] = cuda.activemask()


def test_sets_of_lanes():
    out = np.zeros((4, 32), np.uint32)
    emulate(lane_sets)[1, 32](np.arange(32) % 2, out)
    assert out[:, :4].tolist() == [
        [0x55555555, 0xAAAAAAAA] * 2,
        [0, 1, 3, 7],
        [0, 2**31, 2**30, 2**31 + 2**30],
        [7, 7, 7, 0],
    ]


@cuda.jit
def masks_of_two_arms(out):
    i = cuda.threadIdx.x
    if i % 2 == 0:
        out[i] = cuda.activemask()
    else:
        out[i] = cuda.activemask()


def test_each_arm_of_an_if_has_its_own_active_mask():
    out = np.zeros(32, np.uint32)
    emulate(masks_of_two_arms)[1, 32](out)
    assert out[:2].tolist() == [0x55555555, 0xAAAAAAAA]


@cuda.jit
def talkative():
    print("hello")


def test_each_thread_prints(capsys):
    emulate(talkative)[1, 2]()
    assert capsys.readouterr().out == "hello\nhello\n"
