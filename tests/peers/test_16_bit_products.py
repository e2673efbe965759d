"""A 16-bit Linear layer against PyTorch's, which also sums in float32 and rounds once."""

import numpy as np
import pytest

import refnet
from refnet._util.dtypes import as_dtype, finfo
from refnet.testing.numerics.tensors import to_host, to_torch
from tests.helpers import assert_close, run


@pytest.mark.thorough(dtype=["float16"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_ragged_linear_layer(dtype, torch, rng):
    layer, dtype = refnet.Linear(203, 75, seed=0).astype(dtype), as_dtype(dtype)
    x, dy = (rng.normal(size=(37, width)).astype(dtype) for width in (203, 75))
    y, (dx,), grads = run(layer.on("cuda"), x, dy=dy)

    leaves = [to_torch(a, "cpu").requires_grad_() for a in (x, *layer.params.values())]
    their_y = torch.nn.functional.linear(*leaves)
    theirs = (their_y, *torch.autograd.grad(their_y, leaves, to_torch(dy, "cpu")))
    for got, expected in zip((y, dx, *grads.values()), theirs, strict=True):
        # Sums in another order can round to the neighbouring number.
        assert_close(got, to_host(expected).astype(np.float64), float(finfo(dtype).eps), atol=1e-5)
