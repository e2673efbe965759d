"""C++ names and types for kernels in PTX. The symbols are as nvcc 13 writes them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from refnet.compiler.cuda_cpp import mangling
from refnet.emulator import emulate, load_ptx
from refnet.emulator.frontends.cpp_signatures import kernel_name

SOURCE = """\
namespace a::b {
template <typename T, unsigned N, bool B>
__global__ void __launch_bounds__(N)
reduce(const T* __restrict__ in, /* a comma, here */ size_t n) {}
}
__global__ void scale(float* x) {}
__global__ void scale(int* whole) {}
namespace { __global__ void hidden(float4* wide, __nv_bfloat16 factor) {} }
typedef double uint;
extern "C" __global__ void plain(const float rows[], uint* own, float value) {}
"""
# Each kernel's symbol, its line, and its parameters' types in PTX.
KERNELS = {
    "_ZN1a1b6reduceIfLj256ELb1EEEvPKT_m": (4, ".u64 p0", ".u64 p1"),
    "_ZN1a1b6reduceI6__halfLj32ELb0EEEvPKT_m": (4, ".u64 p0", ".u64 p1"),
    "_Z5scalePf": (6, ".u64 p0"),
    "_Z5scalePi": (7, ".u64 p0"),
    "_ZN12_GLOBAL__N_16hiddenEP6float413__nv_bfloat16": (8, ".u64 p0", ".align 2 .b8 p1[2]"),
    "plain": (10, ".u64 p0", ".u64 p1", ".b32 p2"),
}
# Two kernels store their last parameter through their first.
BODIES = {8: "ld.param.b16 h, [p1]; st.b16 [p], h;", 10: "ld.param.b32 w, [p2]; st.b32 [p], w;"}


@pytest.fixture
def ptx(tmp_path):
    (tmp_path / "k.cu").write_text(SOURCE)
    entries = [
        f".entry {symbol}({', '.join(f'.param {own}' for own in parameters)}) {{\n"
        f".reg .b64 p; .reg .b32 w; .reg .b16 h;\n.loc 1 {line} 0\n"
        f"ld.param.u64 p, [p0]; {BODIES.get(line, '')} }}\n"
        for symbol, (line, *parameters) in KERNELS.items()
    ]
    return "".join(entries) + f'.file 1 "{tmp_path}/k.cu"'


def test_the_ways_to_name_a_kernel(ptx):
    spellings = {
        "a::b::reduce<float, 256, true>(in, n)": [
            *("a::b::reduce<float, 256, true>", "::a::b::reduce<float,256u,1>"),
            *("b::reduce< float, 0x100U, true >", "_ZN1a1b6reduceIfLj256ELb1EEEvPKT_m"),
        ],
        "a::b::reduce<__half, 32, false>(in, n)": ["reduce<half, 32, false>"],
        "scale(whole)": ["scale(int *)", "scale(int32_t*)"],
        "hidden(wide, factor)": ["hidden"],
        "plain(rows, own, value)": ["plain"],
    }
    for signature, names in spellings.items():
        for name in names:
            assert f"<kernel {signature} for" in repr(load_ptx(ptx, name))
    with pytest.raises(ValueError, match=r"choose from `scale\(float\*\)`, `scale\(int\*\)`$"):
        load_ptx(ptx, "scale")
    with pytest.raises(ValueError, match=r"choose from `a::b::reduce<float, 256, true>`, `a::b"):
        load_ptx(ptx, "reduce")
    for name in ("duce<float, 256, true>", "reduce<float, 25, true>", "c::hidden", None):
        with pytest.raises(ValueError, match=r"the kernels are `a::b::reduce<.*`hidden`, `plain`"):
            load_ptx(ptx, name)


def test_a_wrong_array_is_refused_by_its_name(ptx):
    for name, args, message in [
        ("reduce<float, 256, true>", [np.ones(1), 1], "'in' is an array of float64.* to float32"),
        ("reduce<half, 32, false>", [np.ones(1, "f4"), 1], "'in' is an array of float32"),
        ("scale(int*)", [np.ones(1, "i8")], "'whole' is an array of int64"),
        ("hidden", [np.ones(4), 1], "'wide' is an array of float64.* vectors of 4 float32"),
        ("plain", [np.ones(1), None, 1], "'rows' is an array of float64"),
    ]:
        with pytest.raises(TypeError, match=message):
            emulate(load_ptx(ptx, name))[1, 1](*args)


def test_what_ptx_allows_besides(ptx):
    reduce = emulate(load_ptx(ptx, "reduce<float, 256, true>"))[1, 1]
    for pointer in (0, None, np.ones(4, "u1"), np.ones(1, "c8"), np.ones(1, "f4,i4")):
        reduce(pointer, -1)
    reduce(None, np.ones(1))  # A size_t may hold an address.

    hidden = emulate(load_ptx(ptx, "hidden"))[1, 1]
    for factor in (1.5, bfloat16(1.5), np.uint16(0x3FC0), (bfloat16(1.5),), b"\xc0\x3f"):
        x = np.zeros(8, bfloat16)
        hidden(x, factor)
        assert x[0] == 1.5

    # The source's own uint is a double, and the integer 2 is converted although PTX says .b32.
    x = np.zeros(1, np.float32)
    emulate(load_ptx(ptx, "plain"))[1, 1](x, np.ones(1), 2)
    assert x[0] == 2


def test_without_the_source_or_the_demangler(ptx, tmp_path, monkeypatch):
    (tmp_path / "k.cu").write_text("\n" * 20 + SOURCE)
    assert "plain(p0, p1, p2)" in repr(load_ptx(ptx, "plain"))
    (tmp_path / "k.cu").unlink()
    with pytest.raises(TypeError, match="'p0' is an array of float64"):
        emulate(load_ptx(ptx, "scale(float*)"))[1, 1](np.ones(1))

    monkeypatch.setattr(mangling, "_cpp_runtime", lambda: None)
    assert "hidden(p0, p1)" in repr(load_ptx(ptx, "hidden"))
    with pytest.raises(ValueError, match="choose from `_Z5scalePf`, `_Z5scalePi`"):
        load_ptx(ptx, "scale")


def test_a_symbol_whose_text_would_double_thirty_times():
    pairs = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRST")
    assert kernel_name(f"_Z1k1PIiiE{pairs}") == "k"
