"""PTX as people and other compilers write it, and as it arrives when it is damaged."""

import os
import random
import re

import numpy as np
import pytest

from refnet.emulator import KernelError, emulate, load_cuda, load_ptx

HANDWRITTEN = """/* Several kernels, and syntax
   that no compiler here writes. */
.version 7.8
.target sm_80, debug
.address_size 64
.const .f32 table[2][2] = {{1.5, -2e0}, {0f40400000, 4}};

.func (.reg .f32 out) twice(.reg .f32 in) { add.f32 in, in, in; mov.f32 out, in; ret; }

.visible .entry pick(.param .u64 .ptr .global .align 4 y, .param .f32 last)
.reqntid 3, 1
{
    .reg .u32 t; .reg .u64 p; .reg .f32 v, w; .reg .pred %p<2000000000>;
    cases: .branchtargets zero, one, two;
    mov.u32 t, %tid.x; ld.param.u64 p, [y]; mad.wide.u32 p, t, 04, p;
    brx.idx t, cases;
zero: ld.const.f32 v, [table]; bra done;
one:  ld.const.f32 v, [ table + 0x8 ]; bra done;
two:  ld.param.f32 v, [last];
done:
    { skip: } { bra skip; trap; skip: }  // each scope has labels of its own
    setp.ne.u32 %p1999999999, t, 0b1; mov.f32 w, 0.0;
    @%p1999999999 call (w), twice, (v);
    add.f32 v, v, w;
    st.global.f32 [p], v;
}

.entry _Z4idlev { ret; }
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_handwritten_ptx_from_a_file(newline, tmp_path):
    (tmp_path / "k.ptx").write_text(HANDWRITTEN + "\0", "utf-8-sig", newline=newline)
    y = np.zeros(3, np.float32)
    emulate(load_ptx(tmp_path / "k.ptx", "pick"))[1, 3](y, 10)
    assert y.tolist() == [4.5, 3, 30]


def test_a_fault_quotes_the_ptx():
    pick = emulate(load_ptx(HANDWRITTEN, "pick"))
    with pytest.raises(KernelError, match=r"line 25 `st\.global\.f32 \[p\], v;`.*element 2 of 'y'"):
        pick[1, 3](np.zeros(2, np.float32), 0)
    with pytest.raises(KernelError, match=r"\.reqntid requires \(3, 1, 1\)"):
        pick[1, 2](np.zeros(2, np.float32), 0)
    with pytest.raises(TypeError, match="'last' is of type str; expected a number"):
        pick[1, 3](None, "1")


def test_the_choice_of_kernel():
    assert "idle()" in repr(load_ptx(HANDWRITTEN, "idle"))
    with pytest.raises(ValueError, match="name the kernel; the kernels are `pick`, `idle`"):
        load_ptx(HANDWRITTEN)
    with pytest.raises(ValueError, match="no kernel `twice`; the kernels are `pick`"):
        load_ptx(HANDWRITTEN, "twice")


def test_ptx_runs_on_its_target_or_later():
    kernel = load_ptx(HANDWRITTEN.replace("sm_80", "sm_90a"), "idle")
    emulate(kernel)[1, 1, 0, 200_000]()
    with pytest.raises(KernelError, match="compiled for sm_90, and so cannot run on sm_80"):
        emulate(kernel, arch="sm_80")[1, 1]()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("v, v, w;", "v, v, w", "line 24 of the PTX: .* is a ',' or ';' missing"),
        ("v, v, w;", "v, v;", "line 24 of the PTX"),
        ("v, v, w;", "v, v, u;", "line 24 of the PTX.*`u`"),
        ("add.f32 v,", "add.f32 u,", "line 24 of the PTX.*`u`, which is not a declared register"),
        ("add.f32 v,", "wgmma.fence.sync.aligned; add.f32 v,", "line 24 .*'wgmma.fence.sync.al"),
        ("add.f32 v,", "barrier.cluster.arrive; add.f32 v,", "line 24 .*'barrier.cluster.arrive'"),
        ("bra skip", "bra skipp", "line 21 of the PTX.*no label `skipp`"),
        ("v;\n}", "v;\n", "line 28 of the PTX: expected an instruction"),
        ("size 64", "size 32", "line 5 of the PTX: .*64-bit"),
        ("[2][2]", "[2][99999999999]", "line 6 of the PTX: `table` has 799,999,999,992 bytes"),
        ("[2][2]", "[3]", "line 6 of the PTX: `table` has more initial values"),
        (".reg .u32 t;", ".local .b8 t[4000000000];", "line 13 of the PTX: `t` has 4,000,"),
        ("ret; }\n\n.v", "call (out), twice, (in); }\n\n.v", "line 8 .*`twice` is recursive"),
        ("{ skip: }", "{" * 5000, "nested more than 100 deep"),
        (".version", "\x1b[2J.version", r"line 3 of the PTX: .*\\x1b\[2J"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_malformed_ptx(old, new, message):
    assert HANDWRITTEN.count(old) == 1
    with pytest.raises(ValueError, match=message):
        load_ptx(HANDWRITTEN.replace(old, new), "pick")


def test_limits_of_size():
    with pytest.raises(ValueError, match="over the limit of 16,777,216 characters"):
        load_ptx(" " * (2**24 + 1))
    functions = [f".func f{n} {{ call f{n + 1}; call f{n + 1}; }}" for n in range(40)]
    with pytest.raises(ValueError, match="over 500,000 statements"):
        load_ptx("".join(functions) + ".func f40 { } .entry k { call f0; }")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_an_ordinary_file_is_quoted(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    kernel = load_ptx(f'.file 1 "{tmp_path}/pipe"\n.entry k {{\n.loc 1 7 0\ntrap; }}')
    with pytest.raises(KernelError, match=r"line 4 `trap; }`, called from .*pipe:7"):
        emulate(kernel)[1, 1]()


FUZZED = r"""
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
__constant__ int table[4] = {1, 2, 3, 4};
__device__ __noinline__ float2 turn(float2 v) { return {v.y, __expf(v.x)}; }
__global__ void k(float* x, int* y, int n) {
    __shared__ float4 s[32];
    int t = threadIdx.x, mine[8];
    __pipeline_memcpy_async(s + t, x + 4 * t, 16); __pipeline_commit(); __pipeline_wait_prior(0);
    for (int i = 0; i < 8; i++) mine[(i + n) % 8] = table[i % 4];
    if (__syncthreads_or(t == n)) printf("%d %s\n", n, "text");
    float2 v = turn({s[31 - t].x, __shfl_xor_sync(~0u, s[t].y, 1)});
    unsigned a, b;
    asm("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
        : "=r"(a), "=r"(b) : "r"(unsigned(__cvta_generic_to_shared(s + t))));
    float c = 0, d = 0;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%4}, {%0,%1,%2,%3};"
        : "+f"(v.x), "+f"(v.y), "+f"(c), "+f"(d) : "r"(a), "r"(b));
    x[128 + t] = __half(v.x + c) + __half(v.y / n);
    if (t == 0) { while (atomicCAS(y, 0, 1)) {} __threadfence(); atomicExch(y, 0); }
    atomicAdd(y + 1, __reduce_add_sync(~0u, mine[t % 8]) + __ballot_sync(~0u, t > n));
}
"""  # noqa: E501
TOKEN = re.compile(r"[\w$%]+|\s+|.")
EXTREMES = [
    "0",
    "-1",
    "99999999999999999999999",
    "0fFFFFFFFF",
    "1e999",
    "{",
    "[",
    '"',
    "/*",
    "_",
    "é",
]


def mutated(tokens, chance):
    tokens = list(tokens)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, other = (chance.randrange(len(tokens)) for _ in range(2))
        alike = [token for token in tokens if token[:1] == tokens[at][:1]]
        stretch = "".join(tokens[other : other + 12])
        tokens[at] = chance.choice(
            ["", tokens[other], *chance.choices(alike, k=3), chance.choice(EXTREMES), stretch]
        )
    return "".join(tokens[: len(tokens) if chance.random() > 0.02 else at])


@pytest.mark.nvidia
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough(seed=[0])
def test_mutated_ptx_runs_or_is_refused_with_a_message(seed, capsys):
    def run(text, name, *args):
        emulate(load_ptx(text, name), max_instructions=3000)[1, 32 if name == "k" else 3](*args)

    compiled = re.sub(r"(?s)//.*?\n|\.section.*", "\n", load_cuda(FUZZED).ptx)
    chance, ran = random.Random(seed), 0
    for attempt in range(80):
        x = np.ones(160, np.float32)
        text, *rest = (compiled, "k", x, np.zeros(2, np.int32), 3)
        if attempt % 2:
            text, *rest = (HANDWRITTEN, "pick", x, 1)
        if attempt < 2:
            run(text, *rest)
        try:
            run(mutated(TOKEN.findall(text), chance), *rest)
            ran += 1
        except KernelError:
            pass
        except TypeError as error:
            assert re.match(r"argument '|\S+ takes \d+ arguments", str(error))
    assert 0 < ran < 80
