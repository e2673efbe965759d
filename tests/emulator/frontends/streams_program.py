"""Streams in Numba. test_run.py runs this under `refnet run`, with numba_program.py."""

import sys

import numpy as np
import pytest
from numba import cuda

from refnet.emulator import KernelError, findings

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array used)")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it protects pages of memory")

N = 4096


@cuda.jit
def add(x, y):
    i = cuda.grid(1)
    if i < len(y):
        y[i] += x[i]


@cuda.jit
def count(y):
    cuda.atomic.add(y, 0, 1)


@pytest.fixture
def two():
    yield cuda.stream(), cuda.stream()
    cuda.synchronize()


@pytest.fixture
def x():
    return cuda.to_device(np.ones(N, np.float32))


@pytest.fixture
def y():
    return cuda.to_device(np.zeros(N, np.float32))


def test_two_streams_race(two, x, y):
    a, b = two
    add[N // 64, 64, a](x, y)
    with pytest.raises(KernelError, match=r"reads bytes 0 to 16383 of 'x' in a race .* wrote them"):
        add[N // 64, 64, b](y, cuda.to_device(np.zeros(N, np.float32), b))


def test_a_copy_races_with_a_kernel_that_only_reads(two, x, y):
    a, b = two
    add[1, 64, a](x, y)
    with pytest.raises(KernelError, match=r"a copy .* writes bytes 252 to 255 .* read them"):
        x[63:].copy_to_device(np.zeros(N - 63, np.float32), b)


def test_an_event_orders_only_what_came_before_it(two, x, y):
    (a, b), event = two, cuda.event()
    event.record(a)
    add[1, 64, a](x, y)
    event.wait(b)
    with findings() as found:
        for _ in range(3):
            add[1, 64, b](x, y)
    assert len(found) == 1


def with_an_event(a, b):
    (event := cuda.event()).record(a)
    event.wait(b)


def by_way_of_a_third_stream(a, b):
    with_an_event(a, third := cuda.stream())
    with_an_event(third, b)


def by_way_of_the_default_stream(a, b):
    count[1, 1](cuda.to_device(np.zeros(N, np.float32), b))


def by_way_of_the_host(a, b):
    a.synchronize()


@pytest.mark.parametrize(
    "order",
    [with_an_event, by_way_of_a_third_stream, by_way_of_the_default_stream, by_way_of_the_host],
)
def test_ordered_streams_do_not_race(order, two, x, y):
    a, b = two
    add[N // 64, 64, a](x, y)
    order(a, b)
    add[N // 64, 64, b](x, y)
    assert (y.copy_to_host() == 2).all()


def test_streams_may_share_reads_atomics_and_an_array_in_halves(two, x, y):
    for stream, half in zip(two, (y[: N // 2], y[N // 2 :]), strict=True):
        add[N // 64, 64, stream](x, half)
    cuda.synchronize()
    for stream in two:
        count[1, 32, stream](y)
    assert y.copy_to_host().tolist() == [65] + [1] * (N - 1)


@on_linux
@pytest.mark.parametrize("size", [1, 1500, N])
def test_the_host_reads_a_copy_too_early(size, two, x):
    (a, b), pinned = two, cuda.pinned_array(size, np.float32)
    x[:size].copy_to_host(pinned, a)
    b.synchronize()
    with pytest.raises(KernelError, match=r"`print\(pinned\[-1\]\)`: the host uses byte .*Synchr"):
        print(pinned[-1])
    x[:size].copy_to_host(pinned, a)
    a.synchronize()
    assert pinned.sum() == size


@on_linux
def test_the_host_may_read_the_source_of_a_copy_but_not_write_it(two, y):
    source = np.ones(N, np.float32)
    with cuda.pinned(source):
        y.copy_to_device(source, two[0])
        assert source.sum() == N
        with pytest.raises(KernelError, match=r"the host writes .* may still be reading it"):
            source.fill(2)
        y.copy_to_device(source, two[0])
        two[0].synchronize()
    source.fill(3)


@on_linux
@pytest.mark.parametrize("allocate", [cuda.managed_array, cuda.mapped_array])
def test_the_host_reads_a_kernels_result_too_early(allocate, two, x):
    y = allocate(N, np.float32)
    y[:] = 0
    add[N // 128, 64](x, y)
    assert y[N // 2] == 0  # The kernel leaves this half alone.
    with pytest.raises(KernelError, match="in a race with kernel add in the default stream"):
        y.sum()


@on_linux
def test_part_of_a_page_is_held_back_and_the_rest_stays_open(two, x, y, tmp_path):
    pinned = cuda.pinned_array(64, np.float32)
    np.full(32, 5, np.float32).tofile(path := tmp_path / "fives")
    x[:32].copy_to_host(pinned[:32], two[0])
    with path.open("rb", buffering=0) as file:
        file.readinto(pinned[32:])
    assert np.isnan(pinned[:32]).all()
    two[0].synchronize()
    assert pinned.tolist() == [1] * 32 + [5] * 32

    y[:32].copy_to_device(pinned[:32], two[0])
    pinned[3] = 7
    with pytest.raises(KernelError, match=r"the host has by now written byte 1[2-5] "):
        two[0].synchronize()


def test_an_event_is_timed_only_once_it_is_reached(x, y):
    start, end = cuda.event(), cuda.event()
    start.record()
    add[1, 64](x, y)
    end.record()
    with pytest.raises(Exception, match="NOT_READY"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_a_launch_that_copies_an_array_back_waits_for_it(x):
    y = cuda.pinned_array(N, np.float32)
    y[:] = 1
    add[N // 64, 64](x, y)
    assert y.sum() == 2 * N


def test_a_copy_to_pageable_memory_has_finished_when_it_returns(two, x):
    assert x.copy_to_host(stream=two[0]).sum() == N
