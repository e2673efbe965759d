"""The choice of executor. Numba fixes its mode on import, so each test has its own process."""

import re

import pytest

from refnet.cuda import executor
from tests.helpers import python

CHOOSE = "import refnet; print(refnet.cuda.executor()); refnet.ReLU().on('cuda')"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
NO_COMPILER = "import sys; sys.modules['numba_cuda'] = None; "


@pytest.mark.parametrize(
    ("prelude", "environment", "expected"),
    [
        ("", NO_GPU, "emulator"),
        ("from numba import cuda; ", NO_GPU, "emulator"),
        ("", {"NUMBA_ENABLE_CUDASIM": "1"}, "simulator"),
        ("import numba; ", {"REFNET_EXECUTOR": "simulator"}, "simulator"),
        (NO_COMPILER, {}, "emulator"),
    ],
)
@pytest.mark.thorough
def test_the_first_available_is_chosen_and_announced_once(prelude, environment, expected):
    done = python("-W", "ignore", "-c", prelude + CHOOSE, **environment)
    assert done.stdout.strip() == expected, done.stderr
    (notice,) = done.stderr.splitlines()
    assert f"using the {expected}" in notice


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prelude", "environment", "message"),
    [
        ("", {"REFNET_EXECUTOR": "gpu", **NO_GPU}, "no NVIDIA GPU|not installed"),
        ("", {"REFNET_EXECUTOR": "tpu"}, "is 'tpu'; expected gpu, emulator or simulator"),
        ("", {"REFNET_EXECUTOR": "emulator", "NUMBA_ENABLE_CUDASIM": "1"}, "in simulator mode"),
        (NO_COMPILER, {"REFNET_EXECUTOR": "gpu"}, r'pip install ".\[cu13\]"'),
        ("from numba import cuda; ", {"REFNET_EXECUTOR": "simulator"}, "Move the line"),
    ],
)
def test_a_forced_executor_fails_rather_than_fall_back(prelude, environment, message):
    done = python("-c", prelude + CHOOSE, **environment)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(message, done.stderr)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prelude", "environment", "message"),
    [
        (NO_COMPILER, {}, 'pip install ".[cu13]"'),
        ("", {"REFNET_EXECUTOR": "simulator"}, "the simulator runs only the plain ones"),
    ],
)
def test_tuned_kernels_are_refused_where_they_cannot_run(prelude, environment, message):
    script = "import refnet; print(refnet.ReLU().on('cuda').backend.kernels); "
    done = python("-c", f"{prelude}{script}refnet.ReLU().on('cuda', 'tuned')", **environment)
    assert (done.returncode, done.stdout) == (1, "plain\n")
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.thorough
def test_every_layer_on_the_simulator():
    """In 16 bits, so that the kernels which convert run as well."""
    done = python("-m", "refnet", "parity", "--dtype", "bfloat16", REFNET_EXECUTOR="simulator")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cuda (simulator, plain kernels)" in done.stdout


@pytest.mark.thorough
def test_a_breakpoint_stops_in_a_kernel_on_the_simulator():
    script = """
import sys, numpy as np, refnet
cuda, launch = refnet.cuda.kernel_tools()
sys.breakpointhook = lambda: print(sys._getframe(1).f_locals["total"])

@cuda.jit
def kernel(x):
    total = x[cuda.grid(1)] + 1
    if cuda.grid(1) == 2:
        breakpoint()

launch(kernel)[1, 4](np.arange(4.0))
"""
    done = python("-c", script, REFNET_EXECUTOR="simulator")
    assert done.stdout == "3.0\n", done.stderr


@pytest.mark.thorough
def test_infinities_and_optimizers_on_the_simulator():
    script = """
import numpy as np, refnet
from refnet.testing import check_parity
x = np.float32([np.linspace(-1000, 1000, 601), np.full(601, -np.inf)])
for layer in refnet.Softmax(), refnet.LogSoftmax(), refnet.ELU():
    check_parity(layer, x).assert_ok()
layer = refnet.Linear(1, 1, bias=False, weight_init=1).astype("float16").on("cuda")
refnet.Adam(layer, lr=0.25).step({"weight": refnet.cuda.to_device([[3]])})
loss = refnet.SoftmaxCrossEntropy().on("cuda")([0, -np.inf], refnet.cuda.to_device(1))
print(float(layer.params["weight"]), float(loss))
"""
    done = python("-W", "error::RuntimeWarning", "-c", script, REFNET_EXECUTOR="simulator")
    assert done.stdout.split() == ["0.75", "inf"], done.stderr


@pytest.mark.thorough
def test_compiling_without_np_row_stack(tmp_path):
    script = """
import numpy as np
vars(np).pop("row_stack", None)
import refnet
print(np.asarray(refnet.Softmax().on("cuda")([0, 0])))
"""
    done = python("-c", script, REFNET_CACHE_DIR=str(tmp_path), REFNET_EXECUTOR=executor())
    assert done.stdout.strip() == "[0.5 0.5]", done.stderr


@pytest.mark.nvidia
def test_only_the_emulator_executor_imports_the_emulator():
    """The simulator takes a GPU's path through the layers. The GPU's own modules are imported."""
    script = """
import sys, numpy as np, refnet, refnet.benchmark.measure, refnet.cli, refnet.plot
from refnet.testing import check_gradients, check_parity
x = np.float64([[1, -2]])
check_parity(refnet.Tanh(), x).assert_ok()
check_gradients(refnet.Tanh().on("cuda"), x).assert_ok()
cuda, launch = refnet.cuda.kernel_tools()
launch(cuda.jit(lambda x: None))[1, 1](x)
refnet.cuda.empty_cache()
import refnet.cuda.runtime.gpu_executor
print([name for name in sys.modules if name.startswith("refnet.emulator")])
"""
    done = python("-c", script, REFNET_EXECUTOR="simulator")
    assert done.stdout.strip() == "[]", done.stderr
