"""What only a GPU can show. These are not in tests/, so that nothing there skips without one."""

import cupy
import numpy as np
import pytest
import torch

import refnet
from refnet.emulator import profile
from refnet.testing.comparison import compare
from refnet.testing.examples import examples
from refnet.testing.passes import both_passes, random_gradient
from refnet.testing.precision import stated_precision
from refnet.testing.reference import reference
from refnet.testing.report import Report


def test_the_executor_is_a_gpu():
    assert refnet.cuda.executor() == "gpu"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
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
    # Each may be its whole allowance from the reference, on opposite sides.
    comparisons = tuple(compare(n, emulated[n], card[n], 2 * exact[n].allowed) for n in card)
    Report("emulator against gpu", comparisons).assert_ok()


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[1:, 1::2]])
def test_arrays_go_in_from_torch_and_cupy_and_come_out(view):
    host, layer = np.random.default_rng(0).random((6, 10), np.float32), refnet.Softmax()
    from_torch = layer.on("cuda")(view(torch.tensor(host, device="cuda")))
    from_cupy = layer.on("cuda")(view(cupy.asarray(host)))
    for got in (torch.as_tensor(from_torch, device="cuda").cpu(), cupy.asarray(from_cupy).get()):
        np.testing.assert_allclose(got, layer(view(host)), rtol=1e-5)


def test_more_than_2_to_the_31_elements():
    x = cupy.zeros((2**19 + 1, 4096), np.float16)
    x[-1, -1] = 8
    assert float(refnet.Reduction("max").on("cuda")(x)) == 8

    total = np.exp(8) + 4095
    y = cupy.asarray(refnet.Softmax().on("cuda")(x))
    np.testing.assert_allclose(y[-2:, -1].get(), [1 / 4096, np.exp(8) / total], rtol=1e-3)
