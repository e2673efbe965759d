import numpy as np

from refnet.cuda.runtime import pool
from refnet.cuda.runtime.arrays import DeviceArray

F4 = np.dtype("float32")


def test_a_buffer_is_lent_again_only_when_every_view_is_gone():
    memory = pool.Pool(np.empty)
    buffer, loan = memory.lend(6, F4)
    view = DeviceArray(buffer, (6,), loan).reshape(2, 3)
    del loan
    other = memory.lend(6, F4)
    assert other[0] is not buffer
    del view
    assert memory.lend(6, np.dtype("int32"))[0] is not buffer
    assert memory.lend(6, F4)[0] is buffer


def test_idle_memory_is_given_up_beyond_a_limit(monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 100)
    memory = pool.Pool(np.empty)
    buffer = memory.lend(26, F4)[0]
    memory.lend(1, F4)
    assert memory.lend(26, F4)[0] is not buffer
