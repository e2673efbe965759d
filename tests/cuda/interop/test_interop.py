"""Arrays to and from other libraries, by DLPack and by the CUDA Array Interface."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import refnet
from refnet.cuda import empty, empty_cache, executor, kernel_tools, to_device
from refnet.cuda.runtime import gpu_interop
from refnet.cuda.runtime.emulator_executor import EmulatorExecutor
from tests.cuda.runtime import fake_gpu
from tests.cuda.runtime.fake_gpu import VIEWS, GpuDlpack, GpuInterface
from tests.helpers import assert_close

cuda, launch = kernel_tools()


@pytest.fixture
def gpu(monkeypatch):
    return fake_gpu.install(monkeypatch)


def relu(x):
    return refnet.ReLU().on("cuda")(x)


class HostDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("protocol", "dtype"), [(GpuDlpack, "float16"), (GpuInterface, "int32")])
def test_any_layout_goes_in(view, protocol, dtype, gpu):
    x = VIEWS[view](np.arange(-4, 20).astype(dtype))
    if x.size == 0 and protocol is GpuInterface:
        gpu.device_of_pointers = 1  # an empty array is nowhere
    assert_close(relu(protocol(x)), np.maximum(x, 0))


@pytest.mark.parametrize("protocol", [GpuDlpack, GpuInterface])
def test_a_dense_array_is_not_copied(protocol, gpu, launches):
    relu(protocol(np.ones(8, np.float32)[None]))
    assert len(launches) == 1


def test_pytorchs_stream_is_waited_for(gpu):
    """Its interface is version 2, which has no stream. Only DLPack can tell it about ours."""
    tensor = GpuDlpack(np.ones(4, np.float32))
    tensor.__cuda_array_interface__ = tensor.array.__array_interface__ | {"version": 2}
    relu(tensor)
    assert tensor.streams == [1]


def test_an_interface_of_version_2_is_accepted(gpu):
    assert_close(relu(GpuInterface(np.float32([-1, 2]), version=2)), [0, 2])


@pytest.fixture
def waits(monkeypatch):
    """Each (producer's stream, consumer's stream) that cuda.core is asked to put in order."""
    seen, real = [], gpu_interop.StridedMemoryView

    def from_cuda_array_interface(holder, stream_ptr):
        seen.append((holder.__cuda_array_interface__["stream"], stream_ptr))
        view = real.from_cuda_array_interface(holder, stream_ptr=-1)
        fields = {name: getattr(view, name) for name in ("ptr", "shape", "strides", "dtype")}
        return SimpleNamespace(**fields, device_id=0, __dlpack__=lambda max_version: view)

    stub = SimpleNamespace(from_cuda_array_interface=from_cuda_array_interface)
    monkeypatch.setattr(gpu_interop, "StridedMemoryView", stub)
    return seen


def test_the_stream_in_an_interface_is_waited_for(gpu, waits):
    producer = GpuInterface(np.ones(4, np.float32), stream=0x5000)
    relu(producer)
    assert waits == [(0x5000, 1)]


@pytest.mark.parametrize("protocol", [GpuDlpack, GpuInterface])
@pytest.mark.parametrize("use", [relu, to_device])
@pytest.mark.parametrize("then", [np.asarray, lambda _: relu(GpuDlpack(np.ones(4, np.float32)))])
def test_an_array_lives_until_the_kernels_that_read_it_have_finished(protocol, use, then, gpu):
    x = np.ones(4, np.float32)
    y, alive = use(protocol(x)), weakref.ref(x)
    del x
    then(y)
    assert alive() is not None
    gpu.synchronize()
    then(y)
    assert alive() is None


def test_an_array_lives_as_long_as_a_cache_that_holds_it(gpu):
    x = np.ones(4, np.float32)
    (_, cache), alive = refnet.ReLU().on("cuda").forward(GpuDlpack(x)), weakref.ref(x)
    del x
    empty_cache()
    assert alive() is not None
    del cache
    empty_cache()
    assert alive() is None


@cuda.jit
def double(x):
    x[cuda.threadIdx.x] *= 2


USES = [relu, to_device, launch(double, emulated=True)[1, 1]]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GpuDlpack(np.ones(4), device=1), "is on GPU 1; expected GPU 0"),
        (lambda: GpuInterface(np.ones(4)), "is on GPU 3; expected GPU 0"),
        (lambda: GpuDlpack(np.ones(4, complex)), "has dtype complex128"),
        (lambda: GpuInterface(np.ones(4, ">f4")), "has dtype >f4"),
        (lambda: GpuInterface(np.ones(4), mask=object()), "cannot be shared .*mask"),
        (lambda: GpuInterface(np.ones(4), strides=(3,)), "cannot be shared"),
        (lambda: GpuDlpack(np.ones(4, ">f4")), "cannot be shared"),
    ],
)
def test_what_cannot_be_used_is_refused(use, make, message, gpu):
    gpu.device_of_pointers = 3
    with pytest.raises(
        TypeError, match=f"^(ReLU: x|to_device: the array|launch: an \\w+) {message}"
    ):
        use(make())


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("protocol", [GpuDlpack, GpuInterface])
def test_only_a_gpu_can_read_a_gpus_memory(use, protocol, monkeypatch):
    monkeypatch.setattr("refnet.cuda.interop.foreign.current_executor", EmulatorExecutor)
    with pytest.raises(TypeError, match=r"is in a GPU's memory; .* this is the emulator"):
        use(protocol(np.ones(4)))


def test_to_device_makes_a_copy(gpu):
    x = np.float32([1, 2])
    first = to_device(GpuDlpack(x))
    x[:] = 0
    second = to_device(first)
    launch(double, emulated=True)[1, 2](first)
    assert np.asarray(second).tolist() == [1, 2]


def test_a_users_kernel_writes_to_a_strided_gpu_array(gpu):
    x = np.float32([1, 2, 3, 4])
    launch(double, emulated=True)[1, 2](GpuDlpack(x[::-2]))
    assert x.tolist() == [1, 4, 3, 8]


@cuda.jit
def negate(y, x):
    y[cuda.threadIdx.x] = -x[cuda.threadIdx.x]


@pytest.mark.parametrize(
    ("y", "x"), [(np.s_[:], np.s_[:]), (np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])]
)
def test_an_emulated_kernel_may_write_to_memory_that_another_argument_spans(y, x, gpu):
    memory = np.float32([0, 0, 3, 4, 5, np.nan])
    expected = memory.copy()
    expected[y] = -expected[x]
    launch(negate, emulated=True)[1, len(memory[y])](GpuDlpack(memory[y]), GpuDlpack(memory[x]))
    np.testing.assert_array_equal(memory, expected)
    assert np.signbit(memory[:2]).tolist() == np.signbit(expected[:2]).tolist()


def test_a_host_array_that_cannot_be_shared_is_refused():
    x = HostDlpack(np.ones(2, ">f4"))
    for use in USES:
        with pytest.raises(
            TypeError, match=r"^(ReLU: x|to_device: the array|launch: an argument) "
        ):
            use(x)


def test_a_host_array_may_offer_only_dlpack(device):
    x = np.float32([-1, 2])
    assert_close(refnet.ReLU().on(device)(HostDlpack(x)), [0, 2])
    assert_close(to_device(HostDlpack(x)), x)


def test_a_users_kernel_writes_to_a_host_array_that_offers_dlpack():
    x = np.float32([-1, 2])
    launch(double)[1, 2](HostDlpack(x))
    assert x.tolist() == [-2, 4]


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_anywhere_numpy_takes_a_device_array(shape):
    host = np.ones(shape, np.float16)
    taken = np.from_dlpack(to_device(host), device="cpu")
    assert (taken.shape, taken.dtype, taken.tolist()) == (shape, host.dtype, host.tolist())


def test_anywhere_host_memory_is_shared_and_never_reused():
    array = empty(2, np.float32)
    launch(fill)[1, 2](array, 1)
    shared, copied = (np.from_dlpack(array, device="cpu", copy=copy) for copy in (None, True))
    launch(fill)[1, 2](array, 2)
    del array
    launch(fill)[1, 2](empty(2, np.float32), 3)
    empty_cache()
    assert (shared[0], copied[0]) == (1 if executor() == "gpu" else 2, 1)


@cuda.jit
def fill(x, value):
    x[cuda.threadIdx.x] = value


def test_a_gpus_array_goes_to_the_host_only_as_a_copy(gpu):
    array = to_device([1.0, 2.0])
    assert array.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(array, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(array, device="cpu", copy=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dl_device": (2, 1)}, r"cannot go to \(2, 1\)"),
        ({"dl_device": (1, 0), "stream": 1}, "expected None, since the host has none"),
        ({"stream": 0}, "the stream is 0"),
        ({"stream": -2}, "the stream is -2"),
    ],
)
def test_a_consumers_mistakes_are_named(options, message, gpu):
    with pytest.raises(BufferError, match=message):
        to_device([1.0]).__dlpack__(**options)


def test_a_consumers_stream_waits_for_ours(gpu, waits):
    for stream in (None, 2, 0x5000, -1):
        to_device([1.0]).__dlpack__(stream=stream)
    assert waits == [(1, 1), (1, 2), (1, 0x5000), (1, -1)]


def test_an_export_holds_the_array_or_a_copy(gpu, waits):
    array = to_device(np.float32([1, 2]))
    address, alive = array.__cuda_array_interface__["data"][0], weakref.ref(array)
    view, copy = array.__dlpack__(), array.__dlpack__(copy=True)
    del array
    assert view.ptr == address != copy.ptr
    assert alive() is not None


@pytest.mark.parametrize("export", [lambda a: a.__cuda_array_interface__, lambda a: a.__dlpack__()])
def test_an_exported_buffer_is_never_given_out_again(export, gpu, waits):
    array = empty((2, 2), np.float32)
    buffer = array._buffer
    export(array.reshape(4))
    del array
    assert empty(4, np.float32)._buffer is not buffer


def test_the_interface_of_an_empty_array_has_no_address(gpu):
    interface = empty((0, 3), np.float32).__cuda_array_interface__
    assert (interface["shape"], interface["data"], interface["stream"]) == ((0, 3), (0, False), 1)
