"""A program that installs the emulator itself, and builds modules from strings."""

import sys

import pytest
import torch

from refnet.emulator import KernelError, install

install()
from torch.utils.cpp_extension import load_inline  # noqa: E402

# torch::nn is in none of the abridged headers.
CPP = """
#include <torch/extension.h>
void launch(float* y, int threads);
torch::Tensor fill(torch::Tensor x, int threads, bool forgets_options) {
    TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
    auto y = forgets_options ? torch::zeros({2}) : torch::zeros({2}, x.options());
    launch(y.data_ptr<float>(), threads);
    return torch::nn::functional::relu(y) + torch::tensor({HALF, HALF}, x.options());
}
"""
CUDA = """
__global__ void fill(float* y) { y[threadIdx.x] = VALUE; }
void launch(float* y, int threads) { fill<<<1, threads>>>(y); }
"""


def build(value):
    return load_inline(
        "filling",
        CPP,
        CUDA.replace("VALUE", value),
        functions=["fill"],
        extra_cflags=["-O3 -Wall", "-DHALF=0.5f"],
        extra_cuda_cflags=["-Xcompiler", "-O3"],
        build_directory=sys.argv[1],
        verbose=True,
        no_implicit_headers=True,
    )


x = torch.zeros(1, device="cuda")
first, second = build("1"), build("2")
assert first.__name__ == "filling" and build("1") is first
assert first.fill(x, 2, False).tolist() == [1.5, 1.5]
assert second.fill(x, 2, False).tolist() == [2.5, 2.5]
assert first.fill(x, 2, False).is_cuda

with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
    first.fill(x.cpu(), 2, False)
with pytest.raises(KernelError, match=r"(?s)y\[threadIdx.x\] = 1;.*element 2 of 'y', which has 2"):
    first.fill(x, 3, False)
with pytest.raises(KernelError, match=r"(?s)y\[threadIdx.x\] = 2;.*'y', which is a host pointer"):
    second.fill(x, 2, True)
with pytest.raises(RuntimeError, match='identifier "undeclared" is undefined'):
    build("undeclared")

plain = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(plain, m) { m.attr("seven") = 7; }'
module = load_inline("plain", plain, build_directory=sys.argv[1], no_implicit_headers=True)
assert (module.seven, module.__file__) == (7, f"{sys.argv[1]}/plain.so")  # which PyTorch built
