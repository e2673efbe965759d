"""A user's NumPy function and its twin, behind `self.backend.run`."""

from typing import NamedTuple

import numpy as np
import pytest

import refnet
from refnet.core.backends import CPU, backend_named
from refnet.cpu.relu import relu_forward
from refnet.cuda import empty, implements, kernel_tools, to_device
from refnet.emulator import KernelError
from refnet.testing import check_parity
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
        (lambda x: (x, (np.ones(1),)), "returned a NumPy array"),
        (double, "the twin would hide double"),
        (lambda x, y: y, r"takes \(x, y\); expected the arguments of double, \(x\)"),
        (pick_kernel, "expected a Python function. A kernel goes in a function"),
    ],
)
def test_a_mistake_is_named(twin, message):
    with pytest.raises(TypeError, match=message):
        if twin:
            implements(double)(twin)
        backend_named("cuda").run(double, to_device([1.0]))


@pytest.mark.parametrize("container", [tuple, list])
def test_arrays_inside_a_container_are_widened(container, device):
    def squared(dy, kept):
        return [dy * (kept[0] * kept[0]) / 1000]

    @implements(squared)
    def squared_on_device(dy, kept):
        return [to_device(squared(np.asarray(dy), [np.asarray(kept[0])])[0])]

    backend = backend_named(device)
    dy, x = (backend.asarray(np.float16([value]), np.float16) for value in (1, 300))
    (y,) = backend.run(squared, dy, container([x]))
    assert (y.dtype, np.asarray(y).tolist()) == (np.float16, [90])


class Doubled(NamedTuple):
    x: object


@cuda.jit
def double_in_place_kernel(arrays):
    arrays.x[cuda.grid(1)] *= 2


def test_a_twin_that_changes_its_input_is_stopped(dtype):
    @implements(double)
    def double_on_device(x):
        launch(double_in_place_kernel)[1, len(x)](Doubled(x))
        return x

    with pytest.raises(ValueError, match="double_on_device changed an input"):
        backend_named("cuda").run(double, to_device(np.ones(3, dtype)))


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="expected the arguments of pick"):
        implements(pick)(lambda x, indices, factor: x)


@pytest.mark.parametrize("wrong", [pick_on_device, (1, 2)])
def test_run_takes_the_numpy_function(wrong):
    with pytest.raises(TypeError, match=r"expected run\(numpy_function"):
        CPU.run(wrong, np.ones(1))


@cuda.jit
def sum_in_order_kernel(x, first, y):
    total = 0.0
    for value in x[first:]:
        total += value
    y[0] = total


def layer_that_sums(dropped_terms):
    def total(x):
        return x.sum(keepdims=True)

    @implements(total)
    def total_on_device(x):
        y = empty(1, x.dtype)
        launch(sum_in_order_kernel)[1, 1](x, dropped_terms, y)
        return y

    class Total(refnet.Layer):
        def forward(self, x, *, train=False, seed=None):
            return self.backend.run(total, self.take_input(x)), None

        def backward(self, dy, cache):
            return (None,), {}

    return Total()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_twin_may_add_in_order_but_not_drop_a_term(dtype):
    """In float64 these equal terms lose more in order than any sum in blocks does."""
    x = np.full(8192, 0.1, dtype)
    check_parity(layer_that_sums(dropped_terms=0), x).assert_ok()
    assert not check_parity(layer_that_sums(dropped_terms=1), x).ok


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
    with pytest.raises(KernelError, match=r"launch\(kernel, max_instructions="):
        launch(count_to, max_instructions=50, emulated=True)[1, 1](100, total.copy())
    launch(count_to, max_instructions=None, emulated=True)[1, 1](100, total)
    assert total[0] == 4950
