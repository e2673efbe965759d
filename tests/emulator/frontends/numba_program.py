"""Tests as a project writes them for a GPU. test_run.py runs them with `refnet run -m pytest`."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda, guvectorize, vectorize
from numba.cuda import random

pytestmark = pytest.mark.filterwarnings("ignore:Grid size", "ignore:Host array")
IS_BUILT_IN = cuda.implementation == "Built-in"
numba_cuda_only = pytest.mark.skipif(IS_BUILT_IN, reason="the built-in target lacks it")


@cuda.jit("float32(float32)", device=True)
def square(x):
    return x * x


@cuda.jit("void(float32[:], float32)")
def square_and_add(x, a):
    i = cuda.grid(1)
    if i < len(x):
        x[i] = square(x[i]) + a


def test_the_device_says_what_it_is():
    device = cuda.get_current_device()
    assert cuda.is_available()
    assert len(cuda.gpus) == 1
    assert "emulator" in str(device.name)  # The built-in target gives bytes.
    assert (device.compute_capability, device.WARP_SIZE) == ((8, 0), 32)
    assert cuda.detect()
    assert cuda.runtime.get_version() == cuda.cudadrv.driver.get_version() >= (12, 0)
    spelling = "MULTI_PROCESSOR" if IS_BUILT_IN else "MULTIPROCESSOR"
    assert getattr(device, f"MAX_THREADS_PER_{spelling}") == 1024


def test_a_numpy_array_is_copied_there_and_back():
    x = np.float32([1, 2, 3])
    square_and_add[1, 32](x, 1)
    assert x.tolist() == [2, 5, 10]
    square_and_add[1, 32](cuda.In(x), 1)
    assert x.tolist() == [2, 5, 10]


def test_device_arrays_are_apart_from_the_host_and_can_be_sliced():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    on_device = cuda.to_device(x)
    square_and_add.forall(2)(on_device[:, 2], 0.5)
    on_device[0, 0] = 7
    assert on_device.copy_to_host().tolist() == [[7, 1, 4.5], [3, 4, 25.5]]
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_array_is_assigned_to_a_row():
    on_device = cuda.to_device(np.zeros((2, 2)))
    on_device[1] = np.array([3.0, 4.0])
    assert on_device.copy_to_host().tolist() == [[0, 0], [3, 4]]


def test_streams_and_events():
    stream, start, end = cuda.stream(), cuda.event(), cuda.event()
    with stream.auto_synchronize():
        x = cuda.to_device(np.float32([3]), stream=stream)
        start.record(stream)
        square_and_add[1, 1, stream](x, 0)
        end.record(stream)
        result = x.copy_to_host(stream=stream)
    assert result.tolist() == [9]
    assert end.query()
    assert start.elapsed_time(end) == -end.elapsed_time(start) != 0
    with pytest.raises(TypeError, match="Stream"):
        square_and_add[1, 1, 1024](x, 0)  # bytes of shared memory, in the stream's place


@pytest.mark.parametrize("make", [cuda.pinned_array, cuda.mapped_array, cuda.managed_array])
def test_memory_that_the_host_shares(make):
    x = make(2, np.float32)
    x[:] = 3
    square_and_add[1, 2](x, 1)
    cuda.synchronize()
    assert x.tolist() == [10, 10]


def test_a_mapped_array_is_the_hosts_own_until_the_block_ends():
    x = np.float32([3])
    with cuda.mapped(x) as mapped:
        square_and_add[1, 1](mapped, 0)
        cuda.synchronize()
        assert x.tolist() == [9]


def test_unwritten_memory_is_followed_through_copies():
    x, y = cuda.device_array(3, np.float32), cuda.to_device(np.zeros(3, np.float32))
    x[:2].copy_to_device(np.int32([-1, -1]).view(np.float32))  # the very bits of unwritten memory
    y.copy_to_device(x)
    square_and_add[1, 2](y, 0)
    with pytest.raises(RuntimeError, match="element 2 of 'x', which nothing has written"):
        square_and_add[1, 3](y, 0)


def test_a_slice_has_its_own_bounds():
    @cuda.jit
    def overrun(x):
        x[len(x)] = 1

    with pytest.raises(RuntimeError, match="writes out of bounds: element 2 of 'x', which has 2"):
        overrun[1, 1](cuda.to_device(np.zeros(8))[:2])


def test_memory_runs_out_and_is_given_back():
    context = cuda.current_context()
    context.memory_manager.deallocations.clear()
    before = context.get_memory_info()
    x = cuda.device_array(1000, np.uint8)
    assert context.get_memory_info().free == before.free - 1000
    del x
    with pytest.raises(Exception, match="CUDA_ERROR_OUT_OF_MEMORY"):
        cuda.device_array(before.total + 1, np.uint8)
    assert context.get_memory_info().free >= before.free


def test_what_the_emulator_lacks_is_refused_by_name():
    with pytest.raises(Exception, match="does not have cuIpcGetMemHandle"):
        cuda.device_array(1).get_ipc_handle()


@numba_cuda_only
def test_a_pointer_and_a_captured_device_array():
    table = cuda.to_device(np.int32([10, 20]))

    @cuda.jit((cuda.types.CPointer(cuda.int32),))
    def look_up(x):
        x[cuda.grid(1)] = table[cuda.grid(1)]

    x = cuda.device_array(2, np.int32)
    table.copy_to_device(np.int32([30, 40]))
    look_up[1, 2](x.__cuda_array_interface__["data"][0])
    assert x.copy_to_host().tolist() == [30, 40]


def test_another_librarys_array_is_used_in_place():
    x = cuda.to_device(np.float32([1, 2]))
    foreign = SimpleNamespace(__cuda_array_interface__=x[1:].__cuda_array_interface__)
    square_and_add[1, 1](foreign, 0)
    assert x.copy_to_host().tolist() == [1, 4]


def test_another_thread():
    x = np.float32([4])
    ThreadPoolExecutor().submit(lambda: square_and_add[1, 1](x, 0)).result()
    assert x.tolist() == [16]


def test_refnet_still_says_that_it_is_emulated():
    import refnet
    from refnet.emulator import emulate

    assert refnet.cuda.executor() == "emulator"
    assert np.asarray(refnet.ReLU().on("cuda")([-1.0, 2.0])).tolist() == [0, 2]
    x = cuda.to_device(np.float32([5]))
    emulate(square_and_add)[1, 1](x, 0)
    assert x[0] == 25


def test_vectorize():
    @vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    assert add(np.float32([1, 2]), np.float32(10)).tolist() == [11, 12]


def test_guvectorize():
    @guvectorize(["void(int64[:], int64[:])"], "(n)->()", target="cuda")
    def row_sums(row, out):
        out[0] = 0
        for value in row:
            out[0] += value

    assert row_sums(np.arange(6).reshape(2, 3)).tolist() == [3, 12]


def test_reduce():
    assert cuda.reduce(lambda a, b: a + b)(np.arange(1000)) == 499_500


def test_random_numbers_are_those_that_numba_computes_on_the_cpu():
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = random.xoroshiro128p_uniform_float64(states, cuda.grid(1))

    states, out = random.create_xoroshiro128p_states(4, seed=1), np.zeros(4)
    on_host = states.copy_to_host()
    draw[1, 4](states, out)
    assert out.tolist() == [random.xoroshiro128p_uniform_float64(on_host, i) for i in range(4)]


def test_a_grid_sync():
    @cuda.jit("void(int64[:])")
    def reverse(x):
        i = cuda.grid(1)
        mine = x[i]
        cuda.cg.this_grid().sync()
        x[len(x) - 1 - i] = mine

    (overload,) = reverse.overloads.values()
    blocks = overload.max_cooperative_grid_blocks(128)
    x = np.arange(blocks * 128)
    reverse[blocks, 128](x)
    assert x.tolist() == list(reversed(range(len(x))))


@numba_cuda_only
def test_a_kernels_needs():
    @cuda.jit("void(float32[:])", launch_bounds=64)
    def staged(x):
        shared = cuda.shared.array(100, np.float32)
        shared[cuda.threadIdx.x] = x[cuda.threadIdx.x]
        cuda.syncthreads()
        x[cuda.threadIdx.x] = shared[1 - cuda.threadIdx.x]

    assert (staged.get_shared_mem_per_block(), staged.get_max_threads_per_block()) == (400, 64)


def test_a_kernel_can_be_inspected_and_pickled():
    (ptx,) = square_and_add.inspect_asm().values()
    assert ".target sm_80" in ptx
    assert square_and_add.get_max_threads_per_block() == 1024
    x = np.float32([1, 2])
    pickle.loads(pickle.dumps(square_and_add[1, 2]))(x, 1)
    assert x.tolist() == [2, 5]


@pytest.mark.skipif(not IS_BUILT_IN, reason="NVIDIA's compiler is installed")
def test_what_needs_nvidias_compiler_says_so():
    with pytest.raises(RuntimeError, match="registers and memory needs NVIDIA's compiler"):
        square_and_add.get_regs_per_thread()
    with pytest.raises(RuntimeError, match="compiling for a GPU needs NVIDIA's compiler"):
        cuda.compile_ptx(square.py_func, "float32(float32)", device=True)
    with pytest.raises(RuntimeError, match="compiling for a GPU needs NVIDIA's compiler"):
        square_and_add.inspect_sass()
    table = cuda.to_device(np.zeros(1))
    with pytest.raises(RuntimeError, match="without being given it needs NVIDIA's compiler"):
        cuda.jit("void()")(lambda: print(table[0]))


@numba_cuda_only
def test_arrays_that_a_kernel_allocates_are_counted(monkeypatch):
    from numba.cuda.memory_management import rtsys

    monkeypatch.setattr(cuda.config, "CUDA_ENABLE_NRT", True)
    monkeypatch.setattr(cuda.config, "CUDA_NRT_STATS", True)

    @cuda.jit
    def total(x):
        copy = x.copy()
        cuda.syncthreads()
        x[cuda.grid(1)] = copy.sum()

    x = np.arange(3)
    total[1, 3](x)
    assert x.tolist() == [3, 3, 3]
    assert tuple(rtsys.get_allocation_stats()) == (3, 3, 3, 3)


def test_a_child_process():
    program = "__import__('numba.cuda').cuda.get_current_device().name"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert "emulator" in str(pool.apply(eval, [program]))
