"""CUDA's mma.h, against NumPy."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from refnet.emulator import KernelError, emulate, load_cuda, load_ptx, profile

HEADERS = """
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
"""
KERNEL = """
constexpr int STRIDE = 48;

template <typename A_LAYOUT, typename B_LAYOUT>
__device__ void product(const T* a, const T* b, const Sum* c, Sum* d, layout_t layout) {
    fragment<matrix_a, M, N, K, Factor, A_LAYOUT> a_part;
    fragment<matrix_b, M, N, K, Factor, B_LAYOUT> b_part;
    fragment<accumulator, M, N, K, Sum> sum;
    load_matrix_sync(a_part, a, STRIDE);
    load_matrix_sync(b_part, b, STRIDE);
    load_matrix_sync(sum, c, STRIDE, layout);
    mma_sync(sum, a_part, b_part, sum);
    for (int i = 0; i < sum.num_elements; i++) sum.x[i] += sum.x[i];
    store_matrix_sync(d, sum, STRIDE, layout);
}

__global__ void products(const T* a, const T* b, const Sum* c, Sum* d) {
    int warp = threadIdx.x / 32;
    d += warp * STRIDE * STRIDE;
    if (warp == 0) product<row_major, row_major>(a, b, c, d, mem_row_major);
    if (warp == 1) product<row_major, col_major>(a, b, c, d, mem_col_major);
    if (warp == 2) product<col_major, row_major>(a, b, c, d, mem_row_major);
    if (warp == 3) product<col_major, col_major>(a, b, c, d, mem_col_major);
}
"""
DTYPES = {
    "half": np.float16,
    "__nv_bfloat16": bfloat16,
    "float": np.float32,
    "double": np.float64,
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "int": np.int32,
}
CASES = {
    f"{factor} {total} {shape}": (factor, total, shape)
    for factor, total, shapes in (
        *(
            (*types, [(16, 16, 16), (32, 8, 16), (8, 32, 16)])
            for types in (
                ("half", "float"),
                ("half", "half"),
                ("__nv_bfloat16", "float"),
                ("signed char", "int"),
                ("unsigned char", "int"),
            )
        ),
        ("float", "float", [(16, 16, 8)]),
        ("double", "double", [(8, 8, 4)]),
    )
    for shape in shapes
}


def load(factor, total, shape, **options):
    in_fragments = "precision::tf32" if factor == "float" else factor
    types = f"using T = {factor}; using Factor = {in_fragments}; using Sum = {total};"
    sizes = "constexpr int M = {}, N = {}, K = {};".format(*shape)
    return load_cuda(HEADERS + types + sizes + KERNEL, "products", **options)


@pytest.mark.nvidia
@pytest.mark.thorough(case=["half half (8, 32, 16)", "signed char int (32, 8, 16)"])
@pytest.mark.parametrize("case", CASES)
def test_every_type_shape_and_layout(case, rng):
    factor, total, (m, n, k) = CASES[case]
    a, b, c = rng.integers(0 if "unsigned" in factor else -5, 6, (3, 48, 48))
    d = np.zeros((4, 48, 48), DTYPES[total])
    inputs = a.astype(DTYPES[factor]), b.astype(DTYPES[factor]), c.astype(d.dtype)
    emulate(load(*CASES[case]))[1, 128](*inputs, d)

    layouts = itertools.product((a, a.T), ((b, c, np.asarray), (b.T, c.T, np.transpose)))
    for got, (left, (right, addend, as_stored)) in zip(d, layouts, strict=True):
        expected = np.zeros((48, 48))
        expected[:m, :n] = 2 * (left[:m, :k] @ right[:k, :n] + addend[:m, :n])
        assert_array_equal(got, as_stored(expected))


@pytest.mark.nvidia
def test_float16_runs_on_turing_with_the_checks_and_the_counts():
    kernel = emulate(load("half", "float", (16, 16, 16), arch="sm_75"))
    ones, c, d = np.ones((16, 48), "f2"), np.ones((16, 48), "f4"), np.zeros((16, 48), "f4")
    with profile() as p:
        kernel[1, 32](ones, ones, c, d)
    assert_array_equal(d[:, :16], 2 * 17)
    assert p.tensor_core_flops == 2 * 16**3

    with pytest.raises(KernelError, match=r"load_matrix_sync\(b_part.*out of bounds.*'b'"):
        kernel[1, 32](ones, ones[:15], c, d)
    with pytest.raises(KernelError, match="without all 32 lanes of its warp"):
        kernel[1, 16](ones, ones, c, d)


def ptx(body):
    return f""".version 8.0
        .target sm_80
        .visible .entry k(.param .u64 x) {{
            .reg .pred p; .reg .b32 r<8>; .reg .b64 pointer;
            .shared .align 32 .f32 tile[264];
            ld.param.u64 pointer, [x];
            {body};
        }}"""


def test_the_default_stride_a_guard_and_shared_memory():
    sums, common = "{r0, r1, r2, r3, r4, r5, r6, r7}", "sync.aligned.m32n8k16"
    body = f"""mov.u32 r0, %tid.x; setp.lt.u32 p, r0, 32;
        @p wmma.load.c.{common}.row.global.f32 {sums}, [pointer];
        @p wmma.store.d.{common}.col.shared.f32 [tile+32], {sums};
        mov.u32 r0, tile;
        @p wmma.load.c.{common}.row.shared.f32 {sums}, [r0+32];
        @p wmma.store.d.{common}.row.global.f32 [pointer], {sums}"""
    x = np.arange(256, dtype=np.float32)
    emulate(load_ptx(ptx(body)))[1, 64](x)
    assert_array_equal(x, np.arange(256).reshape(32, 8).T.ravel())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wmma.load.a.sync.aligned.row.m8n8k32.s4 {r0}, [pointer]", "does not know .*m8n8k32.s4"),
        ("wmma.load.a.sync.aligned.row.m16n16k16.f16 {r0}, [pointer]", "takes a vector of 8"),
        ("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {r0}", "takes 4 operands, not 1"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_line(body, message):
    with pytest.raises(KernelError, match=f"line 7 of the PTX.*{message}"):
        emulate(load_ptx(ptx(body)))[1, 32](np.zeros(256))
