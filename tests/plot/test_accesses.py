import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from numba import cuda, float32

from refnet import plot
from refnet.emulator import KernelError, emulate, findings, profile
from refnet.emulator.errors import Race, RacingAccess


@cuda.jit
def double(x):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        x[i] *= 2


@cuda.jit
def reverse_without_a_barrier(x):
    tile = cuda.shared.array(64, float32)
    i = cuda.threadIdx.x
    tile[i] = x[i]
    x[i] = tile[63 - i]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def two_blocks_of_four():
    with profile(trace=True) as p:
        emulate(double)[2, 4](np.ones(24, np.float32))
    return p


def test_one_block_is_drawn_in_the_whole_array(two_blocks_of_four, ax):
    plot.memory_accesses(two_blocks_of_four, "x", width=8, block=1, ax=ax)
    assert ax.images[0].get_array().tolist() == [[None] * 4 + [0, 1, 2, 3]] * 3
    assert ax.get_title() == "A warp of block 1 reads x; sectors moved: 1"


@pytest.mark.parametrize(("block", "column"), [(None, 2), (1, 6)])
def test_one_thread_is_shaded_by_the_order_of_its_accesses(block, column, two_blocks_of_four, ax):
    plot.memory_accesses(two_blocks_of_four, "x", 8, "writes", ax, block=block, thread=2)
    cells = ax.images[0].get_array()
    assert (cells[:, column].tolist(), cells.count()) == ([0, 1, 2], 3)
    assert ax.get_title() == f"Thread 2 of block {block or 0} writes x; elements: 3"


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (
            {"block": 2},
            "block 2 never reads 'x'; the first block that does is 0, and the last is 1",
        ),
        ({"thread": 4}, "thread 4 never reads 'x'; .* the last is 3"),
        ({"thread": (1, 0)}, r"thread is \(1, 0\); expected one number"),
    ],
)
def test_a_choice_that_is_not_in_the_trace_is_named(choice, message, two_blocks_of_four, ax):
    with pytest.raises((TypeError, ValueError), match=message):
        plot.memory_accesses(two_blocks_of_four, "x", ax=ax, **choice)


def test_a_race_keeps_its_accesses_whether_raised_or_collected():
    launch = emulate(reverse_without_a_barrier)[1, 64]
    with pytest.raises(KernelError) as raised:
        launch(np.ones(64, np.float32))
    with findings() as found:
        launch(np.ones(64, np.float32))
    race = raised.value.race
    assert race == found[0].race == pickle.loads(pickle.dumps(raised.value)).race

    write, read = sorted((race.first, race.second), key=lambda access: access.line)
    line = reverse_without_a_barrier.py_func.__code__.co_firstlineno + 4
    assert race[:3] == ("tile", "shared", 64)
    assert write == ((0, 0, 0), (race.element, 0, 0), "writes", line, "tile[i] = x[i]")
    assert read == ((0, 0, 0), (63 - race.element, 0, 0), "reads", line + 1, "x[i] = tile[63 - i]")


@pytest.mark.parametrize(
    ("size", "element", "cell", "rows"),
    [(1, 0, (0, 0), [0]), (40, 35, (3, 1), [0, 1]), (10**9, 325, (5, 10), [8, 9, 10, 11, 12])],
)
def test_a_race_is_drawn_as_two_arrows_to_its_element(size, element, cell, rows, ax):
    error = KernelError("a race")
    first = RacingAccess((0, 0, 0), (1, 0, 0), "writes", 7, r"y[0] = 1  # $\oops$")
    second = RacingAccess((2, 0, 0), (3, 0, 0), "reads", None, "")
    error.race = Race("y", "global", size, element, first, second)
    plot.memory_accesses(error, ax=ax).figure.draw_without_rendering()

    above, below = ax.texts
    assert above.get_text().splitlines() == [
        "block (0, 0, 0), thread (1, 0, 0) writes it",
        r"line 7: y[0] = 1 # $\oops$",
    ]
    assert below.get_text() == "block (2, 0, 0), thread (3, 0, 0) reads it"
    assert tuple(np.mean([above.xy, below.xy], axis=0)) == cell
    assert (ax.get_yticks().tolist(), len(ax.patches)) == (rows, min(size, 160))
    with pytest.raises(ValueError, match="a race has its own array, blocks and threads"):
        plot.memory_accesses(error, block=0)
