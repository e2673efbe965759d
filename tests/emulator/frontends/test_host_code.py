"""`load_cuda` on sources that have host code too."""

import numpy as np
import pytest

from refnet.compiler.cuda_cpp import nvcc
from refnet.emulator import KernelError, emulate, load_cuda
from refnet.emulator.frontends.host_code import without_host_code

PROGRAM = """\
#include <stdexcept>
#include "beside.h"
namespace {
__constant__ float offset;
template <typename T, int N>
static __global__ void fill(T* x, Count n) {
    if (threadIdx.x < n) x[threadIdx.x] = N * SCALE + offset;
}
}
int main() { fill<int, 1><<<1, 1>>>(nullptr, 0); throw std::runtime_error("on the host"); }
"""


@pytest.mark.nvcc
@pytest.mark.thorough
def test_an_instantiation_that_the_program_never_launches(tmp_path):
    (tmp_path / "beside.h").write_text("typedef short Count;")
    (path := tmp_path / "a program.cu").write_text(PROGRAM)
    fill, x = load_cuda(path, "fill<float, 3>", defines={"SCALE": 2}), np.zeros(2, np.float32)
    fill.variable("offset", np.float32)[0] = 0.5
    emulate(fill)[1, 32](x, 2)
    assert x.tolist() == [6.5, 6.5]
    emulate(fill, arch="sm_90")[1, 32](x[1:], 1)  # This compiles it again, and keeps the offset.
    assert x.tolist() == [6.5, 6.5]
    with pytest.raises(TypeError, match="'x' is an array of float64"):
        emulate(fill)[1, 32](np.zeros(2), 2)
    with pytest.raises(KernelError, match=r"program\.cu:7 `if \(threadIdx.*element 2 of 'x'"):
        emulate(fill)[1, 32](x, 3)


WITH_LIBRARIES = """\
#include <cublas_absent.h>
#include <torch/absent.h>
static cublasHandle_t handle;
torch::Tensor run(torch::Tensor x) {
    return x;
}
void set_up() {
    cublasCreate(&handle);
}
__global__ void one(half* x) {
    x[threadIdx.x] = 1;
}
"""


@pytest.mark.nvcc
@pytest.mark.thorough
def test_libraries_that_only_the_host_uses():
    one, x = emulate(load_cuda(WITH_LIBRARIES)), np.zeros(2, np.float16)
    one[1, 2](x)
    assert x.tolist() == [1, 1]
    with pytest.raises(KernelError, match=r"line 11 `x\[threadIdx.x\] = 1;`"):
        one[1, 3](x)


@pytest.mark.nvcc
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "#include <curand_absent.h>\n__global__ void k() { curandState state; }",
            r"^[^\n]*its device code uses cuRAND; give [^\n]* include_dirs$",
        ),
        (
            "#include <cublas_absent.h>\n__device__ void f(int* x); void f(int* x) { *x = 1; }\n"
            "__global__ void k(int* x) { f(x); }",
            "(?s)error.*This was without cublas_absent.h",
        ),
        (
            "#include <stdexcept>\n__global__ void k() { oops; }",
            r'^[^\n]*\n<source \w+>\(2\): error: identifier "oops" is undefined\n.*\n *\^$',
        ),
    ],
)
def test_what_does_not_compile(source, message):
    with pytest.raises(ValueError, match=message):
        load_cuda(source)


@pytest.mark.nvidia
def test_without_nvcc(monkeypatch):
    monkeypatch.setattr(nvcc, "why_no_nvcc", lambda: "install nvcc")
    with pytest.raises(ValueError, match=r"iostream.*\ninstall nvcc$"):
        load_cuda("#include <iostream>\n__global__ void k() {}")
    with pytest.raises(ValueError, match="oops") as raised:
        load_cuda("__global__ void k() { oops; }")
    assert "nvcc" not in str(raised.value)


GUTTED = "{ throw 0; }"
# Preprocessed lines, and what is left of each if it changes.
LINES = [
    ('# 1 "/usr/include/own.h" 1 3', None),
    ("inline int own() { return cublas; }", None),
    ('# 2 "k.cu" 2', None),
    ("namespace a::b { using namespace torch;", "namespace a::b { "),
    ("typedef struct __attribute__((aligned(8))) { int x; } Aligned;", None),
    ("typedef struct { cublasHandle_t handle; } Context;", ""),
    ("template <class T> struct Child : decltype(parent(T())) { int y; };", None),
    ("constexpr int twice(int x) { return 2 * x; }", None),
    ("constexpr auto mode = CUBLAS_OP_N; const int n[] = {1, 2};", " const int n[] = {1, 2};"),
    ('const char* help = "cublas { ; ";', None),
    ("void say() { puts(\"}\"); putchar('}'); }", f"void say() {GUTTED}"),
    ("auto T::now() const -> int { return 1'000; }", f"auto T::now() const -> int {GUTTED}"),
    ('} extern "C" { int main() { say(); }', f'}} extern "C" {{ int main() {GUTTED}'),
    ("__attribute__((device)) int kept() { return 1; } }", None),
    ("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", ""),
    ('# 30 "k.cu"', None),
    ('    m.def("f", f); }', ""),
]  # fmt: skip


def test_what_is_cut_of_the_host_code():
    text = "".join(f"{line}\n" for line, _ in LINES)
    left = without_host_code(text, ["cublas_v2.h", "torch/extension.h"])
    assert left.splitlines() == [line if cut is None else cut for line, cut in LINES]
