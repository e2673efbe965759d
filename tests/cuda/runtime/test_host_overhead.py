"""On a GPU a small layer waits for Python, so the calls of a warm forward pass are counted."""

import numpy as np
import pytest

import refnet
from refnet.cuda import to_device
from tests.helpers import python_calls

BUDGETS = {
    "rms_norm": (refnet.RMSNorm(64), 30),
    "grn": (refnet.GatedResidualNetwork(64, 64, 64), 250),
}


@pytest.mark.parametrize("place", [to_device, np.asarray], ids=["device", "host"])
@pytest.mark.parametrize("shape", [(8, 64), (2, 4, 64)], ids=str)
@pytest.mark.parametrize("name", BUDGETS)
@pytest.mark.nvidia
def test_python_calls_of_a_warm_forward_pass(name, shape, place):
    layer, budget = BUDGETS[name]
    layer, x = layer.on("cuda"), place(np.ones(shape, np.float32))
    layer(x, train=True, seed=0)
    calls = python_calls(lambda: layer(x, train=True, seed=0))
    print(f"{name} on a {type(x).__name__} of shape {shape}: {calls} calls")
    assert calls <= budget
