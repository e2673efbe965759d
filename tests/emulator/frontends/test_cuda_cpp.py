"""Kernels in CUDA C++, against NumPy."""

import ctypes
from collections import namedtuple

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import refnet
from refnet.emulator import KernelError, device_array, emulate, load_cuda, profile
from tests.helpers import assert_close
from tests.peers.conftest import peer

pytestmark = pytest.mark.nvidia

REDUCE = """
template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS) reduce(const T* __restrict__ x, T* total, int n) {
    __shared__ T partial[THREADS / 32];
    T sum = 0;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < n; i += gridDim.x * THREADS) sum += x[i];
    for (int d = 16; d; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
#ifndef NO_BARRIER
    __syncthreads();
#endif
    if (threadIdx.x < THREADS / 32) atomicAdd(total, partial[threadIdx.x]);
}
namespace other { __global__ void fill(float* x, float value) { x[threadIdx.x] = value; } }
"""


@pytest.fixture(scope="module")
def reduce():
    return load_cuda(REDUCE, "reduce<float, 64>")


@pytest.mark.parametrize(("type_name", "dtype"), [("float", "f4"), ("double", "f8"), ("int", "i4")])
def test_a_template(type_name, dtype):
    x, total = np.arange(1000, dtype=dtype), np.zeros(1, dtype)
    emulate(load_cuda(REDUCE, f"reduce<{type_name}, 128>"))[3, 128](x, total, len(x))
    assert total[0] == 999 * 500


def test_faults_quote_the_source_and_name_its_arrays(reduce):
    x, total = np.ones(100, np.float32), np.zeros(1, np.float32)
    with pytest.raises(
        KernelError, match=r"line 6 `for \(int i.*element 100 of 'x', which has 100"
    ):
        emulate(reduce)[1, 64](x, total, 101)
    racy = load_cuda(REDUCE, "reduce<float, 64>", defines={"NO_BARRIER": None})
    message = r"line 12 `if .*element 1 of 'partial' in a race .* wrote it at line 8 `if"
    with pytest.raises(KernelError, match=message):
        emulate(racy)[1, 64](x, total, 100)


def test_the_profile(reduce):
    with profile() as p:
        emulate(reduce)[1, 64](np.ones(128, np.float32), np.zeros(1, np.float32), 128)
    assert (p.arrays["x"].bytes_read, p.arrays["x"].sectors_per_request) == (512, 4)
    assert (p.flops, p.tensor_core_flops) == (128 + 5 * 64, 0)
    assert "for (int i" in repr(p)
    _, launches, registers, stack, shared = p.resources().rows[0]
    assert (launches, stack, shared) == ("1", "0", "8")
    assert int(registers) > 0


def test_every_kind_of_array_is_changed_in_place():
    torch, fill = peer("torch"), emulate(load_cuda(REDUCE, "fill"))
    tensor = torch.zeros(5, requires_grad=True)
    fill[1, 3](tensor[2:], 7)
    assert tensor.tolist() == [0, 0, 7, 7, 7]
    if refnet.cuda.executor() == "emulator":
        array = refnet.cuda.empty(2, np.float32)
        fill[1, 2](array, 0.5)
        assert np.asarray(refnet.ReLU().on("cuda")(array)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ((np.ones(1, "f4"),), TypeError, r"takes 3 arguments, not 1: \(x, total, n\)"),
        ((np.ones(1), None, 1), TypeError, "'x' is an array of float64, .* pointer to float32"),
        ((np.ones(1, "i4"), None, 1), TypeError, "'x' is an array of int32"),
        ((np.ones(1, ">f4"), None, 1), TypeError, "'x' is big-endian"),
        (([1.0], None, 1), TypeError, "'x' is of type list; expected an array"),
        ((1, None, 1), TypeError, "'x' is of type int; expected an array"),
        ((None, None, 1.5), TypeError, "'n' is of type float; expected an integer"),
        ((None, None, np.ones(1, "i4")), TypeError, "'n' is of type ndarray"),
        ((None, None, 2**31), ValueError, "'n' is 2147483648; expected -2147483648 to 2147483647"),
        ((None, None, 1), KernelError, "reads address 0x0, through a null pointer"),
    ],
)
def test_wrong_arguments(reduce, args, kind, message):
    with pytest.raises(kind, match=message):
        emulate(reduce)[1, 64](*args)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("__global__ void k() {\n  oops = 1;\n}", "k", r"(?s)\(2\): error: ident.*oops = 1"),
        (REDUCE, "redcue", "no kernel `redcue`; the kernels are `reduce`, `other::fill`"),
        (REDUCE, None, "name the kernel; the kernels are `reduce`, `other::fill`"),
        (REDUCE, "reduce", "A template needs its arguments"),
        ("__device__ void f() {}", "f", "has no kernel"),
        ("kernels/add.cu", "add", "pass a file as a pathlib.Path"),
        ("__device__ int f(int n) { return n < 2 ? n : f(n - 1) * f(n - 2); }"
         "__global__ void k(int* x) { *x = f(*x); }", "k", "is recursive"),
        ("__global__ void k(int* x) { cudaGetDevice(x); }", "k", "cudaGetDevice"),
    ],
)  # fmt: skip
def test_what_cannot_be_loaded(source, name, message):
    with pytest.raises(ValueError, match=message):
        load_cuda(source, name)


def test_a_file_with_its_headers(tmp_path):
    (tmp_path / "more é").mkdir()
    (tmp_path / "more é/put.cuh").write_text("void put(float* p, float v) {\n  *p = v;\n}")
    (tmp_path / "beside.h").write_text("#include <cstdint>\nconst std::int32_t THREE = 3;")
    path = tmp_path / "k.cu"
    source = (
        "#include <cuda_runtime.h>\n#include <float.h>\n#include <math.h>\n#include <stdio.h>\n"
        '#include "beside.h"\n#include <put.cuh>\n'
        'extern "C" __global__ void k(float* x) { // größe\n'
        "  put(x + threadIdx.x, threadIdx.x ? -INFINITY : fminf(THREE * SCALE, FLT_MAX));\n}"
    )
    path.write_text(source, "utf-8-sig", newline="\r\n")
    kernel = emulate(load_cuda(path, include_dirs=[tmp_path / "more é"], defines={"SCALE": 0.5}))
    x = np.zeros(2, np.float32)
    kernel[1, 2](x)
    assert x.tolist() == [1.5, -np.inf]
    with pytest.raises(KernelError, match=r"put.cuh:2 `\*p = v;`, called from .*k.cu:8 `put\(x"):
        kernel[1, 3](x)


def test_a_kernel_in_a_namespace_and_an_overload():
    x = np.zeros(1, np.int32)
    emulate(load_cuda("namespace a { namespace { __global__ void k(int* x) { *x = 1; } } }"))[1, 1](
        x
    )
    source = "__global__ void k(int* x) { *x += 2; } __global__ void k(float* x) { *x += 4; }"
    emulate(load_cuda(source, "(void (*)(int*)) k"))[1, 1](x)
    emulate(load_cuda(source, "k(int*)"))[1, 1](x)
    assert x[0] == 5


def test_macros_with_the_names_that_people_use():
    source = "__global__ void k(T* x) { *x = N + FLAG; assert(false); }"
    x = np.zeros(1, np.float32)
    defines = {"T": "float", "N": 16, "FLAG": True, "NDEBUG": None}
    emulate(load_cuda(source, defines=defines))[1, 1](x)
    assert x[0] == 17


HALVES = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <typename T, typename Pair>
__global__ void axpy(T a, const float4* x, T* y, T* sum) {
    float4 raw = x[threadIdx.x];
    Pair *in = reinterpret_cast<Pair*>(&raw), *out = reinterpret_cast<Pair*>(y) + 4 * threadIdx.x;
    for (int i = 0; i < 4; i++) out[i] = __hfma2(Pair(a, a), in[i], out[i]);
    atomicAdd(sum, a);
    atomicAdd(reinterpret_cast<Pair*>(sum) + 1, Pair(a, -a));
}
"""


@pytest.mark.parametrize(("name", "dtype"), [("__half", np.float16), ("__nv_bfloat16", bfloat16)])
def test_16_bit_types_and_their_vectors(name, dtype, rng):
    (x, y), total = rng.normal(size=(2, 64)).astype(dtype), np.zeros(4, dtype)
    expected = (1.5 * x.astype(float) + y.astype(float)).astype(dtype)
    emulate(load_cuda(HALVES, f"axpy<{name}, {name}2>"))[1, 8](1.5, x.view(np.uint8), y, total)
    assert y.tolist() == expected.tolist()
    assert total.tolist() == [12, 0, 12, -12]


STRUCTS = """
struct View { float* data; short stride; };
struct Terms { char which; double values[3]; };
enum class Sign : char { plus = 1, minus = -1 };
__device__ __noinline__ Terms doubled(Terms terms) { terms.values[terms.which] *= 2; return terms; }
__global__ void put(View view, Terms terms, Sign sign, bool twice) {
    if (twice) terms = doubled(terms);
    view.data[threadIdx.x * view.stride] = int(sign) * terms.values[threadIdx.x];
}
"""


class Terms(ctypes.Structure):
    _fields_ = (("which", ctypes.c_byte), ("values", ctypes.c_double * 3))


def test_structs_by_value():
    put = emulate(load_cuda(STRUCTS))[1, 3]
    record = np.array((1, [1, 2, 3]), np.dtype([("which", "i1"), ("values", "f8", 3)], align=True))
    for terms in (
        record,
        record[()],
        Terms(1, (1, 2, 3)),
        (np.int8(1), tuple(np.float64([1, 2, 3]))),
    ):
        x = np.zeros(5, np.float32)
        put((x, np.int16(2)), terms, -1, True)
        assert x.tolist() == [-1, 0, -4, 0, -3]

    on_device = device_array(3, np.float32)  # whose own address serves as a pointer
    put((np.uint64(on_device.ctypes.data), np.int16(1)), record, 1, False)
    assert on_device.tolist() == [1, 2, 3]
    with pytest.raises(KernelError, match=r"element 6 of 'view\.data'"):
        put(namedtuple("View", "data stride")(x, np.int16(3)), record, 1, False)
    with pytest.raises(TypeError, match=r"'view\.1' is of type int, which has no size in C"):
        put((x, 2), record, 1, False)
    with pytest.raises(TypeError, match="'terms' has 25 bytes, and the kernel's struct has 32"):
        put((x, np.int16(1)), record.astype([("which", "i1"), ("values", "f8", 3)]), 1, False)


def test_vectors_within_a_struct():
    source = "struct S { float a; MEMBERS; }; __global__ void k(S s, float* x) { *x = s.v.y; }"
    x, one, pair = np.zeros(1, np.float32), np.float32(1), tuple(np.float32([2, 3]))
    emulate(load_cuda(source, defines={"MEMBERS": "float2 v"}))[1, 1]((one, pair), x)
    assert x[0] == 3
    ambiguous = emulate(load_cuda(source, defines={"MEMBERS": "float2 v; double d"}))
    with pytest.raises(TypeError, match="depends on whether a nested tuple is a vector"):
        ambiguous[1, 1]((one, pair, np.float64(4)), x)


VARIABLES = r"""
__constant__ float weights[2] = {1, 2};
__device__ int calls;
__device__ const char* names[] = {"zero", "one"};
__global__ void talk(const long long* x) {
    int t = threadIdx.x;
    atomicAdd(&calls, 1);
    printf("%s: %lld %5.2f|%-3d|%u %#x %c %*d%%\n",
           names[t], x[t], weights[t], -t, -t, 255, 'a' + t, 3, t);
    assert(x[t] < 0);
}
"""


def test_variables_printf_and_assert(capsys):
    talk = load_cuda(VARIABLES)
    talk.variable("weights", np.float32)[1] = 0.125
    emulate(talk)[1, 2](np.array([-1, -(2**40)]))
    assert capsys.readouterr().out.splitlines() == [
        "zero: -1  1.00|0  |0 0xff a   0%",
        "one: -1099511627776  0.12|-1 |4294967295 0xff b   1%",
    ]
    message = r"line 10 `assert.*thread \(1, 0, 0\) fails the assertion `x\[t\] < 0`"
    with pytest.raises(KernelError, match=message):
        emulate(talk, arch="sm_90")[1, 2](np.array([-1, 1]))
    assert talk.variable("calls", np.int32).tolist() == [4]
    with pytest.raises(ValueError, match=r"no variable `call`; it uses .*`calls`"):
        talk.variable("call")


def test_the_architecture_decides_the_code_and_the_shared_memory():
    kernel = load_cuda("""__global__ void k(int* x, int last) {
        extern __shared__ int memory[];
        memory[last] = __CUDA_ARCH__; __syncthreads(); *x = memory[last];
    }""")
    x = np.zeros(1, np.int32)
    for arch, code, kilobytes in (("sm_75", 750, 64), (None, 800, 163), ("sm_90", 900, 227)):
        emulate(kernel, arch=arch)[1, 1, 0, 1024 * kilobytes](x, 256 * kilobytes - 1)
        assert x[0] == code
        with pytest.raises(KernelError, match=f"over the limit of {1024 * kilobytes}"):
            emulate(kernel, arch=arch)[1, 1, 0, 1024 * kilobytes + 4](x, 0)
    with pytest.raises(KernelError, match="out of bounds: element 4 of 'memory'"):
        emulate(kernel)[1, 1, 0, 16](x, 4)


GROUPS = """
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void groups(int* x, int* out, bool wait) {
    __shared__ alignas(16) int staged[128];
    auto grid = cg::this_grid();
    auto block = cg::this_thread_block();
    int i = grid.thread_rank(), n = grid.size();
    cg::memcpy_async(block, staged, x + blockIdx.x * 128, sizeof staged);
    cg::wait(block);
    int value = staged[block.thread_rank()];
    out[i] = cg::reduce(cg::tiled_partition<8>(block), value, cg::plus<int>());
    out[n + i] = cg::inclusive_scan(cg::tiled_partition<32>(block), value);
    out[2 * n + i] = cg::reduce(cg::tiled_partition<64>(block), value, cg::greater<int>());
    out[3 * n + i] = value % 3 ? -1 : cg::coalesced_threads().thread_rank();
    if (wait) grid.sync();
    out[4 * n + i] = out[n - 1 - i];
}
"""


def test_cooperative_groups(rng):
    x, out = rng.integers(0, 99, 384, np.int32), device_array((5, 384), np.int32)
    kernel = emulate(load_cuda(GROUPS))[3, 128]
    kernel(x, out, True)
    sums, chosen = x.reshape(-1, 8).sum(1).repeat(8), x.reshape(-1, 32) % 3 == 0
    scans, maxima = x.reshape(-1, 32).cumsum(1).ravel(), x.reshape(-1, 64).max(1).repeat(64)
    assert_close(out, [sums, scans, maxima, (chosen.cumsum(1) * chosen - 1).ravel(), sums[::-1]])
    with pytest.raises(KernelError, match=r"line 20 `out.* reads .* in a race"):
        kernel(x, out, False)


CUB = """
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
using Load = cub::BlockLoad<int, 96, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
using Store = cub::BlockStore<int, 96, 2, cub::BLOCK_STORE_TRANSPOSE>;
using Reduce = cub::BlockReduce<float, 96>;
using Raking = cub::BlockReduce<float, 96, cub::BLOCK_REDUCE_RAKING>;
using Scan = cub::BlockScan<int, 96>;
using Sort = cub::BlockRadixSort<int, 96, 2>;
using Histogram = cub::BlockHistogram<int, 96, 2, 64>;
__global__ void primitives(const int* x, int n, float* sums,
                           int* scanned, int* sorted, int* counts, bool wait) {
    __shared__ union {
        Load::TempStorage load; Store::TempStorage store; Reduce::TempStorage reduce;
        Raking::TempStorage raking; Scan::TempStorage scan; Sort::TempStorage sort;
        Histogram::TempStorage histogram;
    } temp;
    __shared__ int bins[64];
    int items[2], prefixes[2];
    Load(temp.load).Load(x, items, n, 63); __syncthreads();
    float some = Reduce(temp.reduce).Sum(float(items[0]), 41); __syncthreads();
    float more = Raking(temp.raking).Sum(float(items[0]), 70); __syncthreads();
    if (threadIdx.x == 0) sums[0] = some, sums[1] = more;
    Scan(temp.scan).InclusiveSum(items, prefixes); if (wait) __syncthreads();
    Store(temp.store).Store(scanned, prefixes, n); __syncthreads();
    Sort(temp.sort).Sort(items); __syncthreads();
    Store(temp.store).Store(sorted, items, n); __syncthreads();
    Histogram(temp.histogram).Histogram(items, bins); __syncthreads();
    if (threadIdx.x < 63) counts[threadIdx.x] = bins[threadIdx.x];
}
"""


@pytest.mark.thorough
def test_cubs_block_primitives(rng):
    x, sums = rng.integers(0, 63, 150, np.int32), device_array(2, np.float32)
    outputs = scanned, ordered, counts = [device_array(n, np.int32) for n in (150, 150, 63)]
    kernel = emulate(load_cuda(CUB))[1, 96]
    kernel(x, len(x), sums, *outputs, True)
    assert sums.tolist() == [x[::2][:41].sum(), x[::2][:70].sum()]
    assert_close([scanned, ordered], [x.cumsum(), np.sort(x)])
    assert_close(counts, np.bincount(x, minlength=63))
    with pytest.raises(KernelError, match=r"kernel primitives: line 29 `Store.*'temp' in a race"):
        kernel(x, len(x), sums, *outputs, False)


POSITION = [("position", "f4", 3), ("index", "i4")]
# For each type of pointer, the arrays that it takes, and those that it refuses.
POINTERS = {
    "float1*": (["f4"], ["f8"]),
    "float2*": (["f4", "c8", "f4,f4", "u1", "V8"], ["f8", "f2", "c16", "f8,f8", "i4", "i8"]),
    "float3*": (["f4", "f4,f4,f4"], ["f8"]),
    "const float4* __restrict__": (["f4", "c8", POSITION, "i1"], ["f8", "f2", bfloat16, "u4"]),
    "const volatile double2* const": (["f8", "c16"], ["f4", "c8"]),
    "double4*": (["f8"], ["f4"]),
    "half2*": (["f2", "u2", "i2", "u4"], ["f4", "f8", bfloat16, "i8"]),
    "const __nv_bfloat162*": ([bfloat16, "u2", "i4"], ["f2", "f4"]),
    "__nv_fp8_e4m3*": ([float8_e4m3fn, "u1"], [float8_e5m2, "f2"]),
    "__nv_fp8x4_e5m2*": ([float8_e5m2, "u1", "u4"], [float8_e4m3fn, "f4"]),
    "uchar4*": (["u1", "u4", "f4"], []),
    "short2*": (["i2", "u2", "u4"], ["i8", "f2"]),
    "int3*": (["i4", "u4"], ["i8", "f4"]),
    "int2*": (["i4", "f2"], ["i8"]),
    "const int4*": (["i4", "i1", "f2", bfloat16, "f4", "f8"], ["i8"]),
    "uint4*": (["u4", "i2", "f2", "f8", POSITION], ["i8", "u8"]),
    "ulonglong2*": (["i8", "f4"], []),
    "volatile float*": (["f4"], ["f8"]),
    "Row*": (["f4"], ["f8"]),
    "const Rows*": (["f4"], ["f8"]),
    "Own*": (["f4", "f8"], []),
    "const void*": (["f8"], []),
    "float**": (["u8"], []),
    "Function*": (["u8"], []),
}


@pytest.fixture(scope="module")
def takes_pointers():
    parameters = ", ".join(f"{pointer} p{i}" for i, pointer in enumerate(POINTERS))
    source = f"""
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    typedef float Row[4];
    typedef float Rows[2][4];
    typedef void Function(int);
    struct Own {{ float x, y; }};
    __global__ void kernel(int* launches, {parameters}) {{ ++*launches; }}
    """
    return emulate(load_cuda(source))[1, 1]


@pytest.mark.parametrize("pointer", POINTERS)
def test_the_arrays_that_a_pointer_takes(takes_pointers, pointer):
    launches = np.zeros(1, np.int32)

    def launch(dtype):
        arrays = [np.zeros(16, dtype) if own == pointer else None for own in POINTERS]
        takes_pointers(launches, *arrays)

    taken, refused = POINTERS[pointer]
    for dtype in taken:
        launch(dtype)
    for dtype in refused:
        with pytest.raises(TypeError, match=f"'p{list(POINTERS).index(pointer)}' is an array of"):
            launch(dtype)
    assert launches[0] == len(taken)


def test_the_error_for_a_vector_names_its_elements():
    kernel = load_cuda("__global__ void clear(float4* x) { *x = {}; }")
    with pytest.raises(TypeError, match=r"of float64, .* pointer to vectors of 4 float32"):
        emulate(kernel)[1, 1](np.ones(4))


def test_a_compilers_error_has_no_warnings_about_the_prelude():
    with pytest.raises(KernelError, match="oops") as raised:
        load_cuda("__global__ void k() { oops; }")
    assert "warning" not in str(raised.value)
