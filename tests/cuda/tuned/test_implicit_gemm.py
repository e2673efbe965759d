"""The convolution's kernel. Small integers have exact sums, so it must equal NumPy exactly."""

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.emulator import profile
from tests.helpers import run

pytestmark = pytest.mark.thorough


def integers(layer, shape, dtype):
    rng = np.random.default_rng(0)
    layer = layer.astype(dtype)
    layer.load_params({name: rng.integers(-2, 3, p.shape) for name, p in layer.params.items()})
    return layer, rng.integers(-2, 3, shape), rng.integers(-2, 3, layer.output_shape(shape))


def assert_exact(layer, shape, dtype):
    layer, x, dy = integers(layer, shape, dtype)
    got, expected = (run(layer.on(device), x, dy=dy) for device in ("cuda", "cpu"))
    np.testing.assert_equal(got, expected)


def grids(launches):
    return [grid for kernel, (grid, *_), _ in launches if "implicit" in kernel.py_func.__module__]


def test_several_tiles_groups_and_phases(dtype, launches):
    assert_exact(refnet.Conv2d(6, 134, 3, (2, 1), 1, groups=2), (3, 6, 7, 6), dtype)
    assert [splits for _, splits in grids(launches)] == [1, 1, 1, 1]  # y, dweight and two of dx


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("layer", "shape", "splits"),
    [
        (refnet.Conv2d(2, 4, 2, groups=2), (3, 2, 18, 18), [1, 3, 1]),
        (refnet.Conv2d(2, 260, (1, 3), (2, 2)), (1, 2, 3, 5), [1, 1, 2, 2]),
    ],
    ids=["many pixels", "many filters"],
)
def test_a_gradients_long_sum_is_split(layer, shape, splits, dtype, launches):
    assert_exact(layer, shape, dtype)
    assert [grid[1] for grid in grids(launches)] == splits


def test_the_large_tile(launches, monkeypatch):
    monkeypatch.setattr("refnet.cuda.tuned.device.register_tiles.BUSY_BLOCKS", 1)
    with profile() as p:
        assert_exact(refnet.Conv2d(65, 130, (1, 2)), (2, 65, 5, 8), "float32")
    assert [tiles for tiles, _ in grids(launches)] == [2, 4, 1]
    assert p.bank_conflicts == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_work_and_the_memory_of_a_strided_layer(dtype, monkeypatch):
    layer, x, dy = integers(refnet.Conv2d(64, 64, 3, 2, 1, bias=False), (1, 64, 16, 16), dtype)
    layer, sizes, allocate = layer.on("cuda"), [], current_executor().allocate
    x, dy = (refnet.cuda.to_device(array.astype(layer.dtype)) for array in (x, dy))
    monkeypatch.setattr(
        current_executor(), "allocate", lambda n, kind: sizes.append(n) or allocate(n, kind)
    )
    with profile() as p:
        layer.backward(dy, layer.forward(x)[1])
    assert sizes == [dy.size, layer.params["weight"].size, x.size]
    assert {"a_shared", "b_shared"} <= p.arrays.keys()
    assert p.bank_conflicts == 0
    # dx costs what y does, so no tap is multiplied by the zeros between the outputs.
    useful = 3 * layer.flops(x.shape)
    assert useful <= p.flops < 1.02 * useful
    assert p.tensor_core_flops == useful * has_tensor_cores(as_dtype(dtype))


def test_sixteen_bits_without_tensor_cores(monkeypatch):
    monkeypatch.setattr("refnet.cuda.tuned.implicit_gemm.has_tensor_cores", lambda dtype: False)
    with profile() as p:
        assert_exact(refnet.Conv2d(3, 33, 2, bias=False), (1, 3, 4, 4), "float16")
    assert p.tensor_core_flops == 0
