"""Launching Triton's kernels: their arguments, their decorators, and what goes wrong."""

import inspect
import runpy
import threading
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import refnet
from refnet.emulator import KernelError, device_array, emulate, profile
from tests.helpers import python
from tests.peers.conftest import peer

triton = peer("triton")
tl = peer("triton.language")


@triton.jit
def scale(x, y, n, factor=2.0, BLOCK: tl.constexpr = 128):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr = False):
    tl.static_assert(BLOCK > 16)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if IS_WHOLE else i < n
    tl.store(x + i, tl.load(x + i, mask=mask) + 1, mask=mask)


def covering(arguments):
    return (triton.cdiv(arguments["n"], arguments["BLOCK"]),)


def place(kernel, code):
    """The file and the line at which this code stands in the kernel."""
    lines, first = inspect.getsourcelines(kernel.fn)
    [number] = [n for n, line in enumerate(lines, first) if code in line]
    return f"{__file__}:{number}"


# Arguments


def test_arguments_by_position_by_name_and_by_default():
    x, y = np.arange(300, dtype=np.float32), np.zeros(300, np.float32)
    emulate(scale)[(3,)](x, y, 299)
    assert y.tolist() == [*range(0, 598, 2), 0]
    emulate(scale)[covering](y=y, x=x, BLOCK=64, n=np.int64(300), factor=np.float32(3), num_warps=2)
    assert y.tolist() == list(range(0, 900, 3))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.int8])
def test_arrays_of_other_types(dtype):
    x = np.arange(100).astype(dtype)
    emulate(increment)[(1,)](x, 99, BLOCK=128)
    assert x.tolist() == [*range(1, 100), 99]


def test_tensors_and_device_arrays_are_changed_in_place():
    torch = peer("torch")
    tensor = torch.arange(99, dtype=torch.bfloat16, requires_grad=True)
    on_device = refnet.cuda.to_device(np.zeros(99, np.float32))
    emulate(scale)[(1,)](tensor, on_device, 99)
    emulate(scale)[(1,)](on_device, tensor, 99, factor=-0.5)
    assert np.asarray(on_device).tolist() == list(range(0, 198, 2))
    assert tensor.tolist() == list(range(0, -99, -1))


def test_none_tuples_and_declared_types():
    @triton.jit
    def gather(
        out, absent, pair, big, flag, half: tl.float16, short: tl.bfloat16, wide: tl.float64
    ):
        tl.static_assert(absent is None)
        tl.store(out, tl.load(pair.array + pair.indices[0] + pair.indices[1]))
        tl.store(out + 1, big)
        tl.store(out + 2, flag)
        tl.store(out + 3, half)
        tl.store(out + 4, short)
        tl.store(out + 5, wide)

    out, pair = np.zeros(6), namedtuple("Pair", "array indices")(np.arange(10.0), (1, 6))
    emulate(gather)[(1,)](out, None, pair, -(2**40), True, 1.5, 1 + 3 / 256, 0.1)
    assert out.tolist() == [7, -(2**40), 1, 1.5, 1 + 2 / 256, 0.1]  # Triton truncates to bfloat16


def test_reinterpreted_tensors_and_tensor_descriptors():
    torch = peer("torch")
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def copy_corner(tiles, out):
        i = tl.arange(0, 8)
        tl.store(out + 8 * i[:, None] + i, tiles.load([0, 8]))

    x, bits = torch.arange(60.0).reshape(5, 12), torch.ones(8, 8, dtype=torch.int32)
    tiles = TensorDescriptor.from_tensor(x, [8, 8])
    emulate(copy_corner)[(1,)](tiles, triton.reinterpret(bits, tl.float32))
    assert torch.equal(bits.view(torch.float32), torch.nn.functional.pad(x[:, 8:], (0, 4, 0, 3)))


def test_a_grid_has_three_axes_and_may_be_empty():
    @triton.jit
    def count(visits):
        cell = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
        tl.atomic_add(visits + cell + tl.program_id(0), 1)

    visits = np.zeros(25, np.int32)
    emulate(count)[2, np.int64(3), 4](visits)
    emulate(count)[2, 0](visits)
    assert visits.tolist() == [1] * 24 + [0]


def test_it_specialises_as_a_real_launch_does():
    """A thread moves 16 bytes at once only if the pointer and n are known to be multiples of 16."""
    unaligned = np.frombuffer(bytearray(4 * 1024 + 4), np.float32, offset=4)
    assert unaligned.ctypes.data % 16  # on the host; as an allocation of its own, it is aligned

    def requests(x, n):
        with profile() as p:
            emulate(scale)[(1,)](x, np.zeros(512, np.float32), n, BLOCK=512)
        return p.arrays["x"].requests

    assert requests(unaligned, 512) == requests(unaligned[4:], 512) == 4
    assert requests(unaligned[1:], 512) == requests(unaligned, 511) == 16
    assert emulate(scale)[(1,)](unaligned, unaligned, 1).src.signature["n"] == "constexpr"


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((), {}, r"scale\(x, y, n, factor, BLOCK\): missing a required argument: 'n'"),
        ((1, 2, 3, 4), {}, "too many positional arguments"),
        ((), {"m": 4}, "unexpected keyword argument 'm'"),
        (([4],), {}, "argument 'n' is a list; expected an array, a number"),
        (((1, {}),), {}, r"argument 'n\[1\]' is a dict"),
        ((np.ones(1, np.complex64),), {}, "argument 'n' holds complex64, which Triton lacks"),
        ((4,), {"BLOCK": np.ones(1)}, "argument 'BLOCK' is an array, but is declared tl.constexpr"),
    ],
)
def test_wrong_arguments(args, keywords, message):
    x = np.zeros(4, np.float32)
    with pytest.raises(TypeError, match=message):
        emulate(scale)[(1,)](x, x, *args, **keywords)


@pytest.mark.parametrize("grid", [4, (), (1, 1, 1, 1), (1.5,), lambda arguments: 4])
def test_wrong_grids(grid):
    with pytest.raises(TypeError, match=r"the grid is .*; expected"):
        emulate(increment)[grid](np.zeros(99), 99, BLOCK=128)


def test_source_that_does_not_compile_shows_tritons_message():
    with pytest.raises(triton.CompilationError, match="arange's range must be a power of 2"):
        emulate(increment)[(1,)](np.zeros(99), 99, BLOCK=99)


# Autotuning and heuristics


def tuned(kernel, *blocks, **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    options["restore_value"] = ["x"]
    return triton.autotune(configs, key=["n"], **options)(kernel)


whole = triton.heuristics({"IS_WHOLE": lambda given: given["x"].size % 128 == 0})


@pytest.mark.parametrize(
    "nesting",
    [lambda: tuned(whole(increment), 16, 128, 64), lambda: whole(tuned(increment, 16, 128, 64))],
)
def test_the_first_config_that_compiles_is_taken(nesting):
    kernel = nesting()
    for n in (99, 256, 99):
        x = np.zeros(n)
        compiled = emulate(kernel)[covering](x, n)
        assert x.tolist() == [1] * n
        assert compiled.src.constants == {(2,): 128, (3,): n == 256}


def test_hooks_run_as_on_a_gpu():
    """Triton zeroes `reset_to_zero` when it has just tuned, and runs a config's hook each time."""
    x, seen = np.full(99, 5.0), []
    configs = [triton.Config({"BLOCK": block}, pre_hook=seen.append) for block in (128, 64)]
    kernel = triton.autotune(configs, key=["n"], reset_to_zero=["x"])(increment)
    for total in (1, 2):
        seen.clear()
        emulate(kernel)[covering](x, 99)
        assert x.tolist() == [total] * 99
    assert len(seen) == 1 and seen[0]["x"] is x


def test_a_later_real_launch_finds_no_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = tuned(triton.jit(increment.fn), 128, 64, cache_results=True)
    before = triton.runtime.driver._active
    emulate(kernel)[covering](np.zeros(99), 99)
    assert kernel.cache == {}
    assert list(kernel.fn.device_caches) == ["emulated sm_80"]
    assert triton.runtime.driver._active is before
    assert list(tmp_path.rglob("*.ptx")) and not list(tmp_path.rglob("*.autotune.json"))


def test_other_threads_keep_their_own_driver(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", "a real driver")
    seen = []

    def grid(arguments):
        thread = threading.Thread(target=lambda: seen.append(triton.runtime.driver.active))
        thread.start()
        thread.join()
        return (1,)

    emulate(increment)[grid](np.zeros(99), 99, BLOCK=128)
    assert seen == [triton.runtime.driver.active] == ["a real driver"]


@pytest.mark.thorough
def test_a_block_is_limited_to_a_gpus_registers():
    @triton.jit
    def keep_all(x, rounds, BLOCK: tl.constexpr):
        values = tl.load(x + tl.arange(0, BLOCK))
        for _ in range(rounds):
            values *= tl.sum(values)
        tl.store(x + tl.arange(0, BLOCK), values)

    with pytest.raises(KernelError, match=r"keep_all: .*registers.*65536"):
        emulate(keep_all)[(1,)](np.ones(2**16, np.float32), 0, 2**16, num_warps=32, maxnreg=200)


@pytest.mark.thorough
def test_shared_memory_is_limited_by_the_architecture():
    @triton.jit
    def square(x, y, n, BLOCK: tl.constexpr):
        """Both operands of a product are staged: for a BLOCK of 1,024, 128 KB in all."""
        i, k = tl.arange(0, 16), tl.arange(0, BLOCK)
        a, b = tl.load(x + k + 0 * i[:, None]), tl.load(x + k[:, None] + 0 * i)
        tl.store(y + 16 * i[:, None] + i, tl.dot(a, b + 1))

    x, y = np.ones(1024, np.float32), np.zeros((16, 16), np.float32)
    with pytest.raises(KernelError, match=r"square: on sm_86, .*shared memory.*131072.*101376"):
        emulate(square, arch="sm_86")[(1,)](x, y, 0, BLOCK=1024)
    kernel = tuned(square, 1024, 32)
    for arch, block in (("sm_86", 32), ("sm_80", 1024)):
        emulate(kernel, arch=arch)[(1,)](x, y, 0)
        assert kernel.best_config.kwargs == {"BLOCK": block}
        assert (y == 2 * block).all()


# The sanitizer, the profiler and printing


def test_a_stray_access_names_the_line_and_the_parameter():
    x = np.zeros(99, np.float32)
    with pytest.raises(KernelError, match="out of bounds: element 99 of 'y', which has 99") as info:
        emulate(scale)[(1,)](np.zeros(100, np.float32), x, 100)
    assert str(info.value).startswith(f"kernel scale: {place(scale, 'tl.store')}")


def test_races_and_unwritten_memory():
    @triton.jit
    def total(x, out):
        tl.store(out, tl.load(out) + tl.load(x + tl.program_id(0)))

    x = np.arange(1, 5, dtype=np.float32)
    with pytest.raises(KernelError, match="element 0 of 'out' in a race with block"):
        emulate(total)[(4,)](x, np.zeros(1, np.float32), num_warps=1)
    with pytest.raises(KernelError, match=r"element 0 of 'out'.* writ"):
        emulate(total)[(1,)](x, device_array(1, np.float32), num_warps=1)


@pytest.mark.parametrize("n", [16, 70, 128])
@pytest.mark.parametrize("barrier", [False, True])
def test_overwriting_what_another_warp_loads(n, barrier):
    """With 16 elements the other three warps only load replicas, and do nothing with them."""

    @triton.jit
    def divide_by_one_element(x, n, BLOCK: tl.constexpr, BARRIER: tl.constexpr):
        divisor, i = tl.load(x + 3), tl.arange(0, BLOCK)
        if BARRIER:
            tl.debug_barrier()
        tl.store(x + i, tl.load(x + i, mask=i < n) // divisor, mask=i < n)

    x = np.arange(n, dtype=np.int32)
    arguments = x, n, triton.next_power_of_2(n), barrier
    if n > 32 and not barrier:
        with pytest.raises(KernelError, match="writes element 3 of 'x' in a race"):
            emulate(divide_by_one_element)[(1,)](*arguments)
    else:
        emulate(divide_by_one_element)[(1,)](*arguments)
        assert x.tolist() == [i // 3 for i in range(n)]


def test_replicas_of_an_element_are_no_race():
    x = np.zeros(100)
    emulate(increment)[covering](x, 100, BLOCK=64, num_warps=8)
    assert x.tolist() == [1] * 100


def test_a_fault_in_a_helper_gives_the_call_too():
    @triton.jit
    def element(x, i):
        return tl.load(x + i)

    @triton.jit
    def last(x, n):
        tl.store(x, element(x, n))

    with pytest.raises(KernelError) as info:
        emulate(last)[(1,)](np.zeros(4), 4)
    assert place(element, "tl.load") in str(info.value)
    has_call = f"called from {place(last, 'tl.store')}" in str(info.value)
    assert has_call != triton.__version__.startswith("3.7.")  # whose PTX does not record calls


def test_a_copy_of_a_kernel_quotes_its_own_file(tmp_path):
    source = "import triton.language as tl, triton\n@triton.jit\ndef k(x):\n    tl.store(x + 9, 1)"
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
        with pytest.raises(KernelError, match=f"{name}:4"):
            emulate(runpy.run_path(str(tmp_path / name))["k"])[(1,)](np.zeros(1))


def test_an_endless_loop_is_stopped():
    @triton.jit
    def count(x):
        while tl.atomic_add(x, 1) >= 0:
            pass

    with pytest.raises(KernelError, match="500 instructions"):
        emulate(count, max_instructions=500)[(1,)](np.zeros(1, np.int32))


def test_print_and_assert(capsys):
    @triton.jit
    def check(x):
        value = tl.load(x + tl.arange(0, 32))
        tl.device_print("value", value)
        tl.device_assert(value < 31, "too large")

    x = np.arange(32, dtype=np.float32)
    emulate(check)[(1,)](x, num_warps=1)  # as on a GPU, assertions need debug=True
    assert "pid (0, 0, 0) idx ( 7) value: 7.000000\n" in capsys.readouterr().out
    with pytest.raises(KernelError, match=r"thread \(31, 0, 0\).*too large") as info:
        emulate(check)[(1,)](x, num_warps=1, debug=True)
    assert place(check, "device_assert") in str(info.value)


def test_the_profiler_counts_by_array_and_line():
    x, y = np.ones(1000, np.float32), np.ones(1000, np.float16)
    with profile() as p:
        compiled = emulate(scale)[covering](x, y, 1000)
    assert (p.launches, p.arrays["x"].bytes_read, p.arrays["y"].bytes_written) == (1, 4000, 2000)
    assert "tl.store(y + i" in repr(p)
    assert 4 <= compiled.n_regs <= 32
    assert p.resources((8, 0)).rows == [("test_triton.scale", "1", str(compiled.n_regs), "0", "0")]


# Whole programs

PROGRAM = """
import os, sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path, target=None):
        return None if name in {missing} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
{before_import}
import numpy as np, triton, triton.language as tl

@triton.jit
def double(x):
    i = tl.arange(0, 4)
    tl.store(x + i, 2 * tl.load(x + i))
"""
INTERPRET = "os.environ['TRITON_INTERPRET'] = '1'"


def run_program(tmp_path, code, missing=(), runner=(), before_import=""):
    script = tmp_path / "program.py"
    script.write_text(
        PROGRAM.format(missing=missing, before_import=before_import) + inspect.cleandoc(code)
    )
    return python(*runner, script)


@pytest.mark.thorough
def test_it_needs_neither_numba_nor_pytorch(tmp_path):
    code = """
        from refnet.emulator import emulate, profile
        x = np.arange(4)
        with profile() as p:
            emulate(double)[(1,)](x)
        print(x, p.bytes_written)
    """
    result = run_program(tmp_path, code, missing=("numba", "numba_cuda", "cuda", "torch"))
    assert result.stdout == "[0 2 4 6] 32\n", result.stderr


@pytest.mark.thorough
def test_interpreter_mode_is_refused(tmp_path):
    code = "from refnet.emulator import emulate; emulate(double)[(1,)](np.arange(4))"
    result = run_program(tmp_path, code, before_import=INTERPRET)
    assert "Start again without TRITON_INTERPRET=1" in result.stderr


@pytest.mark.thorough
def test_an_unchanged_program_runs_on_the_active_device(tmp_path):
    """It asks what Triton's tutorials ask of the device, and even for the interpreter."""
    peer("torch")
    code = """
        import torch
        from concurrent.futures import ThreadPoolExecutor
        driver = triton.runtime.driver.active
        device = driver.get_active_torch_device()
        x = torch.arange(4.0, device=device)
        double[(1,)](x)
        ThreadPoolExecutor().submit(double[(1,)], x).result()
        compiled = double.warmup(torch.float32, grid=(1,))
        compiled._init_handles()
        compiled[1, 1, 1](x)
        print(device, x.tolist(), driver.get_current_target().arch, compiled.n_regs > 0)
        print(driver.utils.get_device_properties(device.index)["max_shared_mem"])
        print(triton.testing.do_bench(lambda: double[(1,)](x), warmup=1, rep=1) > 0)
        double[(1,)](x[:3])
    """
    runner = ("-m", "refnet", "run", "--arch", "sm_86")
    result = run_program(tmp_path, code, ("numba", "numba_cuda"), runner, INTERPRET)
    assert result.stdout == "cuda:0 [0.0, 8.0, 16.0, 24.0] 86 True\n101376\nTrue\n", result.stderr
    assert result.returncode == 1
    assert "KernelError: kernel double" in result.stderr
    assert "out of bounds: element 3 of 'x'" in result.stderr
    assert "/refnet/" not in result.stderr  # the traceback is the program's own
