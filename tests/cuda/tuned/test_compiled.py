"""What the compiler makes of the kernels."""

import re

import numpy as np
import pytest

import refnet
from refnet.compiler.numba import toolchain
from refnet.compiler.numba.cache import cached_ptx
from refnet.compiler.numba.cache_key import cache_key
from refnet.emulator import profile
from refnet.testing.examples import examples
from tests.helpers import run


def compiled(launches):
    variants = {(kernel, tuple(map(toolchain.type_of, args))) for kernel, _, args in launches}
    return {variant: cached_ptx(*variant, (8, 0)) for variant in variants}


@pytest.mark.parametrize(
    "layer", [refnet.Softmax(), refnet.Tanh(), refnet.LayerNorm(1024)], ids=repr
)
def test_aligned_rows_move_128_bits_at_a_time(layer, dtype, launches):
    layer.astype(dtype).on("cuda")(np.ones((2, 1024), dtype))
    (ptx,) = compiled(launches).values()
    for opcode in ("ld", "st"):
        assert re.search(rf"{opcode}\.global\.(v4\.[fub]32|v2\.[fb]64)", ptx)


def test_a_profile_calls_an_activations_kernel_by_its_formula():
    with profile() as p:
        run(refnet.Tanh().on("cuda"), np.ones(8, np.float32))
    names = re.findall(r"tanh\w*", repr(p.resources()))
    assert names == ["tanh_forward_kernel", "tanh_backward_kernel"]
    assert p.arrays.keys() == {"x", "y", "dy", "dx"}


def test_cross_entropy_stores_nothing_as_large_as_its_logits(launches):
    refnet.SoftmaxCrossEntropy().on("cuda")(np.ones((4, 1000), np.float32), [0, 1, 2, 3])
    sizes = [arg.size for _, _, args in launches for arg in args if getattr(arg, "ndim", 0)]
    assert [size for size in sizes if size > 4] == [4000]


@pytest.mark.thorough
def test_every_kernel_can_be_cached(launches):
    for example in examples(tiny=True):
        layer, inputs = example.build("float32")
        run(layer.on("cuda"), *inputs, train=True)
    assert all(cache_key(kernel, ()) for kernel in {kernel for kernel, _, _ in launches})
