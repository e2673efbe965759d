import threading

import numpy as np
import pytest

from refnet.cuda import empty, empty_cache, to_device
from refnet.cuda.runtime import gpu_executor, pool
from refnet.cuda.runtime.arrays import DeviceArray
from refnet.cuda.runtime.choice import current_executor
from tests.cuda.runtime import fake_gpu

F4 = np.dtype("float32")


@pytest.fixture
def gpu(monkeypatch):
    gpu = fake_gpu.install(monkeypatch)
    gpu.capacity = 1000
    return gpu


def test_a_buffer_is_reused_only_when_every_view_is_gone():
    memory = pool.Pool(np.empty)
    buffer, handle = memory.allocate(6, F4)
    view = DeviceArray(buffer, (6,), handle).reshape(2, 3)
    del handle
    other = memory.allocate(6, F4)
    assert other[0] is not buffer
    del view
    assert memory.allocate(6, np.dtype("int32"))[0] is not buffer
    assert memory.allocate(6, F4)[0] is buffer


def test_idle_memory_is_given_up_beyond_a_limit(monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 100)
    memory = pool.Pool(np.empty)
    buffer = memory.allocate(26, F4)[0]
    memory.allocate(1, F4)
    assert memory.allocate(26, F4)[0] is not buffer


def test_no_two_threads_get_the_same_buffer():
    memory, held = pool.Pool(np.empty), []

    def work():
        for _ in range(500):
            memory.allocate(1, F4)
            held.append(memory.allocate(1, F4))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({id(buffer) for buffer, _ in held}) == 2000


@pytest.mark.parametrize(
    "make", [lambda n: empty(n, np.uint8), lambda n: to_device(np.ones(n, np.uint8))]
)
@pytest.mark.thorough
def test_idle_buffers_make_way_when_memory_runs_out(make, gpu):
    kept = to_device(np.uint8([1, 2, 3]))
    empty(300, np.uint8)
    cycle = [empty(301, np.uint8)]
    cycle.append(cycle)
    empty(302, np.uint8)
    del cycle
    assert make(997).size == 997
    with pytest.raises(Exception, match="CUDA_ERROR_OUT_OF_MEMORY"):
        make(998)
    assert np.asarray(kept).tolist() == [1, 2, 3]


def test_a_launch_is_tried_again_only_for_lack_of_memory(gpu, monkeypatch):
    tries = []

    def kernel(needs):
        tries.append(needs)
        gpu.device_array(needs, F4)

    monkeypatch.setattr(gpu_executor, "configure", lambda kernel, configuration: kernel)
    empty(200, F4)
    current_executor().launch(kernel, (), (100,))
    with pytest.raises(ValueError, match="negative"):
        current_executor().launch(kernel, (), (-1,))
    assert tries == [100, 100, -1]


def test_empty_cache_frees_all_but_what_is_in_use(gpu):
    kept = empty(10, np.uint8)
    empty(100, np.uint8)
    empty(200, np.uint8)
    to_device(np.ones(400, np.uint8))
    assert gpu.used == 710
    empty_cache()
    assert gpu.used == kept.size


def test_empty_cache_on_this_executor():
    kept = to_device([1, 2])
    empty_cache()
    assert np.asarray(kept).tolist() == [1, 2]
