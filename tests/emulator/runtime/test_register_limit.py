"""A block's limit of 65,536 registers."""

import re

import numpy as np
import pytest
from numba import cuda

from refnet.compiler.architectures import Resources, architecture
from refnet.compiler.cuda_cpp import nvrtc
from refnet.compiler.numba import linking, toolchain
from refnet.emulator import KernelError, emulate, load_cuda, load_ptx
from refnet.emulator.frontends import ptx_kernels
from refnet.emulator.runtime.launch import Options
from refnet.emulator.runtime.register_limit import check_registers

SM_80 = architecture("sm_80")
TOO_MANY = r"a block of 1024 threads with \d+ registers each .* over the limit of 65,536"


def assembler_that_says(registers, questions):
    def assemble(cc):
        questions.append(cc)
        if registers is None:
            raise RuntimeError("the PTX does not assemble")
        return Resources(registers, stack_bytes=0, shared_bytes=0)

    return assemble


# The largest blocks by cuda_occupancy.h. Without its rounding, 65 registers would allow 1008.
@pytest.mark.parametrize(
    ("registers", "most"),
    [(65, 896), (72, 896), (73, 768), (81, 640), (97, 512), (128, 512), (129, 384), (169, 256)],
)
def test_the_largest_block(registers, most):
    assembler = assembler_that_says(registers, [])
    check_registers(assembler, most, None, SM_80)
    with pytest.raises(KernelError, match=f"at most {most} threads"):
        check_registers(assembler, most + 1, None, SM_80)


def test_the_message_has_the_counts_and_the_remedies():
    counts = "900 threads with 65 registers each takes 73,728 registers as sm_80"
    with pytest.raises(KernelError, match=rf"{counts}.*__launch_bounds__\(900\).*max_registers=64"):
        check_registers(assembler_that_says(65, []), 900, None, SM_80)


@pytest.mark.parametrize("registers", [64, None])
def test_the_assembler_is_asked_only_if_it_matters_and_only_once(registers):
    questions = []
    assembler = assembler_that_says(registers, questions)
    check_registers(assembler, 256, None, SM_80)
    check_registers(assembler, 1024, 1024, SM_80)
    assert questions == []
    for threads, arch in [(257, "sm_80"), (1024, "sm_80"), (1024, "sm_90"), (512, "sm_90")]:
        check_registers(assembler, threads, None, architecture(arch))
    assert questions == [(8, 0), (9, 0)]


# All 80 sums are alive throughout the loop. With no rounds, the kernel adds up x[:80].
HUNGRY = """
__global__ void ATTRIBUTE hungry(const float* x, float* y, int rounds) {
    float sums[80], total = 0;
    for (int i = 0; i < 80; i++) sums[i] = x[i];
    for (int r = 0; r < rounds; r++)
        for (int i = 0; i < 80; i++) sums[i] = sums[i] * sums[(i + 1) % 80] + 1;
    for (int i = 0; i < 80; i++) total += sums[i];
    y[threadIdx.x] = total;
}
"""


def hungry(x, y, rounds):
    sums, total = cuda.local.array(80, np.float32), np.float32(0)
    for i in range(80):
        sums[i] = x[i]
    for _ in range(rounds):
        for i in range(80):
            sums[i] = sums[i] * sums[(i + 1) % 80] + np.float32(1)
    for i in range(80):
        total += sums[i]
    y[cuda.threadIdx.x] = total


def assert_runs(kernel, threads=1024):
    y = np.zeros(threads, np.float32)
    emulate(kernel)[1, threads](np.ones(80, np.float32), y, 0)
    assert (y == 80).all()


@pytest.fixture(scope="module")
def in_cpp():
    return load_cuda(HUNGRY, defines={"ATTRIBUTE": ""})


@pytest.mark.nvidia
def test_cuda_cpp_and_ptx_are_refused(in_cpp):
    for kernel in (in_cpp, load_ptx(in_cpp.ptx)):
        with pytest.raises(KernelError, match=f"kernel hungry: {TOO_MANY}"):
            assert_runs(kernel)
    assert_runs(in_cpp, threads=512)


# Each division may call its slow path, while all the quotients are alive.
DIVIDING = """
namespace numbers {
__global__ void other() {}
__global__ void divide(float* x, int rounds) {
    __shared__ float divisors[32];
    divisors[threadIdx.x % 32] = x[threadIdx.x % 32];
    __syncthreads();
    float quotients[16];
    for (int i = 0; i < 16; i++) quotients[i] = x[i];
    for (int r = 0; r < rounds; r++)
        for (int i = 0; i < 16; i++) quotients[i] /= divisors[r];
    for (int i = 0; i < 16; i++) x[i] = quotients[i];
}
}
"""


@pytest.mark.nvidia
def test_a_kernel_is_not_charged_the_registers_of_relocatable_code():
    """NVRTC assembles a whole program, as nvcc does, and its log has the count."""
    kernel = load_cuda(DIVIDING, "divide")
    options = ["-arch=sm_80", "--ptxas-options=-v", "--no-cache"]
    log = nvrtc.compile_source(DIVIDING.encode(), "k.cu", options, "ProgramLog").code.decode()
    expected = Resources(max(map(int, re.findall(r"Used (\d+) registers", log))), 0, 32 * 4)
    assert kernel._compiled.resources(SM_80.cc) == expected
    assert load_ptx(kernel.ptx, "divide")._compiled.resources(SM_80.cc) == expected
    assert linking.resources_in(linking._assemble([], [kernel.ptx], SM_80.cc, None)) > expected


@pytest.mark.nvidia
def test_an_unchecked_launch_is_not_refused(in_cpp):
    x, y = np.ones(80, np.float32), np.zeros(1024, np.float32)
    ptx_kernels.launch(in_cpp, Options(architecture(), checked=False), (1, 1024), x, y, 0)
    assert (y == 80).all()


@pytest.mark.nvidia
@pytest.mark.parametrize(
    ("attribute", "options"),
    [("__launch_bounds__(1024)", ""), ("__maxnreg__(64)", ""), ("", "--maxrregcount=64")],
)
def test_the_remedies_in_cuda_cpp(attribute, options):
    assert_runs(load_cuda(HUNGRY, defines={"ATTRIBUTE": attribute}, options=options))


@pytest.mark.nvidia
@pytest.mark.parametrize("version", ["", ".version 1.0", ".version 99.0"])
def test_ptx_of_any_version_is_refused(in_cpp, version):
    with pytest.raises(KernelError, match="too many resources"):
        assert_runs(load_ptx(re.sub(r"\.version .*", version, in_cpp.ptx)))


@pytest.mark.nvidia
def test_ptx_that_the_assembler_rejects_still_runs(in_cpp, capfd):
    assert_runs(load_ptx(in_cpp.ptx + '\n.file 9 "twice.cu"' * 2))
    assert capfd.readouterr() == ("", "")


@pytest.mark.nvidia
@pytest.mark.parametrize(
    "options", [{"max_registers": 64}, {"launch_bounds": 1024}, {"debug": True, "opt": False}]
)
def test_numba_options_with_which_it_is_not_refused(options):
    assert_runs(cuda.jit(**options)(hungry))


@pytest.mark.nvidia
def test_a_numba_kernel_is_compiled_and_assembled_once(tmp_path, monkeypatch):
    """Its checked variant, which the emulator runs, keeps the sums in memory and would fit."""
    calls = []

    def count(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or original(*args))

    def assert_refused():
        with pytest.raises(KernelError, match=TOO_MANY):
            assert_runs(cuda.jit(hungry))

    monkeypatch.setenv("REFNET_CACHE_DIR", str(tmp_path))
    count(toolchain, "specialize")
    count(linking, "resources")
    assert_refused()
    assert_refused()  # a new kernel of the same code, as another process would have
    assert calls == ["specialize", "resources"]

    (stored,) = tmp_path.glob("*.resources")
    stored.write_bytes(stored.read_bytes().partition(b"\n")[0] + b"\n8 0 0")
    assert_refused()  # A damaged count is not believed.
