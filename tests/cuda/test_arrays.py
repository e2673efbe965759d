import ctypes

import numpy as np
import pytest

import refnet
from refnet.cuda import executor, to_device
from refnet.cuda.runtime.drivers import driver
from refnet.cuda.runtime.launch import launch
from tests.helpers import assert_close


@pytest.mark.parametrize(
    "misuse",
    [lambda a: a + 1, lambda a: np.ones(2) * a, np.exp, lambda a: a[0], list, bool, float],
)
def test_a_device_array_allows_no_host_work(misuse):
    with pytest.raises(TypeError):
        misuse(to_device([1.0, 2.0]))


def test_a_device_array_is_a_copy_both_ways():
    host = np.arange(6.0)
    array = to_device(host).reshape(-1, 3)
    host[:] = np.asarray(array)[:] = 0
    assert np.asarray(array).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (array.shape, array.ndim, array.size) == ((2, 3), 2, 6)
    assert executor() in repr(array)
    assert hasattr(array, "__cuda_array_interface__") == (executor() == "gpu")
    with pytest.raises(ValueError, match="cannot reshape"):
        array.reshape(4)


def test_a_network_stays_on_the_device(monkeypatch):
    model = refnet.GatedResidualNetwork(4, 4, 8, 2).astype("float16").on("cuda")
    optimizer = refnet.Adam(model)
    monkeypatch.setattr(driver(), "download", None)
    y, cache = model.forward(to_device(np.int64([[1, 2, 3, 4]])), [[1, 2]], train=True)
    optimizer.step(model.backward(y, cache)[1])
    assert y.dtype == np.float16


def test_a_grid_beyond_cudas_limits_is_refused():
    with pytest.raises(ValueError, match=r"needs a grid of \(1, 65536\) blocks"):
        launch(None, (1, 65_536), 32, real=np.float32)


class Foreign:
    """A view of another library's array. Without a GPU, host memory stands in for the device's."""

    def __init__(self, base, view):
        self.memory = driver().upload(base)
        interface = "__cuda_array_interface__" if executor() == "gpu" else "__array_interface__"
        address = getattr(self.memory, interface)["data"][0] + view.ctypes.data - base.ctypes.data
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (address, False)}


@pytest.fixture
def borrowing(monkeypatch):
    def borrow(interface, owner):
        dtype = np.dtype(interface["typestr"])
        raw = ctypes.c_char * (interface["shape"][0] * dtype.itemsize)
        return np.frombuffer(raw.from_address(interface["data"][0]), dtype)

    if executor() != "gpu":
        monkeypatch.setattr(driver(), "borrow", borrow)


VIEWS = {
    "dense": lambda a: a.reshape(4, 6),
    "misaligned": lambda a: a[1:9],
    "transposed": lambda a: a.reshape(4, 6).T,
    "backwards": lambda a: a.reshape(4, 6)[::-1, ::-2],
    "broadcast": lambda a: np.broadcast_to(a[:3], (2, 3)),
    "scalar": lambda a: a[3:4].reshape(()),
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_arrays_of_other_libraries(view, dtype, borrowing):
    base = np.arange(-4, 20).astype(dtype)
    foreign = Foreign(base, VIEWS[view](base))
    assert_close(refnet.ReLU().on("cuda")(foreign), np.maximum(VIEWS[view](base), 0))


def test_a_dense_foreign_array_is_not_copied(borrowing, launches):
    base = np.ones(8, np.float32)
    refnet.ReLU().on("cuda")(Foreign(base, base))
    assert len(launches) == 1


def test_the_emulator_cannot_read_a_gpus_memory():
    from refnet.cuda.runtime.drivers import EmulatorDriver

    with pytest.raises(TypeError, match="is in a GPU's memory"):
        EmulatorDriver().borrow({}, None)
