"""What `emulate` takes of Numba's language, beyond plain arrays and arithmetic."""

import enum
from collections import namedtuple

import numpy as np
import pytest
from numba import cuda

import refnet
from refnet.compiler.numba import toolchain
from refnet.emulator import KernelError, emulate, profile


def test_a_signature_converts_numbers_and_refuses_other_arrays():
    @cuda.jit("int8(int8)", device=True)
    def twice(n):
        return 2 * n

    @cuda.jit("void(float64[:], float32, int8)")
    def store(out, a, n):
        out[0], out[1] = a, twice(n)

    out = np.zeros(2)
    emulate(store)[1, 1](out, 0.1, 100)
    assert out.tolist() == [float(np.float32(0.1)), 200 - 256]
    with pytest.raises(TypeError, match=r"store takes \(Array\(float64.*not \(Array\(int32"):
        emulate(store)[1, 1](np.zeros(2, np.int32), 0.1, 100)


# As text, since pytest would rewrite the assertion.
PICKY = """
def picky(x):
    i = cuda.grid(1)
    assert x[i] >= 0, "negative"
    if x[i] == 5:
        raise ValueError("five")
    x[i] = 12 // x[i]
"""


def test_exceptions_under_debug_are_raised_as_numba_raises_them():
    exec(PICKY, module := {"cuda": cuda, "__name__": __name__})
    picky = cuda.jit(debug=True, opt=False)(module["picky"])
    x = np.array([1, 2, 3, 4])
    emulate(picky)[2, 2](x)
    assert x.tolist() == [12, 6, 4, 3]
    with pytest.raises(AssertionError, match=r"tid=\[0, 0, 1\] ctaid=\[0, 0, 0\]: negative"):
        emulate(picky)[2, 2](np.array([1, -1, 1, 1]))
    with pytest.raises(ValueError, match=r"'picky', file .*, line 6, .*ctaid=\[0, 0, 1\]: five"):
        emulate(picky)[2, 2](np.array([1, 1, 5, 1]))
    with pytest.raises(ZeroDivisionError):
        emulate(picky)[2, 2](np.array([1, 1, 1, 0]))
    emulate(picky)[2, 2](x)  # and no exception is left over


def test_float16_arithmetic(rng):
    @cuda.jit
    def multiply(x, a):
        x[cuda.grid(1)] *= a

    x, a = rng.normal(size=64).astype(np.float16), np.float16(1.1)
    expected = x * a
    emulate(multiply)[2, 32](x, a)
    assert x.tolist() == expected.tolist()


def test_print(capfd):
    @cuda.jit
    def talk(a):
        print("thread", cuda.threadIdx.x, a, a > 0, (1, a), cuda.blockDim)

    emulate(talk)[1, 2](0.5)
    rest = "0.500000 True (1, 0.500000) (2, 1, 1)"
    assert capfd.readouterr().out == f"thread 0 {rest}\nthread 1 {rest}\n"


class Sign(enum.Enum):
    plus, minus = 1, -1


Pair = namedtuple("Pair", "array scale")


def test_every_kind_of_argument():
    @cuda.jit
    def gather(record, sign, pair, z, day, days, flag):
        record.total = sign.value * pair.array[0] * pair.scale + z.imag + flag
        days[0] = day

    records = np.zeros(2, np.dtype([("tag", "i1"), ("total", "f8")], align=True))
    days, day = np.zeros(1, "M8[D]"), np.datetime64("2001-02-03")
    pair = Pair(np.int16([3]), np.uint8(200))
    emulate(gather)[1, 1](records[1], Sign.minus, pair, np.complex64(2j), day, days, True)
    assert records.tolist() == [(0, 0), (0, -597)]
    assert days[0] == day


@cuda.jit
def increment(x):
    x[cuda.grid(1)] += 1


def test_refnets_own_device_arrays():
    x = refnet.cuda.to_device(np.float32([1, 2]))
    emulate(increment)[1, 2](x)
    assert np.asarray(x).tolist() == [2, 3]
    with pytest.raises(KernelError, match="nothing has written"):
        emulate(increment)[1, 2](refnet.cuda.empty(2, np.float32))


@pytest.mark.nvidia
def test_launch_bounds_that_no_block_can_have():
    with pytest.raises(KernelError, match="1024"):
        emulate(cuda.jit(launch_bounds=2048)(lambda: None))[1, 1]()


@pytest.mark.nvidia
@pytest.mark.thorough(suffix=["cu"])
@pytest.mark.parametrize("suffix", ["cu", "ptx"])
def test_a_linked_file(suffix, tmp_path, monkeypatch):
    (tmp_path / "factor.h").write_text("#define FACTOR 3")
    monkeypatch.setattr(cuda.config, "CUDA_NVRTC_EXTRA_SEARCH_PATHS", str(tmp_path))
    sources = {
        "cu": '#include <factor.h>\nextern "C" __device__ int triple(int x) { return FACTOR * x; }',
        "ptx": ".version 8.0\n.target sm_75\n.address_size 64\n"
        ".visible .func (.param .b32 y) triple(.param .b32 x) { .reg .b32 r;\n"
        "ld.param.b32 r, [x]; mul.lo.s32 r, r, 3; st.param.b32 [y], r; ret; }",
    }
    file = tmp_path / f"triple.{suffix}"
    file.write_text(sources[suffix])
    triple = cuda.declare_device("triple", "int32(int32)", link=str(file), abi="c")

    @cuda.jit
    def apply(x):
        x[0] = triple(x[0])

    x = np.int32([7])
    emulate(apply)[1, 1](x)
    assert x[0] == 21


@cuda.jit(device=True)
def element(a, i, j):
    return a[i, j]


@cuda.jit
def index(a, how, i, j, out):
    shared, local = cuda.shared.array((3, 4), np.int64), cuda.local.array((3, 4), np.int64)
    if how == 0:
        out[0] = element(a, i, j)
    elif how == 1:
        out[0] = a[i][j]
    elif how == 2:
        cuda.atomic.add(a, (i, j), 1)
    elif how == 3:
        shared[i, j] = 1
    elif how == 4:
        local[i, j] = 1
    else:
        out[0] = len(a[i, j:])


@pytest.mark.parametrize("how", range(5), ids=["device", "row", "atomic", "shared", "local"])
def test_an_index_that_leaves_its_row_but_not_its_array(how):
    a, out = np.arange(12).reshape(3, 4), np.zeros(1, np.int64)
    for j in (3, -4):
        emulate(index)[1, 1](a, how, 1, j, out)
    for j in (4, -5):
        with pytest.raises(KernelError, match=rf"test_numba_kernels.py:\d+.*index {j}\b.* 4"):
            emulate(index)[1, 1](a, how, 1, j, out)


def test_an_index_that_leaves_its_array_is_reported_as_the_access():
    a, out = np.arange(12).reshape(3, 4), np.ones(1, np.int64)
    with pytest.raises(KernelError, match="reads out of bounds: element 12 of 'a'"):
        emulate(index)[1, 1](a, 0, 2, 4, out)
    emulate(index)[1, 1](a, 5, 1, 4, out)  # a slice may start at the end
    assert out[0] == 0


def test_a_read_of_an_unwritten_local_array():
    @cuda.jit
    def total(x, n):
        sums = cuda.local.array(2, np.float64)
        sums[0] = 0
        if n == 2:
            sums[1] = 0
        x[0] += sums[0] + sums[1]

    emulate(total)[1, 1](np.ones(1), 2)
    with pytest.raises(KernelError, match=r"local array.*written"):
        emulate(total)[1, 1](np.ones(1), 1)


def test_a_gpu_and_the_profiler_get_the_code_without_checks():
    a, out = np.arange(12).reshape(3, 4), np.zeros(1, np.int64)
    emulate(index)[1, 1](a, 0, 1, 3, out)  # which compiles the device function once and for all
    signature = tuple(map(toolchain.type_of, (a, 0, 1, 4, out)))
    ptx = toolchain.compile_to_ptx(index, signature)
    assert "refnet_index_error" not in ptx
    assert ".local" not in ptx
    with profile():
        emulate(index)[1, 1](a, 0, 1, 4, out)
    assert out[0] == a[2, 0]
