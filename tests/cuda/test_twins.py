"""cpu/ and cuda/tuned/ are there to be read side by side, and the kernels compute for themselves.

Each check is also run on planted faults, to show that it can fail.
"""

import importlib
import inspect
from dataclasses import dataclass

import numpy as np
import pytest

import refnet
from refnet import cpu
from refnet._util.dtypes import is_float_type
from refnet.core.backends import CUDA
from refnet.cpu import flash_attention
from refnet.cpu.attention import attention_forward
from refnet.cpu.matmul import matmul
from refnet.cpu.tanh import tanh_forward
from refnet.cuda import DeviceArray, to_device, tuned
from refnet.cuda.runtime.arrays import empty_like
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.tuned import tanh as cuda_tanh
from refnet.cuda.tuned.device.elementwise import apply_forward
from refnet.cuda.tuned.device.tensor_cores import has_tensor_cores
from refnet.testing.examples import examples
from tests.helpers import ROOT


def outline(package):
    """The arguments and docstring of each exported function, by file and name."""
    found = {}
    for path in (ROOT / package.__name__.replace(".", "/")).glob("[a-z]*.py"):
        if path.stem in ("primitives", "moments", "convert", "sorting"):  # These hold helpers.
            continue
        module = importlib.import_module(f"{package.__name__}.{path.stem}")
        for name in module.__all__:
            function = getattr(module, name)
            assert function.__module__ == module.__name__, f"{name} is defined elsewhere"
            parameters = inspect.signature(function).parameters.values()
            arguments = [(p.name, p.kind, p.default) for p in parameters]
            found[path.stem, name] = (arguments, function.__doc__)
    return found


def test_the_same_files_functions_arguments_and_formulas():
    assert outline(cpu) == outline(tuned)


def posing_as_tanh_forward(function, doc=tanh_forward.__doc__):
    function.__module__, function.__doc__ = cuda_tanh.__name__, doc
    return function


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("cuda.tuned.tanh.__all__", ["tanh_forward"]),
        ("cpu.tanh.__all__", ["tanh_forward"]),
        ("cuda.tuned.tanh.tanh_forward", tanh_forward),
        ("cuda.tuned.tanh.tanh_forward", posing_as_tanh_forward(lambda v: v)),
        ("cuda.tuned.tanh.tanh_forward", posing_as_tanh_forward(lambda x=None: x)),
        ("cuda.tuned.tanh.tanh_forward", posing_as_tanh_forward(lambda *, x: x)),
        ("cuda.tuned.tanh.tanh_forward", posing_as_tanh_forward(lambda x: x, doc="y = x.")),
    ],
    ids=["not in cuda", "not in cpu", "re-exported", "argument", "default", "kind", "formula"],
)
def test_twins_that_differ_are_noticed(target, value, monkeypatch):
    monkeypatch.setattr(f"refnet.{target}", value)
    with pytest.raises(AssertionError):
        test_the_same_files_functions_arguments_and_formulas()


@dataclass
class EmptyBuffer:
    """Device memory that holds no values, so that no code on the host can compute with them."""

    dtype: np.dtype
    uploaded: bool = False
    seen_by_a_kernel: bool = False


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


@pytest.fixture
def checked_functions(monkeypatch):
    """Run the cuda back end on empty buffers, and check where each function's results came from.

    This is the set of the names of the functions that have been checked so far.
    """
    names, uploads, real_run = set(), [], CUDA.run

    def upload(host):
        uploads.append(host.shape)
        return EmptyBuffer(host.dtype, uploaded=True)

    def download(buffer):
        raise AssertionError("a device array was read on the host")

    def launch(kernel, configuration, args):
        for arg in leaves(args):
            if isinstance(arg, EmptyBuffer):
                arg.seen_by_a_kernel = True

    def run(function, *args, **options):
        uploads.clear()
        results = real_run(function, *args, **options)
        assert not uploads, "values came from the host"
        for result in leaves(results):
            assert isinstance(result, DeviceArray), "a result is on the host"
            assert result._buffer.seen_by_a_kernel, "no kernel was given a result to fill"
        names.add(function.__name__)
        return results

    monkeypatch.setattr(current_executor(), "allocate", lambda _, dtype: (EmptyBuffer(dtype), None))
    for method in (upload, download, launch):
        monkeypatch.setattr(current_executor(), method.__name__, method)
    monkeypatch.setitem(vars(CUDA), "run", run)
    return names


def train_one_step(layer, *inputs):
    """Labels stay on the host, where they can be validated without reading the device."""
    layer = layer.on("cuda")
    inputs = [to_device(x) if is_float_type(np.asarray(x).dtype) else x for x in inputs]
    y, cache = layer.forward(*inputs, train=True)
    dinputs, grads = layer.backward(y, cache)
    for result in leaves([y, dinputs, list(grads.values())]):
        assert not result._buffer.uploaded, "a layer's result came from the host"
    if grads:
        refnet.SGD(layer, 0.1).step(grads)
        refnet.Adam(layer).step(grads)


def test_every_cuda_function_computes_in_kernels_alone(dtype, checked_functions):
    for example in examples():
        layer, inputs = example.build(dtype.name)
        train_one_step(layer, *inputs)
    square = to_device(np.ones((2, 2), dtype))
    # The layers reach these two only through other functions.
    CUDA.run(matmul, square, square)
    no_offset_window_or_mask = [None] * 4
    CUDA.run(attention_forward, *[square.reshape(1, 2, 2)] * 3, 1.0, *no_offset_window_or_mask)
    if has_tensor_cores(dtype):  # Narrow heads take flash attention, and wide ones the formula.
        train_one_step(refnet.Attention(), *[np.ones((2, 129), dtype)] * 3)
    unused = set() if has_tensor_cores(dtype) else set(flash_attention.__all__)
    assert checked_functions == {name for _, name in outline(cpu)} - unused


def after_a_launch(compute):
    """A fault that launches the right kernel, and then returns something else."""

    def faulty(formula, x):
        apply_forward(formula, x)
        return compute(x)

    return faulty


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: to_device(tanh_forward(np.asarray(x))), "read on the host"),
        (lambda x: to_device(np.tanh(np.asarray(x))), "read on the host"),
        (lambda x: DeviceArray(np.tanh(x._buffer), x.shape), "EmptyBuffer"),
        (lambda x: to_device(np.ones(x.shape, x.dtype)), "came from the host"),
        (lambda x: np.ones(x.shape, x.dtype), "is on the host"),
        (empty_like, "no kernel"),
    ],
    ids=["refnet.cpu", "NumPy", "the emulator's memory", "upload", "host array", "never written"],
)
def test_computing_on_the_host_is_noticed(fault, message, checked_functions, monkeypatch):
    x = np.ones(3, np.float32)
    train_one_step(refnet.Tanh(), x)
    monkeypatch.setattr(cuda_tanh, "apply_forward", after_a_launch(fault))
    with pytest.raises((AssertionError, TypeError), match=message):
        train_one_step(refnet.Tanh(), x)
