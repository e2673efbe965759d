"""A user's NumPy function and its twin, behind `self.backend.run`."""

import numpy as np
import pytest

import refnet
from refnet.core.backends import CPU, backend_named
from refnet.cpu.relu import relu_forward
from refnet.cuda import empty, implements, kernel_tools, to_device
from refnet.emulator import KernelError
from tests.helpers import assert_close

cuda, launch = kernel_tools()


@pytest.fixture(autouse=True)
def _forget_twins():
    before = dict(refnet.cuda.twins.TWINS)
    yield
    refnet.cuda.twins.TWINS.clear()
    refnet.cuda.twins.TWINS.update(before)


def pick(indices, x, factor=3.0):
    y = x[indices] * factor
    return y, indices + 1, (y,)


@cuda.jit
def pick_kernel(indices, x, factor, y, following):
    i = cuda.grid(1)
    if i < len(indices):
        y[i], following[i] = x[indices[i]] * factor, indices[i] + 1


@implements(pick)
def pick_on_device(positions, values, factor):
    y, following = empty(len(positions), values.dtype), empty(len(positions), np.int64)
    launch(pick_kernel)[1, 32](positions, values, factor, y, following)
    return y, following, (y,)


def test_both_back_ends_widen_round_and_leave_integers_and_statistics(dtype, kernels):
    indices, x = np.array([2, 0]), np.array([0.5, 9, 1.25], dtype)
    on_cuda = backend_named("cuda", kernels).run(pick, to_device(indices), x=to_device(x))
    for y, following, (statistic,) in CPU.run(pick, indices, x=x), on_cuda:
        assert (y.dtype, following.dtype) == (dtype, np.int64)
        assert statistic.dtype == np.promote_types(dtype, np.float32)
        assert_close(y, [3.75, 1.5], rtol=0)
        assert np.asarray(following).tolist() == [3, 1]


def test_a_twin_takes_the_place_of_a_built_in_kernel(kernels):
    implements(relu_forward)(lambda x: x)
    assert np.asarray(refnet.ReLU().on("cuda", kernels)([-1.0])).tolist() == [-1]


def double(x):
    return 2 * x


@pytest.mark.parametrize(
    ("twin", "message"),
    [
        (None, r"double has no twin .* @refnet.cuda.implements\(double\)"),
        (lambda x: None, "returned nothing"),
        (lambda x: 2 * np.asarray(x), "returned a NumPy array"),
        (lambda x, y: y, r"takes \(x, y\); expected the arguments of double, \(x\)"),
        (pick_kernel, "expected a Python function. A kernel goes in a function"),
    ],
)
def test_a_mistake_is_named(twin, message):
    with pytest.raises(TypeError, match=message):
        if twin:
            implements(double)(twin)
        backend_named("cuda").run(double, to_device([1.0]))


def test_len_is_that_of_the_first_axis():
    assert [len(empty(shape, np.float32)) for shape in [(3, 2), (0, 2)]] == [3, 0]
    with pytest.raises(TypeError, match="needs an axis"):
        len(empty((), np.float32))


@cuda.jit
def count_to(n, total):
    for i in range(n):
        total[0] += i


def test_the_launcher_takes_the_limit_that_its_error_names():
    total = np.zeros(1)
    with pytest.raises(KernelError, match="max_instructions="):
        launch(count_to, max_instructions=50, emulated=True)[1, 1](100, total.copy())
    launch(count_to, max_instructions=None, emulated=True)[1, 1](100, total)
    assert total[0] == 4950
