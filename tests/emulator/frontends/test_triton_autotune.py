"""What `@triton.autotune` does to a kernel's results on a card: its trial runs, and its choice."""

from contextvars import copy_context

import ml_dtypes
import numpy as np
import pytest

from refnet.emulator import KernelError, device_array, emulate, findings, profile
from refnet.emulator.frontends import triton_kernels
from refnet.emulator.runtime.supervision import supervisor
from refnet.puzzles.attempts import Limits
from tests.helpers import python
from tests.peers.conftest import peer

triton = peer("triton")
tl = peer("triton.language")
TensorDescriptor = peer("triton.tools.tensor_descriptor").TensorDescriptor


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + i, mask=i < n, other=0)))


def covering(arguments):
    return (triton.cdiv(arguments["n"], arguments["BLOCK"]),)


def tuned(kernel, blocks=(32, 64), hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, num_warps=1, pre_hook=hook) for block in blocks]
    return triton.autotune(configs, key=["n"], **options)(kernel)


def floats(value, n=96):
    return np.full(n, value, np.float32)


@pytest.fixture
def runs(monkeypatch):
    """Has an entry for every launch, whether or not it counts."""
    seen, execute = [], triton_kernels.execute
    monkeypatch.setattr(triton_kernels, "execute", lambda *args: (seen.append(1), execute(*args)))
    return seen


# Trial runs


def test_a_kernel_that_accumulates_is_wrong_at_the_first_call_for_each_key():
    kernel = emulate(tuned(total))
    for _ in range(2):
        with pytest.raises(KernelError) as info:
            kernel[covering](floats(1), floats(0, 1), 96)
        for part in ("kernel total", "192.0 after 2 runs, and 96.0", "List 'out' in reset_to_zero"):
            assert part in str(info.value)
    for n, expected, count in ((96, 192, 1), (96, 96, 0), (80, 160, 1)):
        with findings() as found:
            kernel[covering](floats(1), out := floats(0, 1), n)
        assert (out[0], len(found)) == (expected, count)


def test_work_in_place_is_found_through_aliases_and_heuristics_however_slowly_it_drifts():
    outer, inner = triton.heuristics({"n": lambda _: 96}), triton.heuristics({})
    for kernel, step in ((outer(tuned(add)), 1), (outer(tuned(inner(add))), 2**-23)):
        with pytest.raises(KernelError, match=r"kernel add: .* left in 'x'.* restore_value"):
            emulate(kernel)[covering](x := floats(1), floats(step), x)


def zero(arguments, reset_only=False):
    arguments["out"][...] = 0


def zero_at_the_end(arguments, reset_only=False):
    if reset_only:
        zero(arguments)


def own_restore():
    saved = []

    def pre_hook(arguments, reset_only=False):
        if reset_only:
            arguments["out"][...] = saved.pop()
        else:
            saved.append(arguments["out"].copy())

    return pre_hook


@pytest.mark.parametrize("every_config", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reset_to_zero": ["out"]}, 96),
        ({"restore_value": ["out"]}, 101),
        ({"pre_hook": zero}, 96),
        ({"pre_hook": zero_at_the_end}, 96),
        ({"pre_hook": own_restore()}, 101),
        ({"post_hook": lambda arguments, exception: zero(arguments)}, 96),
        ({"hook": zero}, 96),
        ({"blocks": [32]}, 101),
    ],
)
def test_each_remedy_works(options, expected, every_config):
    kernel, out = tuned(total, **options), floats(5, 1)
    emulate(kernel, every_config=every_config)[covering](floats(1), out, 96)
    assert out[0] == expected


def test_a_hook_of_the_users_turns_reset_to_zero_off():
    kernel = tuned(total, reset_to_zero=["out"], pre_hook=lambda *_, **__: None)
    with pytest.raises(KernelError, match="Your hooks replace"):
        emulate(kernel)[covering](floats(1), floats(0, 1), 96)


def test_nan_and_unwritten_memory_are_no_fault_and_stay_unwritten(runs):
    x, out = floats(np.nan), device_array(112, np.float32)
    emulate(tuned(add))[covering](x, x, out, 96)
    assert len(runs) == 1  # It reads nothing that it writes.
    emulate(tuned(add), every_config=True)[covering](x, x, x, 96)
    emulate(tuned(add, restore_value=["out"]), every_config=True)[covering](x, x, out, 96)
    with pytest.raises(KernelError, match="element 96 of 'x'"):
        emulate(tuned(add))[covering](out, out, floats(0, 112), 112)

    result = device_array(1, np.float32)
    emulate(tuned(total, reset_to_zero=["out"]))[covering](floats(1), result, 96)
    assert result[0] == 96


@triton.jit
def take_tickets(state, n, BLOCK: tl.constexpr):
    counter, out = state
    ticket = tl.atomic_add(counter, 1)
    tl.store(out + ticket, 7)
    tl.device_print("ticket", ticket)
    if ticket == n - 1:
        tl.atomic_xchg(counter, 0)


def test_a_counter_must_be_reset_and_trials_are_not_seen(runs, capsys):
    state = counter, out = np.zeros(1, np.int32), np.zeros(3, np.int32)
    context = copy_context()
    context.run(supervisor.set, limits := Limits())

    def call():
        with profile() as counts:
            emulate(tuned(take_tickets))[(3,)](state, 3)
        return counts.launches

    assert (context.run(call), limits.threads, len(runs)) == (1, [96], 2)
    assert (counter[0], out.tolist()) == (0, [7, 7, 7])
    assert capsys.readouterr().out.count("ticket") == 96  # once for each thread

    with pytest.raises(KernelError, match=r"(?s)left in 'state\[0\]'.*pre_hook.*out of bounds"):
        emulate(tuned(take_tickets))[(3,)](state, 99)


def test_a_sampled_launch_runs_once(runs):
    with profile(sample=1) as counts:
        emulate(tuned(total), every_config=True)[covering](floats(1), floats(0, 1), 96)
    assert (counts.launches, counts.arrays["x"].bytes_read, len(runs)) == (1, 4 * 96, 1)


@pytest.mark.thorough
def test_a_descriptor_gets_its_block_shape_from_the_configs_hook():
    @triton.jit
    def double(source, target, n, BLOCK: tl.constexpr):
        start = tl.program_id(0) * BLOCK
        target.store([start], 2 * source.load([start]) + tl.zeros([BLOCK], tl.float32))

    def set_shapes(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["BLOCK"]]

    torch = peer("torch")
    x, y = torch.ones(96), torch.zeros(96)
    source, target = (TensorDescriptor.from_tensor(tensor, [4]) for tensor in (x, y))
    emulate(tuned(double, hook=set_shapes), every_config=True)[covering](source, target, 96)
    assert y.tolist() == [2] * 96 and source.block_shape == [32]
    with pytest.raises(KernelError, match="left in 'source'"):
        emulate(tuned(double, hook=set_shapes))[covering](source, source, 96)


def test_an_array_that_is_reached_through_a_table_of_pointers():
    @triton.jit
    def count(table, n, BLOCK: tl.constexpr):
        tl.atomic_add(tl.load(table).to(tl.pointer_type(tl.int32)), 1)

    (counter := device_array(1, np.int32)).fill(0)
    with pytest.raises(KernelError, match="is 2 after 2 runs, and 1 after one"):
        emulate(tuned(count))[(1,)](np.array([counter.ctypes.data]), 1)


# Every config


def test_a_config_that_leaves_elements_unwritten_or_is_wrong_is_named():
    def rounding_down(arguments):
        return (arguments["n"] // arguments["BLOCK"],)

    kernel, x = tuned(add), floats(1e-3)
    emulate(kernel)[rounding_down](x, x, floats(0), 96)
    with findings() as found:
        emulate(kernel, every_config=True)[rounding_down](x, x, out := floats(0), 96)
    [message] = map(str, found)
    assert "32 of the 96 elements of 'out'" in message and "not written with BLOCK=64" in message
    assert (out == 2 * x).all()

    kernel = emulate(tuned(total, reset_to_zero=["out"]), every_config=True)
    with pytest.raises(KernelError, match=r"96.0 with BLOCK=32.*\n +64.0 with BLOCK=64"):
        kernel[rounding_down](floats(1), floats(0, 1), 96)


def test_a_wrong_value_is_found_beside_huge_ones():
    @triton.jit
    def shift(x, out, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i) + BLOCK / 1024)

    x = np.where(np.arange(64) % 4, floats(1, 64), -1e30)
    with pytest.raises(KernelError, match="disagree on 48 of the 64"):
        emulate(tuned(shift), every_config=True)[covering](x, floats(0, 64), 64)


def test_a_fault_names_the_config():
    kernel, x = emulate(tuned(add), every_config=True), floats(1)
    with pytest.raises(KernelError, match=r"with BLOCK=64, .*kernel add: .*out of bounds"):
        kernel[lambda arguments: (96 // 32,)](x, x, floats(0), 128)


def test_each_config_needs_its_own_remedy():
    configs = [
        triton.Config({"BLOCK": 32}, num_warps=1, pre_hook=zero),
        triton.Config({"BLOCK": 64}, num_warps=1),
    ]
    kernel = emulate(triton.autotune(configs, key=[])(total), every_config=True)
    with pytest.raises(KernelError, match=r"with BLOCK=64, .* left in 'out'"):
        kernel[covering](floats(1), floats(0, 1), 96)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_another_order_of_summation_is_no_fault_even_if_the_sum_cancels(dtype):
    random, differences = np.random.default_rng(0), 0
    for _ in range(8):
        half = random.normal(size=512).astype(dtype)
        x, sums = random.permutation(np.concatenate([half, -half])), []
        for blocks in ((32, 64), (64, 32)):
            kernel = emulate(tuned(total, blocks, reset_to_zero=["out"]), every_config=True)
            kernel[covering](x, out := np.zeros(2, dtype), 1024)
            sums.append(out[0])
        differences += sums[0] != sums[1]
    assert differences >= 4


PROGRAM = """
import numpy as np
from tests.emulator.frontends.test_triton_autotune import add, covering, floats, total, tuned

tuned(total)[covering](floats(1), out := floats(0, 1), 96)
tuned(add)[lambda given: (96 // given["BLOCK"],)](floats(1), floats(1), floats(0), 96)
print(out[0])
"""


@pytest.mark.thorough
def test_an_unchanged_program(tmp_path):
    (file := tmp_path / "program.py").write_text(PROGRAM)
    result = python("-m", "refnet", "run", "--keep-going", "--every-config", file)
    assert (result.returncode, result.stdout) == (1, "192.0\n")
    assert "2 findings" in result.stderr and "two configs disagree" in result.stderr
