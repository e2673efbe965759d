"""The tensor-core helpers, in a kernel of one warp that multiplies three matrices."""

from functools import cache

import numpy as np
import pytest

from refnet._util.dtypes import as_dtype
from refnet.cuda import to_device
from refnet.cuda.language import cuda, unrolled
from refnet.cuda.runtime.arrays import empty
from refnet.cuda.runtime.launch import launch
from refnet.cuda.tuned.device.accumulators import fill
from refnet.cuda.tuned.device.instructions import commit_copies, wait_for_copies
from refnet.cuda.tuned.device.tensor_cores import (
    fragment_shape,
    has_tensor_cores,
    load_fragment,
    mma_AB,
    mma_ABt,
    round_fragment,
    store_fragment,
)
from refnet.cuda.tuned.device.tiles import Matrix, copy_tile
from refnet.emulator import profile

pytestmark = pytest.mark.skipif(
    not has_tensor_cores(np.dtype("float16")), reason="this executor has no tensor cores"
)


@cache
def chain_kernel(width):
    """y = (q @ k.T) @ v, as in attention, for up to 16 rows of up to `width` columns."""
    tiles_shape, wide, square = (3, 16, width), fragment_shape(16, width), fragment_shape(16, 16)

    @cuda.jit
    def kernel(q, k, v, y, rows, cols):
        tiles = cuda.shared.array(tiles_shape, q.dtype, alignment=16)
        copy_tile(tiles[0], Matrix(q, 0, rows, cols), top=0, left=0, threads=32)
        copy_tile(tiles[1], Matrix(k, 0, rows, cols), top=0, left=0, threads=32)
        copy_tile(tiles[2], Matrix(v, 0, rows, cols), top=0, left=0, threads=32)
        commit_copies()
        wait_for_copies(0)
        cuda.syncthreads()

        my_q, my_y = cuda.local.array(wide, q.dtype), cuda.local.array(wide, np.float32)
        scores, rounded = cuda.local.array(square, np.float32), cuda.local.array(square, q.dtype)
        fill(scores, 0)
        fill(my_y, 0)
        load_fragment(my_q, tiles[0])
        mma_ABt(scores, my_q, tiles[1])
        round_fragment(rounded, scores)
        mma_AB(my_y, rounded, tiles[2])
        store_fragment(my_y, Matrix(y, 0, rows, cols))

    return kernel


@pytest.mark.thorough(dtype=["bfloat16"], width=[128])
@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_feeds_the_next_without_leaving_the_registers(dtype, width, rng):
    dtype = as_dtype(dtype)
    for rows, cols in [(16, width), (11, width - 8), (16, width - 2), (5, width - 3)]:
        # With whole numbers the float32 sums are exact, and the one rounding is that of the scores.
        q, k, v = rng.integers(-15, 16, (3, rows, cols)).astype(dtype)
        k[0] = q[0]
        scores = (q.astype(float) @ k.astype(float).T).astype(dtype)
        y = empty((rows, cols), np.float32)
        with profile() as p:
            arrays = map(to_device, (q, k, v))
            launch(chain_kernel(width), (1, 1), 32, *arrays, y, rows, cols, real=np.float32)
        np.testing.assert_array_equal(y, scores.astype(float) @ v.astype(float))
        assert p.bank_conflicts == 0
        assert p.tensor_core_flops == 2 * (2 * 16 * 16 * width)


def kernel_with_a_long_loop(loop):
    @cuda.jit
    def kernel(x, y):
        values = cuda.local.array(64, np.float32)
        for i in unrolled(64):
            values[i] = x[i]
        for i in loop(64):  # Python compiles a loop of over 255 instructions differently.
            a, b = values[(i + 1) % 64], values[(i + 7) % 64]
            a, b = a * x[i] + b * y[i], b * x[i + 1] - a * y[i + 1]
            a, b = a * x[i + 2] + b * y[i + 2], b * x[i + 3] - a * y[i + 3]
            a, b = a * x[i + 4] + b * y[i + 4], b * x[i + 5] - a * y[i + 5]
            a, b = a * x[i + 6] + b * y[i + 6], b * x[i + 7] - a * y[i + 7]
            values[i] = y[i] = a / b

    return kernel


@pytest.mark.thorough
def test_unrolling_keeps_an_array_in_registers_and_changes_no_result(rng):
    x, stacks, results = to_device(rng.normal(size=72).astype("f4")), [], []
    for loop in (range, unrolled):
        y = to_device(np.ones(72, np.float32))
        with profile() as p:
            launch(kernel_with_a_long_loop(loop), (1, 1), 1, x, y, real=np.float32)
        stacks.append(p.resources().rows[0][3])
        results.append(np.asarray(y))
    assert stacks == ["256", "0"]
    np.testing.assert_allclose(*results, rtol=1e-4)
