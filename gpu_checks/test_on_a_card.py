"""What only a GPU can show. These are not in tests/, so that nothing there skips without one."""

import os
import warnings

import cupy
import numpy as np
import pytest
import torch

import refnet
from refnet.emulator import profile
from refnet.testing.examples import examples
from refnet.testing.numerics.passes import both_passes, random_gradient
from refnet.testing.numerics.precision import stated_precision
from refnet.testing.numerics.reference import reference
from refnet.testing.verdicts.comparison import compare
from refnet.testing.verdicts.report import Report


def test_the_executor_is_a_gpu():
    assert refnet.cuda.executor() == "gpu"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    "example", examples(), ids=lambda example: f"{example.name}-{example.note}"
)
def test_the_emulator_agrees_with_the_card(example, dtype):
    layer, inputs = example.build(dtype)
    options = {"train": True, "seed": 0}
    dy = random_gradient(layer(*inputs, **options))
    card = both_passes(layer.on("cuda"), inputs, dy, **options)
    with profile() as counts:  # which sends the launches to the emulator
        emulated = both_passes(layer.on("cuda"), inputs, dy, **options)
    assert counts.launches

    exact = reference(layer, inputs, dy, stated_precision(dtype, summation="blocked"), **options)
    # The card and the emulator may each be a whole tolerance off, in opposite directions.
    comparisons = tuple(compare(n, emulated[n], card[n], 2 * exact[n].allowed) for n in card)
    Report("emulator against gpu", comparisons).assert_ok()


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[1:, 1::2]])
def test_arrays_go_in_from_torch_and_cupy_and_come_out(view):
    host, layer = np.random.default_rng(0).random((6, 10), np.float32), refnet.Softmax()
    from_torch = layer.on("cuda")(view(torch.tensor(host, device="cuda")))
    from_cupy = layer.on("cuda")(view(cupy.asarray(host)))
    for got in (torch.as_tensor(from_torch, device="cuda").cpu(), cupy.asarray(from_cupy).get()):
        np.testing.assert_allclose(got, layer(view(host)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 8, 4096, 64), (2, 8, 1027, 128), (1, 8, 2051, 37)])
def test_flash_attention_agrees_with_pytorch_and_repeats_its_bits(shape, dtype):
    """Only a card has copies that arrive late, and blocks that finish in any order."""
    batch, _, length, features = shape
    q, dy = (torch.randn(shape, device="cuda").to(dtype) for _ in range(2))
    k, v = (torch.randn(batch, 2, length, features, device="cuda").to(dtype) for _ in range(2))
    wide = [x.float().requires_grad_() for x in (q, k, v)]
    y = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True)
    expected = y, *torch.autograd.grad(y, wide, dy.float())

    def ours():
        layer = refnet.Attention(causal=True).on("cuda")
        y, cache = layer.forward(q, k, v)
        return map(torch.from_dlpack, (y, *layer.backward(dy, cache)[0]))

    for got, again, wanted in zip(ours(), ours(), expected, strict=True):
        assert torch.equal(got, again)
        assert (got - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def test_bfloat16_goes_in_from_torch_and_comes_out():
    x = torch.randn(6, 10, device="cuda").bfloat16().T
    assert torch.equal(torch.from_dlpack(refnet.ReLU().on("cuda")(x)), x.relu())


def test_more_than_2_to_the_31_elements():
    x = cupy.zeros((2**19 + 1, 4096), np.float16)
    x[-1, -1] = 8
    assert float(refnet.Reduction("max").on("cuda")(x)) == 8

    total = np.exp(8) + 4095
    y = cupy.asarray(refnet.Softmax().on("cuda")(x))
    np.testing.assert_allclose(y[-2:, -1].get(), [1 / 4096, np.exp(8) / total], rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4099, 2051, 1027), (8192, 72, 200)])
def test_products_on_tensor_cores_are_exact_on_small_integers(shape, dtype):
    """Only a card has copies that arrive late. A K tile that is read too soon changes a sum."""
    rows, n, outputs = shape
    sizes = [(rows, n), (outputs, n), (rows, outputs)]
    x, weight, dy = (torch.randint(-2, 3, size, device="cuda").float() for size in sizes)
    layer = refnet.Linear(n, outputs, bias=False).astype(str(dtype).removeprefix("torch."))
    layer.load_params({"weight": weight.cpu().numpy()})
    layer = layer.on("cuda")
    y, cache = layer.forward(x.to(dtype))
    (dx,), grads = layer.backward(dy.to(dtype), cache)
    for got, expected in [(y, x @ weight.T), (dx, dy @ weight), (grads["weight"], dy.T @ x)]:
        assert torch.equal(torch.from_dlpack(got), expected.to(dtype))


def keep_busy():
    """Queue enough work on PyTorch's current stream that the host runs well ahead of it."""
    torch.cuda._sleep(10**9)


def relu(x):
    return refnet.ReLU().on("cuda")(x)


@pytest.fixture
def compiled():
    """Compiling would take longer than the races below last."""
    relu(torch.ones(2**20, device="cuda"))
    torch.cuda.synchronize()


@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
@pytest.mark.parametrize("copy", [None, True])
def test_arrays_come_out_by_dlpack(shape, copy):
    y = refnet.cuda.to_device(np.ones(shape, np.float16))
    tensor = torch.from_dlpack(y, copy=copy)
    assert tensor.is_cuda
    if y.size:
        assert (tensor.data_ptr() == y.__cuda_array_interface__["data"][0]) == (not copy)
    for got in (tensor.cpu(), cupy.from_dlpack(y).get(), np.from_dlpack(y, device="cpu")):
        np.testing.assert_array_equal(got, np.ones(shape))


class OnlyTheInterface:
    def __init__(self, tensor, stream):
        self.tensor, entries = tensor, {"version": 3, "stream": stream.cuda_stream}
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | entries


@pytest.mark.parametrize("wrap", [lambda tensor, stream: tensor, OnlyTheInterface])
def test_a_producers_side_stream_is_waited_for(wrap, compiled):
    x, side = torch.zeros(2**20, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        keep_busy()
        y = relu(wrap(x.fill_(1), side))
    assert np.asarray(y).all()


def test_a_consumers_side_stream_waits_and_keeps_its_buffer(compiled):
    ones, twos = (torch.full((2**20,), value, device="cuda") for value in (1.0, 2.0))
    keep_busy()
    y = relu(ones)
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = torch.from_dlpack(y)
        keep_busy()
        result = taken.clone()
    del y, taken
    relu(twos)  # which would overwrite that buffer, if the pool gave it out again
    torch.cuda.synchronize()
    assert (result == 1).all()


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_an_input_outlives_the_kernel_that_reads_it(library, compiled):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy") if library == "jax" else None

    def full(value):
        return jnp.full(2**20, value) if jnp else torch.full((2**20,), value, device="cuda")

    full(0.0)
    keep_busy()
    with torch.cuda.stream(torch.cuda.Stream()):
        y = relu(full(1.0))
        full(2.0)  # which would take the same memory, if the input had been freed
    assert (np.asarray(y) == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_an_array_on_a_second_gpu_is_refused():
    tensor = torch.ones(4, device="cuda:1")
    for x in (tensor, OnlyTheInterface(tensor, torch.cuda.default_stream())):
        with pytest.raises(TypeError, match=r"is on GPU 1|different CUDA device"):
            relu(x)


def test_a_users_kernel_writes_to_a_tensor_and_only_it_warns():
    cuda, launch = refnet.cuda.kernel_tools()

    @cuda.jit
    def double(x):
        x[cuda.threadIdx.x] *= 2

    x = torch.ones(4, device="cuda")
    with pytest.warns(Warning, match="low occupancy"):
        launch(double)[1, 2](x[::2])
    assert x.tolist() == [2, 1, 2, 1]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*low occupancy")
        refnet.Tanh().on("cuda")(x)


def test_a_plain_numba_launch_takes_a_device_array():
    from numba import cuda

    @cuda.jit
    def double(x):
        x[cuda.threadIdx.x] *= 2

    x = refnet.cuda.to_device([1.0, 2.0])
    double[1, 2](x)
    assert np.asarray(x).tolist() == [2, 4]


def test_a_tensor_that_requires_a_gradient_is_refused():
    with pytest.raises(TypeError, match="detach"):
        relu(torch.ones(4, device="cuda", requires_grad=True))


def test_idle_memory_makes_way_and_empty_cache_returns_it():
    refnet.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    idle = 2**30  # The pool keeps this much idle memory until an allocation fails.
    refnet.cuda.empty(idle, np.uint8)
    refnet.cuda.empty(free - idle // 2, np.uint8)
    refnet.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > free - idle // 2
