"""A GPU's launches, through Numba's real dispatcher and device arrays, up to the CUDA driver."""

import contextlib
import inspect
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import devices

from refnet.compiler.notices import slow_to_compile
from refnet.compiler.numba import toolchain
from refnet.compiler.numba.gpu import configure
from refnet.cuda import DeviceArray, kernel_tools
from refnet.cuda.runtime import gpu_executor
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.runtime.launch import launch as launch_refnets
from refnet.cuda.tuned.device.layout import Layout
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.emulator import profile
from tests.cuda.runtime import fake_gpu
from tests.cuda.runtime.fake_gpu import VIEWS, GpuDlpack, GpuInterface

pytestmark = pytest.mark.filterwarnings("ignore:.*low occupancy")

_, launch = kernel_tools()


@pytest.fixture
def launched(monkeypatch):
    """The configuration and the parameters of each launch that reaches the CUDA driver."""
    seen, context = [], SimpleNamespace(device=SimpleNamespace(id=0, compute_capability=(7, 5)))
    fake_gpu.install(monkeypatch).from_cuda_array_interface = cuda.from_cuda_array_interface

    def record(stream, configuration, kernel, *parameters):
        assert int(stream.handle) == 0
        seen.append((configuration, [getattr(p, "value", p) for p in parameters]))

    for target, name, value in (
        (gpu_executor, "configure", configure),
        (devices._runtime, "ensure_context", contextlib.nullcontext),
        (devices._runtime, "get_or_create_context", lambda device: context),
        # With no driver, refnet has wrapped this so that kernels with signatures can be defined.
        (dispatcher.CUDADispatcher, "compile", inspect.unwrap(dispatcher.CUDADispatcher.compile)),
        (dispatcher._Kernel, "bind", lambda kernel: None),
        (codegen.CUDACodeLibrary, "get_cufunc", lambda library: SimpleNamespace(kernel=None)),
        (dispatcher, "LaunchConfig", SimpleNamespace),
        (dispatcher, "launch", record),
    ):
        monkeypatch.setattr(target, name, value)
    return seen


def parameters_of(x):
    """Numba passes an array as two unused pointers, and then these."""
    return [0, 0, x.size, x.itemsize, x.ctypes.data, *x.shape, *x.strides]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_refnets_own_launch(dtype, launched):
    x = np.ones(6, dtype)
    buffer = current_executor().interop.array_at(x.ctypes.data, x.shape, x.strides, x.dtype)
    array = DeviceArray(buffer, (2, 3))
    kernel = cuda.jit(lambda layout, x, no_scalars, flag, scalars: None)
    args = (Layout(*range(6)), array, (), True, (0.1,))
    launch_refnets(kernel, (3, 2), 64, *args, real=np.float32, shared_bytes=16)

    ((configuration, parameters),) = launched
    assert kernel.signatures[0][1] == toolchain.type_of(x)
    assert (configuration.grid, configuration.block) == ((3, 2, 1), (64, 1, 1))
    assert configuration.shmem_size == 16
    assert parameters == [*range(6), *parameters_of(x), True, float(np.float32(0.1))]


@cuda.jit
def nothing(x):
    pass


@pytest.mark.parametrize(
    "protocol", [GpuDlpack, GpuInterface, lambda x: GpuInterface(x, version=2)]
)
@pytest.mark.parametrize(
    "x",
    [
        *(view(np.zeros(24, np.float32)) for name, view in VIEWS.items() if name != "empty"),
        np.zeros(24, np.float32)[::8],  # a stride of 32 bytes, for elements of 32 bits
        np.zeros(4, bool)[::2],
    ],
)
def test_a_users_kernel_gets_another_librarys_array_with_its_strides(x, protocol, launched):
    types = []
    nothing[1, 1, 0, 0].pre_launch_callbacks[:] = [lambda k, _: types.extend(k.argument_types)]
    launch(nothing)[1, 1](protocol(x))

    assert launched[0][1] == parameters_of(x)
    # Numba ignores the strides of an array whose type says that it is contiguous.
    assert types[0].layout == ("C" if x.flags.c_contiguous else "F" if x.flags.fortran else "A")


def test_a_users_kernel_gets_an_empty_array(launched):
    launch(nothing)[1, 1](GpuDlpack(np.zeros((0, 3), np.float32)))
    assert launched[0][1][5:7] == [0, 3]


def test_a_users_launch_is_tried_again_for_lack_of_memory(launched, monkeypatch):
    record = dispatcher.launch

    def fail_once(*args):
        monkeypatch.setattr(dispatcher, "launch", record)
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(dispatcher, "launch", fail_once)
    launch(nothing)[1, 1](1)
    assert len(launched) == 1


def test_ctrl_c_waits_for_the_compilation_of_a_users_kernel(launched, monkeypatch):
    monkeypatch.setattr(dispatcher._Kernel, "bind", lambda _: signal.raise_signal(signal.SIGINT))
    kernel = cuda.jit(lambda: None)
    with pytest.raises(KeyboardInterrupt):
        launch(kernel)[1, 1]()
    assert kernel.signatures == [()]


def test_a_slow_kernel_is_announced_when_numba_first_compiles_it(launched, caplog):
    kernel = slow_to_compile("a test's kernel")(cuda.jit(lambda x: None))
    for x in (1, 1, True):
        launch_refnets(kernel, (1, 1), 1, x, real=np.float32)
    assert len(kernel.signatures) == 2
    assert caplog.text.count("compiling a test's kernel") == 1


@pytest.mark.parametrize(
    ("card", "emulated", "expected"),
    [((9, 0), "sm_80", [True, True]), ((9, 0), "sm_75", [True, False]), ((7, 5), "", [False] * 2)],
)
def test_tensor_cores_must_suit_the_card_and_in_a_profile_the_emulator(
    card, emulated, expected, launched, monkeypatch
):
    monkeypatch.setattr(current_executor(), "_capability", card)
    monkeypatch.setenv("REFNET_ARCH", emulated)
    on_the_card = has_tensor_cores(np.dtype("float16"))
    with profile():
        assert [on_the_card, has_tensor_cores(np.dtype("float16"))] == expected
