"""Long loops, large grids and large arrays: they finish, or are stopped, at a modest cost."""

import ctypes
import signal
import threading
import tracemalloc

import numpy as np
import pytest
from numba import cuda

from refnet.emulator import KernelError, emulate, load_ptx, profile
from refnet.emulator.runtime import launch
from refnet.emulator.runtime.host import Host


@cuda.jit
def count_to(x, end, syncs):
    total = 0.0
    while total != end:
        total += 2
        if syncs:
            cuda.syncthreads()
    x[cuda.grid(1)] = total


def test_a_loop_of_millions_of_steps_finishes_by_default():
    x = np.zeros(33)
    emulate(count_to)[1, 33](x, 6e6, False)
    assert (x == 6e6).all()


def test_the_limit_is_on_each_threads_own_instructions():
    kernel, x = emulate(count_to, max_instructions=5000)[9, 64], np.zeros(9 * 64)
    kernel(x, 100.0, False)
    with pytest.raises(KernelError, match="is still running after 5,000 instructions"):
        kernel(x, 101.0, False)


def test_an_endless_loop_on_a_large_grid_costs_about_one_warps_limit():
    with profile() as p, pytest.raises(KernelError, match="still running after 10,000,000"):
        emulate(count_to, max_instructions=10**7)[2**31 - 1, 256](np.zeros(1), 1.0, False)
    assert p.instructions < 1.1 * 10**7


def test_warps_that_barriers_hold_together_share_a_limit(monkeypatch):
    monkeypatch.setattr(launch, "MAX_INSTRUCTIONS", 10**6)
    with profile() as p, pytest.raises(KernelError, match="no thread has left its loop"):
        emulate(count_to, max_instructions=10**6)[1000, 1024](np.zeros(1), 1.0, True)
    assert p.instructions < 10 * 10**6


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
@pytest.mark.usefixtures("no_collector")
def test_ctrl_c_stops_a_launch_and_the_next_one_works():
    kernel, x = emulate(count_to)[1, 1], np.zeros(1)
    kernel(x, 2.0, False)
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        kernel(x, 1.0, False)
    kernel(x, 4.0, False)
    assert x[0] == 4


@cuda.jit
def touch(x):
    x[cuda.grid(1) * (len(x) // 32)] += 1


def test_memory_follows_what_a_launch_touches(monkeypatch):
    def count_allocations(host, function):
        run(host, function)
        link = host._launch.allocations
        while link:
            allocations.append(link := ctypes.c_uint64.from_address(link).value)

    emulate(touch)[1, 32](np.zeros(32, np.float32))
    x, run, allocations = np.zeros(2**28, np.float32), Host.run, []
    monkeypatch.setattr(Host, "run", count_allocations)
    tracemalloc.start()
    emulate(touch)[1, 32](x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x[:: 2**23].tolist() == [1] * 32
    assert peak < 10**6
    assert 32 < len(allocations) < 4 * 32  # a page, with its reads and its writes, for each thread


@pytest.fixture
def work(monkeypatch):
    """What each launch counts as it runs, which is about its instructions."""

    def count(host, function):
        run(host, function)
        counts.append(host._launch.work)

    run, counts = Host.run, []
    monkeypatch.setattr(Host, "run", count)
    return counts


LAST_BLOCK = """.entry k(.param .u64 parts_, .param .u64 count_) {
    .reg .b64 parts, count, at; .reg .b32 i, part, total; .reg .pred p;
    ld.param.u64 parts, [parts_]; ld.param.u64 count, [count_];
    mad.wide.u32 at, %ctaid.x, 4, parts; st.u32 [at], 1;
    membar.gl; atom.add.u32 i, [count], 1; membar.gl;
    setp.ne.u32 p, i + 1, %nctaid.x; @p ret;
    mov.u32 total, 0;
next:
    mad.wide.u32 at, i, 4, parts; ld.u32 part, [at]; add.u32 total, total, part;
    sub.u32 i, i, 1; setp.ge.s32 p, i, 0; @p bra next;
    st.u32 [count], total;
}"""


def test_the_work_of_a_last_block_reduction_is_about_linear_in_its_blocks(work):
    kernel = emulate(load_ptx(LAST_BLOCK))
    for blocks in (2000, 20_000):
        kernel[blocks, 1](np.zeros(blocks, np.int32), count := np.zeros(1, np.int32))
        assert count[0] == blocks
    assert work[1] < 13 * work[0]  # The depth of a vector clock adds a factor of log n.


TAKING_TURNS = """.entry k(.param .u64 count_) {
    .reg .b64 count; .reg .b32 i, ticket; .reg .pred p;
    ld.param.u64 count, [count_]; mov.u32 i, 0;
next:
    membar.gl; atom.add.u32 ticket, [count], 1;
    add.u32 i, i, 1; setp.lt.u32 p, i, 8; setp.ne.and.u32 p, ticket, -1, p; @p bra next;
}"""


def test_threads_that_all_hand_off_to_one_another_do_not_each_compare_whole_clocks(work):
    kernel = emulate(load_ptx(TAKING_TURNS))
    for threads in (128, 1024):
        kernel[1, threads](np.zeros(1, np.int32))
    assert work[1] < 32 * work[0]  # It would be 64 times as much.
