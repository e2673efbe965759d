"""Tests as a project writes them for a GPU. test_torch_device.py runs them under `refnet run`.

What they expect is what PyTorch's reference says of a card, unless a docstring says otherwise.
"""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import refnet
from refnet.emulator import KernelError
from refnet.puzzles import Puzzle
from refnet.testing import Op, check_implementation

CARD = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def idle_card():
    yield
    torch.cuda.synchronize()


@triton.jit
def double(x):
    i = tl.arange(0, 4)
    tl.store(x + i, 2 * tl.load(x + i))


@triton.jit
def twice(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)


@triton.jit
def double_through(table, address):
    double(tl.load(table).to(tl.pointer_type(tl.float32)))
    double(address.to(tl.pointer_type(tl.float32)))


def ones(size=4, **options):
    """On the card, and ready for any stream."""
    x = torch.ones(size, device="cuda", **options)
    torch.cuda.synchronize()
    return x


def test_tritons_device_may_be_taken_for_the_cpu():
    """This comes first, since it holds only until the program names the card."""
    device = triton.runtime.driver.active.get_active_torch_device()
    x, host = torch.ones(4, device=torch.device(device)), torch.ones(4)
    torch.testing.assert_close(nn.ReLU().to(device)(x + host.to(x.device)), 2 * host)
    assert x.is_cuda and (x + host).numpy().tolist() == [2, 2, 2, 2]


def test_there_is_one_card():
    properties = torch.cuda.get_device_properties(0)
    assert torch.cuda.is_available()
    assert torch.cuda.is_bf16_supported()
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (1, 0)
    assert torch.cuda.get_device_capability() == (8, 0)
    assert "emulator" in torch.cuda.get_device_name("cuda")
    assert torch.accelerator.current_accelerator().type == "cuda"
    driver = triton.runtime.driver.active
    assert driver.get_active_torch_device() == CARD
    assert driver.get_current_device() == 0
    assert triton.testing.get_dram_gbps() == 0  # The emulator has no memory bus.
    of_triton = driver.utils.get_device_properties(0)
    assert of_triton["multiprocessor_count"] == properties.multi_processor_count == 16
    torch.cuda.set_device(CARD)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.device(0), torch.cuda.nvtx.range("step"):
        torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="cuda:1"),
        lambda: torch.ones(1).cuda(1),
        lambda: torch.ones(1).to(1),
        lambda: torch.cuda.set_device(1),
        lambda: torch.cuda.Stream(1),
        lambda: torch.cuda.synchronize("cuda:1"),
    ],
)
def test_there_is_no_second(use):
    with pytest.raises(RuntimeError, match="there is no cuda:1"):
        use()


def test_a_kernel_is_compiled_for_each_architecture():
    launches = double, refnet.emulator.emulate(double, arch="sm_86"), double
    assert [kernel[(1,)](ones()).metadata.target.arch for kernel in launches] == [80, 86, 80]


def test_graphs_are_refused():
    with pytest.raises(NotImplementedError, match="no CUDA graphs"):
        torch.cuda.CUDAGraph()


def test_where_tensors_are():
    host = torch.ones(2, 2)
    x = host.cuda()
    on_card = [
        *(torch.zeros(2, device=device) for device in ("cuda", 0, CARD, torch.device(0))),
        *(host.to("cuda"), host.to(x), host.to(device=0, dtype=torch.half), host.type_as(x)),
        *(x + 1, x.T, x[0], x[[0]], x @ x, x.half(), x.to(torch.int32), x[:0].clone(), *x.max(0)),
        *(
            torch.empty_like(x),
            x.new_zeros(1),
            x.new_tensor([1]),
            x.new([1]),
            torch.tensor([1], device=0),
        ),
        *(torch.as_tensor(np.ones(2), device="cuda"), torch.ones_like(host, device="cuda")),
        *(F.one_hot(x.long()), F.pad(x, (1, 1)), torch.vmap(torch.sin)(x), x.data, x.nonzero()),
        *(copy.deepcopy(x), pickle.loads(pickle.dumps(x)), host.type(x.type())),
        ThreadPoolExecutor().submit(lambda: torch.ones(1, device=x.device)).result(),
    ]
    with torch.inference_mode():
        on_card += [host.cuda(), x.T.reshape(4), F.linear(x, x)]
    for y in on_card:
        assert (y.device, y.is_cuda, y.is_cpu, y.get_device()) == (CARD, True, False, 0)
    on_host = host, host + 1, x.cpu(), x.to(host), torch.ones_like(x, device="cpu"), torch.ones(1)
    for y in on_host:
        assert (y.device.type, y.is_cuda, y.is_cpu, y.get_device()) == ("cpu", False, True, -1)
    assert x.to("meta").is_meta
    assert repr(x[0]) == f"{x[0]}" == "tensor([1., 1.], device='cuda:0')"


def test_moving_copies_and_staying_does_not():
    array = np.zeros(2)
    host = torch.from_numpy(array)
    x, y = host.cuda(), torch.as_tensor(array, device="cuda")
    back = x.cpu()
    x += 1
    y += 1
    assert array.tolist() == back.tolist() == [0, 0]
    assert x.cuda() is x.to("cuda") is x
    assert host.cpu() is host


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: host.mul_(x),
        lambda x, host: host @ x,
        lambda x, host: nn.Linear(4, 4)(x),
        lambda x, host: torch.cat([x, host]),
        lambda x, host: x + host.pin_memory(),
        lambda x, host: host[x.long()],
        lambda x, host: host.__setitem__(x.long(), 0),
        lambda x, host: nn.LSTM(4, 2).cuda()(host[None]),
        lambda x, host: nn.MultiheadAttention(4, 1).cuda()(*[host[None]] * 3),
        F.binary_cross_entropy_with_logits,
        F.huber_loss,
    ],
)
def test_a_forgotten_move_is_refused(mix):
    with pytest.raises(RuntimeError, match="same device, but found cuda:0 and cpu"):
        mix(ones(), torch.ones(4))


def test_what_may_be_on_the_host_and_what_may_not():
    x, host = ones(), torch.ones(4)
    assert (x * torch.tensor(2.0))[torch.tensor([0, 1])].tolist() == [2, 2]
    double[(1,)](host), double[(1,)](host.numpy()), x.copy_(host)
    assert x.tolist() == [4, 4, 4, 4]
    host[:2] = x[:2] + 1
    assert host[x.argmax()] == 5
    twice[(1,)](host.pin_memory(), y := ones(), 4, 4)
    assert y.requires_grad_().numpy(force=True).tolist() == [10, 10, 8, 8]
    with pytest.raises(TypeError, match=r"Call \.cpu\(\)"):
        x.numpy()
    with pytest.raises(AssertionError, match="device"):
        torch.testing.assert_close(x, host)
    with pytest.raises(ValueError, match="'address' is a CPU tensor"):
        double_through[(1,)](torch.tensor([x.data_ptr()], device="cuda"), host)


def test_unwritten_memory_shows():
    x = ones()
    for y in (torch.empty(4, device="cuda"), torch.empty_like(x), x.new_empty(4)):
        double[(1,)](y)
        assert y.isnan().all()
    assert x.tolist() == [1, 1, 1, 1]


def test_the_default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda
        assert torch.ones(1, device="cpu").is_cpu
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device() == torch.tensor([1]).device == CARD
        assert torch.arange(3).is_cuda
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu


def test_memory_is_counted_until_it_is_freed():
    torch.cuda.reset_peak_memory_stats()
    before, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    x = torch.empty(128, device="cuda")
    view = x.resize_(256)[1:]
    del x
    assert torch.cuda.memory_allocated() - before == free - torch.cuda.mem_get_info()[0] == 1024
    del view
    assert torch.cuda.memory_allocated() == before == torch.cuda.max_memory_allocated() - 1024


def test_random_numbers_repeat():
    def twice(reset, **options):
        return [(reset(), torch.rand(3, device="cuda", **options).tolist())[1] for _ in range(2)]

    state, generator = torch.cuda.get_rng_state(), torch.Generator("cuda")
    for a, b in (
        twice(lambda: torch.cuda.manual_seed_all(1)),
        twice(lambda: torch.cuda.set_rng_state(state)),
        twice(lambda: generator.manual_seed(1), generator=generator),
    ):
        assert a == b != torch.rand(3, device="cuda").tolist()
    assert (generator.device.type, torch.Generator().device.type) == ("cuda", "cpu")
    assert isinstance(torch.default_generator, torch.Generator)
    assert pickle.loads(pickle.dumps(generator)).initial_seed() == 1


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        assert dy.is_cuda
        assert torch.ones(1).is_cpu
        dx = torch.empty(4, device="cuda").copy_(dy)
        double[(1,)](dx)
        return dx


def test_gradients_are_where_their_tensors_are():
    host, x = torch.ones(4, requires_grad=True), ones(requires_grad=True)
    (Double.apply(host.cuda()) + Double.apply(x))[1:].cpu().sum().backward()
    assert (host.grad.device.type, x.grad.device.type) == ("cpu", "cuda")
    assert host.grad.tolist() == x.grad.tolist() == [0, 2, 2, 2]
    assert torch.tensor([1.0], device="cuda", requires_grad=True).is_leaf


def test_a_custom_operator_runs_its_cuda_kernel():
    def on_card(x):
        y = torch.empty(4, device=x.device).copy_(x)
        double[(1,)](y)
        return y

    with torch.library._scoped_library("tests", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", on_card, "CUDA")
        y = torch.ops.tests.double(ones())
    assert (y.device, y.tolist()) == (CARD, [2, 2, 2, 2])


def test_training_gives_what_it_gives_on_the_cpu():
    def train(model, device):
        optimizer = torch.optim.AdamW(model.to(device).parameters())
        scaler = torch.amp.GradScaler(device)
        for x in DataLoader(torch.arange(8.0).view(4, 2), 2, pin_memory=True):
            assert x.is_pinned()
            y = checkpoint(model, x.to(device, non_blocking=True), use_reentrant=False)
            scaler.scale(y.square().sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
        assert {p.grad.device.type for p in model.parameters()} == {device}
        assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {device}
        return model.state_dict()

    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    expected = train(copy.deepcopy(model), "cpu")
    torch.testing.assert_close(train(model, "cuda"), expected, check_device=False)

    torch.save(model.state_dict(), file := io.BytesIO())
    for location, device in ((None, "cuda"), ("cpu", "cpu"), (CARD, "cuda")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert {x.device.type for x in loaded.values()} == {device}
        torch.testing.assert_close(loaded, expected, check_device=False)


def test_a_recurrent_layer_on_packed_sequences():
    packed = nn.utils.rnn.pack_padded_sequence(ones((2, 2, 3)), [2, 1])
    y, _ = nn.LSTM(3, 2).cuda()(packed)
    assert (y.data.is_cuda, y.batch_sizes.is_cuda) == (True, False)
    padded, lengths = nn.utils.rnn.pad_packed_sequence(y)
    assert (padded.is_cuda, lengths.is_cuda, lengths.tolist()) == (True, False, [2, 1])


def test_sparse_tensors():
    eye = torch.eye(2)
    listed = torch.sparse_coo_tensor([[0, 1]] * 2, [1.0, 1], device="cuda", check_invariants=True)
    for x in (eye.to_sparse().cuda(), eye.cuda().to_sparse_csr(), listed.add_(listed).div_(2)):
        assert x.is_cuda and x.cpu().is_cpu
        assert (x.to_dense() + ones((2, 2))).tolist() == [[2, 1], [1, 2]]


def test_any_backend_of_attention_may_be_chosen():
    x = ones((1, 1, 2, 8), dtype=torch.half)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert F.scaled_dot_product_attention(x, x, x).equal(x)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).shape == x.shape


class Positions(nn.Module):
    def forward(self, x):
        return torch.arange(4, device=x.device)


def test_torchscript_sees_the_card():
    @torch.jit.script
    def is_cuda(x):
        return x.is_cuda

    x, positions = ones(), torch.jit.script(Positions())
    assert (is_cuda(x), is_cuda(x.cpu())) == (True, False)
    assert (positions(x).is_cuda, positions(x.cpu()).is_cuda) == (True, False)


def test_compiled_code_runs_eagerly():
    model = nn.DataParallel(nn.Linear(4, 4).cuda())
    y = torch.compile(model, fullgraph=True)(x := ones((1, 4)))
    assert y.is_cuda
    assert y.equal(model.module(x))


def test_refnet_takes_the_cards_tensors():
    x = torch.tensor([-1, 2], dtype=torch.bfloat16, device="cuda")
    assert refnet.ReLU()(x).tolist() == [0, 2]
    op, options = Op(torch.exp, "n", framework="torch"), {"device": "cuda", "max_width": 8}
    for candidate, is_right in ((torch.exp, True), (torch.expm1, False)):
        assert check_implementation(op, candidate, framework="torch", **options).ok == is_right


def test_a_puzzles_formula_may_be_in_pytorch():
    def solve(x, y):
        twice[(1,)](x, y, x.size, triton.next_power_of_2(x.size))

    op = Op(lambda x: torch.add(x, x), "n", sizes={"n": 4}, framework="torch")
    assert Puzzle(op).check(solve).ok


def test_autocast():
    x, host = ones((2, 2)), torch.ones(2, 2)
    with torch.autocast("cuda"):
        y = x @ x
        assert (y.dtype, y.is_cuda) == (torch.float16, True)
        assert y.softmax(0).dtype == y.sum().dtype == (host @ host).dtype == torch.float32
        assert x.mv(y[0]).dtype == nn.LSTM(2, 2).cuda()(x)[0].dtype == torch.float16
        assert y[0].dot(y[0]).dtype == x.half().scatter_add(0, x.long(), y).dtype == torch.float16
        assert x[0].dot(y[0]).dtype == x.scatter_add(0, x.long(), y).dtype == torch.float32
    assert (x @ x).dtype == torch.float32


WRITERS = {"PyTorch's mul_": lambda x: x.mul_(2), "kernel double": lambda x: double[(1,)](x)}


@pytest.mark.parametrize("first", WRITERS)
@pytest.mark.parametrize("second", WRITERS)
def test_two_streams_race(first, second):
    x = ones()
    with torch.cuda.stream(torch.cuda.Stream()):
        WRITERS[first](x)
    with pytest.raises(KernelError, match=f"{second} in the default stream .* race with {first}"):
        WRITERS[second](x)


@pytest.mark.parametrize(
    "order",
    [
        lambda side, x: torch.cuda.current_stream().wait_stream(side),
        lambda side, x: torch.cuda.current_stream().wait_event(side.record_event()),
        lambda side, x: side.synchronize(),
        lambda side, x: side.query(),
        lambda side, x: torch.cuda.synchronize(),
    ],
)
def test_ordered_streams_do_not(order):
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        double[(1,)](x)
    order(side, x)
    x.record_stream(torch.cuda.current_stream())
    assert x.sum().item() == 8


@pytest.mark.parametrize(
    "read",
    [
        *(str, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero),
        *(lambda x: x[0].item(), lambda x: bool(x[0]), lambda x: x[x > 0]),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_a_value_waits_for_the_current_stream_alone(read, mode):
    x, y = ones(), ones()
    with torch.cuda.Stream():
        y += 1
    with torch.cuda.Stream(), mode():
        read(x.add_(1))
    x += 1
    with pytest.raises(KernelError, match="in a race with PyTorch's add_"):
        read(y)


def test_streams_may_share_a_tensor_but_not_its_elements():
    x, rows = ones((2, 2)), torch.arange(2, device="cuda")
    y = ones((2, 2))
    for i in range(2):
        with torch.cuda.Stream():
            x[:, i] += 1
            y[rows[i : i + 1]] = 2
    assert torch.zeros_like(x.view(4)).shape == (4,)
    with pytest.raises(KernelError, match="reads bytes"):
        x[0].sum()


def test_backward_follows_its_forwards_stream_and_no_other():
    x = ones(requires_grad=True)
    with torch.cuda.Stream():
        next_batch = torch.ones(4, device="cuda")
    with torch.cuda.Stream():
        loss = x.exp().sum()
    loss.backward()
    torch.testing.assert_close(x.grad.cpu(), torch.full((4,), np.e))
    with pytest.raises(KernelError, match="in a race with PyTorch's ones"):
        next_batch.sum()


def test_streams_and_events_of_any_device():
    x, event = ones(), torch.Event("cuda", enable_timing=True)
    with torch.Stream(device="cuda") as side:
        x += 1
        event.record()
    event.wait()
    assert x.sum().item() == 8
    assert isinstance(side, torch.Stream) and side.device == CARD
    assert torch.Stream("cpu").device.type == "cpu"


@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist, lambda y: y.numpy().sum()])
def test_the_host_must_wait_for_an_asynchronous_copy(read):
    x = ones()
    for start in (
        lambda: x.to("cpu", non_blocking=True),
        lambda: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True),
    ):
        y = start()
        with pytest.raises(KernelError, match=r"the host uses byte .* may still be writing"):
            read(y)
        y = start()
        torch.cuda.synchronize()
        assert np.sum(np.asarray(read(y))) == 4


def test_so_must_an_operator_that_uses_several_threads():
    x, threads = ones(2**20), torch.get_num_threads()
    torch.set_num_threads(4)
    for _ in range(10):
        with pytest.raises(KernelError, match=r"`x\.to.*the host uses byte"):
            x.to("cpu", non_blocking=True).sum()
    assert torch.get_num_threads() == 4
    torch.set_num_threads(threads)


def test_the_host_must_not_refill_a_pinned_source_early():
    pageable, pinned = torch.ones(4), torch.ones(4).pin_memory()
    pinned.cuda()
    pinned.zero_()
    for source in (pageable, pinned):
        source.cuda(non_blocking=True)
    pageable.zero_()
    with pytest.raises(KernelError, match=r"the host writes byte .* may still be reading"):
        pinned.add_(1)


def test_part_of_a_pinned_buffer_is_checked_by_its_bytes():
    log = torch.zeros(2000, pin_memory=True)
    log[5].copy_(ones().sum(), non_blocking=True)
    log[:2].cuda(non_blocking=True)
    log[6] = log[:5].sum()
    for read in (log[5].item, log[4:6].tolist, log.sum):
        with pytest.raises(KernelError, match=r"the host uses byte 20 .* may still be writing"):
            read()
    with pytest.raises(KernelError, match=r"the host writes byte 4 .* may still be reading"):
        log[1] = 1


def test_autotuning_counts_the_arrays_in_a_table():
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (4, 2)], [])(double_through)
    x, y = ones(), ones()
    with pytest.raises(
        KernelError, match=r"left in an array in device memory and 1 more like it\."
    ):
        tuned[(1,)](torch.tensor([x.data_ptr()], device="cuda"), y.data_ptr())


def test_events_are_timed_once_they_are_reached():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(4, device="cuda")
    end.record()
    with pytest.raises(RuntimeError, match="Synchronize"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_addresses_of_live_tensors(device):
    x, y = torch.ones(5, device=device), torch.ones(4, device=device)
    table = torch.tensor([x[1:].data_ptr()], device=device)
    double_through[(1,)](table, y.data_ptr())
    assert (x.tolist(), y.tolist()) == ([1, 2, 2, 2, 2], [2, 2, 2, 2])
    del x
    with pytest.raises(KernelError, match="belongs to no array"):
        double_through[(1,)](table, y.data_ptr())


@pytest.mark.filterwarnings("ignore:Grid size")
def test_numba_shares_the_cards_memory():
    from numba import cuda

    @cuda.jit
    def increment(x):
        x[cuda.grid(1)] += 1

    x, array = ones(), cuda.to_device(np.zeros(2))
    increment[1, 2](x[::2])
    assert cuda.as_cuda_array(x).copy_to_host().tolist() == [2, 1, 2, 1]
    torch.as_tensor(array, device="cuda").add_(1)
    assert array.copy_to_host().tolist() == [1, 1]
    assert not hasattr(x.cpu(), "__cuda_array_interface__")
    with torch.cuda.Stream():
        x += 1
    with pytest.raises(KernelError, match=r"kernel increment .* race with PyTorch's add_"):
        increment[1, 2](x[::2])
