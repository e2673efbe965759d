"""Every variant of every kernel builds for a T4 and an H100, as a real launch would build it.

A covering sample is built by default, and all with REFNET_ALL_VARIANTS=1, as in CI.
"""

import os
import re
from collections import defaultdict
from functools import cache
from unittest import mock

import numpy as np
import pytest

import refnet
from refnet.cuda.matmul import matmul
from refnet.cuda.runtime import convert
from refnet.cuda.runtime.arrays import empty
from refnet.cuda.runtime.drivers import driver
from refnet.emulator import toolchain
from refnet.emulator.cache import cached_ptx
from refnet.layers.backends import CUDA, functions_of
from refnet.layers.reduction import OPS
from tests.helpers import ROOT

MODULES = sorted(
    {f.__module__.rpartition(".")[2] for f in functions_of("cuda").values()} - {"linear"}
)


def launch_everything(dtype):
    def both_passes(layer, *shapes, labels=()):
        layer = layer.astype(dtype).on("cuda")
        y, cache = layer.forward(*(empty(shape, dtype) for shape in shapes), *labels, train=True)
        return layer, layer.backward(y, cache)[1]

    # Narrow, wide and streamed rows, each in packs and not.
    for n in (64, 63, 4096, 4095, 2**17, 2**17 - 1):
        shape = (4, n)
        for layer in (refnet.Softmax(), refnet.LogSoftmax(), refnet.LayerNorm(n)):
            both_passes(layer, shape)
        both_passes(refnet.SoftmaxCrossEntropy(), shape, shape)
        both_passes(refnet.SoftmaxCrossEntropy(), shape, labels=[[0] * 4])
        for op in OPS:
            both_passes(refnet.Reduction(op, axis=1), shape)
            both_passes(refnet.Reduction(op), (n, 4096))
        CUDA.add_broadcast(empty((2, 3, n), dtype), empty((2, 1, n), dtype))
    for name in ("relu", "elu", "sigmoid", "tanh", "dropout"):
        both_passes(refnet.create(name), (9,))
    layer, grads = both_passes(refnet.GLU(8), (4096, 8))
    refnet.SGD(layer, 0.1).step(grads)
    refnet.Adam(layer).step(grads)
    matmul(*[empty((2048, 2048), dtype)] * 2)
    for source in ("bool", "uint8", "int64"):
        convert.cast(empty((3,), source), dtype)
    convert.to_labels(empty((3,), dtype), 3, None)


@cache
def variants(dtype):
    """By module, the kernels and signatures that any input can ask for. Nothing is run."""
    found = defaultdict(dict)

    def record(kernel, configuration, args):
        signature = tuple(map(toolchain.type_of, args))
        found[kernel.py_func.__module__.rpartition(".")[2]][kernel, signature] = None

    with mock.patch.multiple(
        driver(),
        launch=record,
        allocate=lambda size, dtype: (np.empty(1, dtype), None),
        download=lambda buffer: np.zeros(1),
    ):
        launch_everything(dtype)
    return found


def test_no_module_with_kernels_is_left_out():
    sources = (ROOT / "refnet" / "cuda").rglob("*.py")
    with_kernels = {
        path.stem for path in sources if re.search(r"^ *@cuda.jit", path.read_text("utf-8"), re.M)
    }
    assert set(variants("float32")) == {*MODULES, "convert"} == with_kernels


@pytest.mark.parametrize("module", [*MODULES, "convert"])
def test_variants(module, dtype):
    chosen = list(variants(dtype.name)[module])
    if not os.environ.get("REFNET_ALL_VARIANTS"):
        chosen = [chosen[dtype.itemsize * 7 % len(chosen)]]

    faults = []
    for kernel, signature in chosen:
        function = kernel.py_func
        constants = [cell.cell_contents for cell in function.__closure__ or ()]
        name = f"{function.__qualname__} {[c for c in constants if isinstance(c, int)]}"
        ptx = cached_ptx(kernel, signature)
        forbidden = r"\batom\.|\bred\." if dtype == "float64" else r"\batom\.|\bred\.|\.f64|\.local"
        faults += [f"{name}: {found}" for found in set(re.findall(forbidden, ptx))]
        for cc in ((7, 5), (9, 0)):
            needs = toolchain.resources(kernel, signature, cc)
            if needs.stack_bytes and dtype != "float64":
                faults.append(f"{name} for {cc}: {needs}")
    assert faults == []
