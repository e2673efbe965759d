"""LLVM's code makes the accesses that the source does, and what it cannot compile is refused."""

import numpy as np
import pytest
from numba import cuda

from refnet.compiler.availability import how_to_install
from refnet.emulator import emulate, load_cuda, load_ptx, profile

pytestmark = pytest.mark.base


def counts_of(kernel, *args):
    with profile() as p:
        emulate(kernel)[1, 32](*args)
    return p


def test_threads_that_part_inside_a_loop_meet_again_in_each_turn(rng):
    @cuda.jit
    def column_sums(x, y):
        t, total = cuda.threadIdx.x, 0.0
        for i in range(len(x)):
            value = x[i, t]
            if value < -1:
                continue
            for _ in range(t % 3):
                total += value % 0.5  # which branches on the sign
        y[t] = total

    x, y = rng.normal(size=(20, 32)), np.zeros(32)
    assert counts_of(column_sums, x, y).requests == 20 + 1
    np.testing.assert_allclose(y, np.arange(32) % 3 * (x % 0.5 * (x >= -1)).sum(axis=0))


def test_threads_with_loops_of_different_lengths_stay_in_step():
    @cuda.jit
    def triangle(x):
        t = cuda.threadIdx.x
        for i in range(t + 1):
            x[i, t] += 1

    assert counts_of(triangle, np.ones((32, 32))).requests == 2 * 32


def test_filling_an_array_takes_one_store_for_each_element():
    @cuda.jit
    def clear(x):
        for j in range(x.shape[1]):
            x[cuda.threadIdx.x, j] = 0

    assert counts_of(clear, np.ones((32, 9))).requests == 9


def test_a_chain_of_elif_reads_no_table():
    @cuda.jit
    def choose(x):
        t = cuda.threadIdx.x
        x[t] = 3 if t == 0 else 17 if t == 1 else 5 if t == 2 else 99 if t == 3 else 0

    x = np.zeros(32, np.int64)
    assert counts_of(choose, x).bytes_read == 0
    assert x[:5].tolist() == [3, 17, 5, 99, 0]


TRIPLE = """.version 8.0
.target sm_75
.address_size 64
.visible .func (.param .b32 status) triple(.param .b64 y, .param .b32 x) {
    .reg .b32 r; .reg .b64 a;
    ld.param.b32 r, [x]; ld.param.b64 a, [y]; mul.lo.s32 r, r, 3; st.b32 [a], r;
    st.param.b32 [status], 0;
}
"""


def calling_triple(file):
    triple = cuda.declare_device("triple", "int32(int32)")

    @cuda.jit(link=[str(file)])
    def kernel(x):
        x[0] = triple(x[0])

    return kernel


def test_a_linked_file_of_ptx_needs_no_compiler(tmp_path):
    (tmp_path / "triple.ptx").write_text(TRIPLE)
    x = np.int32([7])
    emulate(calling_triple(tmp_path / "triple.ptx"))[1, 1](x)
    assert x[0] == 21


@pytest.mark.parametrize(
    ("what", "make_kernel"),
    [
        ("load_cuda", lambda: load_cuda("__global__ void k(int* x) {}")),
        ("linking triple.cu to a kernel", lambda: calling_triple("triple.cu")),
        ("@cuda.jit(launch_bounds=...)", lambda: cuda.jit(launch_bounds=32)(lambda x: None)),
        ("reshape in a kernel", lambda: cuda.jit(lambda x: print(x.reshape(2, 2)[0, 0]))),
    ],
)
def test_what_needs_nvidias_compiler_is_refused_with_the_command(what, make_kernel):
    with pytest.raises(RuntimeError) as raised:
        emulate(make_kernel())[1, 1](np.zeros(4, np.int32))
    missing = "needs NVIDIA's compiler, which is not installed"
    assert str(raised.value) == f"{what} {missing}. {how_to_install()}"


def test_a_profile_leaves_out_the_registers():
    kernel = load_ptx(".version 8.0\n.target sm_75\n.address_size 64\n.entry k() { ret; }")
    table = counts_of(kernel).resources()
    assert table.rows == [("k", "1", "-", "-", "0")]
    assert how_to_install() in repr(table)
