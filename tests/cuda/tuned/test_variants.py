"""Every variant of every kernel builds for a T4 and an H100, as a real launch would build it.

A covering sample is built with REFNET_THOROUGH=1, as in CI. With REFNET_ALL_VARIANTS=1 as well, all
are built, and a sample in bfloat16, which takes about 20 minutes on one core.
"""

import inspect
import os
import re
from collections import defaultdict
from functools import cache
from unittest import mock

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype
from refnet.benchmark.workloads import MATRICES, SUITE, workload
from refnet.compiler.numba import toolchain
from refnet.compiler.numba.cache import cached_ptx
from refnet.core.backends import CUDA
from refnet.cpu.weighted_sum import weighted_sum_backward, weighted_sum_forward
from refnet.cuda.runtime.arrays import empty
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.tuned import convert
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.cuda.tuned.matmul import matmul
from refnet.layers.reduction import OPS
from refnet.testing.examples import examples
from tests.helpers import ROOT

EVERY_VARIANT = bool(os.environ.get("REFNET_ALL_VARIANTS"))
# float64 may use a stack, so the sample is spent on the types that have budgets to keep.
DTYPES = ["float16", "float32", *(["bfloat16", "float64"] if EVERY_VARIANT else [])]
MODULES = sorted(
    path.stem
    for path in (ROOT / "refnet" / "cuda").rglob("*.py")
    if re.search(r"^ *@cuda.jit|return apply_forward\(", path.read_text("utf-8"), re.M)
)


def module_of(kernel):
    """The file that defines the kernel or, for an element-wise one, its formula."""
    formula = inspect.getclosurevars(kernel.py_func).nonlocals.get("formula", kernel)
    return formula.py_func.__module__.rpartition(".")[2]


def launch_everything(dtype):
    """A new layer is reached through its examples, and through the benchmark's suite."""

    def both_passes(layer, *inputs):
        layer = layer.astype(dtype).on("cuda")
        inputs = [empty(x, dtype) if isinstance(x, tuple) else x for x in inputs]
        y, cache = layer.forward(*inputs, train=True)
        return layer, layer.backward(y, cache)[1]

    for example in examples():
        layer, inputs = example.build(dtype)
        both_passes(layer, *inputs)

    # Narrow, wide and streamed rows, each with vectorised loads and without.
    for n in (64, 63, 4096, 4095, 2**17, 2**17 - 1):
        for name, options in SUITE.values():
            if n <= 64 or name not in (*MATRICES, "quantile_loss"):  # they grow with n
                work = workload(name, (4, n), dtype, options)
                both_passes(work.layer, *work.inputs)
        both_passes(refnet.SoftmaxCrossEntropy(), (4, n), (4, n))
        both_passes(refnet.Attention(causal=True), (2, 4), (n, 4), (n, 4))
        for op in OPS:
            both_passes(refnet.Reduction(op), (n, 4096))
        x, shared, weights = (empty(s, dtype) for s in [(2, 3, n), (2, 1, n), (2, 1, 3)])
        CUDA.add_broadcast(x, shared)
        CUDA.concatenate(x, shared)
        CUDA.run(weighted_sum_backward, CUDA.run(weighted_sum_forward, x, weights), x, weights)
    layer, grads = both_passes(refnet.GLU(8), (4096, 8))
    refnet.SGD(layer, 0.1).step(grads)
    for mask in (None, *(empty((4,), kind) for kind in ("bool", dtype, "float32"))):
        for features in (64, 128, 129):  # flash attention's two widths, and one beyond them
            both_passes(refnet.Attention(causal=True), *[(4, features)] * 3, mask)
    refnet.Adam(layer).step(grads)
    refnet.AdamW(layer).step(grads)
    for shape in ((2048, 2048), (2, 2048, 2048)):
        for transposes in ((False, False), (False, True), (True, False)):
            matmul(*[empty(shape, dtype)] * 2, None, *transposes)
    both_passes(refnet.Conv2d(128, 128, 1), (16, 128, 32, 32))  # the large tile
    for source in ("bool", "uint8", "int64"):
        convert.cast(empty((3,), source), dtype)
    convert.to_labels(empty((3,), dtype), 3, None)


@cache
def variants(dtype):
    """By module, the kernels and signatures that any input can ask for. Nothing is run."""
    found = defaultdict(dict)

    def record(kernel, configuration, args):
        signature = tuple(map(toolchain.type_of, args))
        found[module_of(kernel)][kernel, signature] = None

    with mock.patch.multiple(
        current_executor(),
        launch=record,
        allocate=lambda size, dtype: (np.empty(1, dtype), None),
        download=lambda buffer: np.zeros(1),
    ):
        launch_everything(dtype)
        if has_tensor_cores(as_dtype(dtype)):  # A T4 takes other kernels.
            with mock.patch.object(current_executor(), "compute_capability", lambda: (7, 5)):
                launch_everything(dtype)
    return found


def test_no_module_with_kernels_is_left_out():
    assert sorted(variants("float16")) == MODULES


def test_both_forms_of_gelu_are_built_in_both_directions():
    assert len(variants("float32")["gelu"]) == 4


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("dtype", list(map(as_dtype, DTYPES)), ids=str)
@pytest.mark.thorough
def test_variants(module, dtype):
    chosen = list(variants(dtype.name)[module])
    if not chosen:
        assert dtype.itemsize > 2, "only the kernels for tensor cores lack the wider types"
        return
    if not EVERY_VARIANT or dtype == "bfloat16":  # which is float16 but for its conversions
        chosen = [chosen[dtype.itemsize * 7 % len(chosen)]]

    faults = []
    for kernel, signature in chosen:
        function = kernel.py_func
        constants = [cell.cell_contents for cell in function.__closure__ or ()]
        name = f"{function.__qualname__} {[c for c in constants if isinstance(c, int)]}"
        ptx = cached_ptx(kernel, signature, (8, 0))
        forbidden = r"\batom\.|\bred\." if dtype == "float64" else r"\batom\.|\bred\.|\.f64|\.local"
        faults += [f"{name}: {found}" for found in set(re.findall(forbidden, ptx))]
        for cc in ((8, 0) if "mma.sync" in ptx else (7, 5), (9, 0)):
            needs = toolchain.resources(kernel, signature, cc)
            if needs.stack_bytes and dtype != "float64":
                faults.append(f"{name} for {cc}: {needs}")
    assert faults == []
