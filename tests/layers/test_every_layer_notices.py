"""Each test in test_every_layer.py fails on a layer that has the fault which it is there for."""

import inspect

import numpy as np
import pytest

import refnet
from refnet.cuda.runtime.choice import current_executor
from refnet.testing.spec import Example
from tests.layers import test_every_layer as every_layer


class GivesNaN(refnet.Softmax):
    def forward(self, x, **options):
        return super().forward(np.asarray(x) * x.dtype.type("nan"), **options)


class IgnoresItsInput(refnet.Tanh):
    def forward(self, x, **options):
        return super().forward(np.full(x.shape, 100, x.dtype), **options)


class HasNoInputGradient(refnet.RMSNorm):
    def __init__(self):
        super().__init__(4)

    def backward(self, dy, cache):
        return (None,), super().backward(dy, cache)[1]


class ReturnsGradientsOnTheHost(refnet.Tanh):
    def backward(self, dy, cache):
        return tuple(map(np.asarray, super().backward(dy, cache)[0])), {}


class ReadsDyInMemoryOrder(refnet.Tanh):
    def backward(self, dy, cache):
        return super().backward(dy.ravel("K").reshape(dy.shape), cache)


class OverwritesDy(refnet.Tanh):
    def backward(self, dy, cache):
        (dx,), grads = super().backward(dy, cache)
        dy[...] = dx
        return (dx,), grads


class OverwritesADeviceInput(refnet.Tanh):
    def forward(self, x, **options):
        x = self.take_input(x)
        y, cache = super().forward(np.asarray(x).copy(), **options)
        if self.device == "cuda":
            current_executor().copy(y._buffer, x._buffer)
        return y, cache


class DropsGradientsOfAnEmptyBatch(refnet.RMSNorm):
    def __init__(self):
        super().__init__(4)

    def backward(self, dy, cache):
        dinputs, grads = super().backward(dy, cache)
        return dinputs, grads if dy.size else {}


class KeepsItsLastCacheOnTheClass(refnet.Softmax):
    def forward(self, x, **options):
        y, cache = super().forward(x, **options)
        type(self).last = cache
        return y, cache

    def backward(self, dy, cache):
        return super().backward(dy, type(self).last)


class CountsItsCalls(refnet.Tanh):
    calls = 0

    def forward(self, x, **options):
        self.calls += 1
        return super().forward(x, **options)


FAULTS = [
    (GivesNaN, "cuda", "test_parity"),
    (GivesNaN, "cpu", "test_any_memory_layout_gives_the_same_bits"),
    (IgnoresItsInput, "cpu", "test_the_output_depends_on_every_input"),
    (HasNoInputGradient, "cpu", "test_gradients"),
    (ReturnsGradientsOnTheHost, "cuda", "test_shapes_dtypes_and_names"),
    (ReadsDyInMemoryOrder, "cpu", "test_any_memory_layout_gives_the_same_bits"),
    (OverwritesDy, "cpu", "test_no_input_or_parameter_changes"),
    (OverwritesADeviceInput, "cuda", "test_no_input_or_parameter_changes"),
    (DropsGradientsOfAnEmptyBatch, "cpu", "test_an_empty_batch"),
    (KeepsItsLastCacheOnTheClass, "cpu", "test_one_call_does_not_affect_another"),
    (KeepsItsLastCacheOnTheClass, "cpu", "test_nothing_from_a_call_is_kept"),
    (CountsItsCalls, "cpu", "test_nothing_from_a_call_is_kept"),
]


def run_on(name, test, device):
    given = {"example": Example("", [(3, 4)], name=name), "device": device, "dtype": "float32"}
    given["kernels"] = None
    test(**{parameter: given[parameter] for parameter in inspect.signature(test).parameters})


@pytest.mark.parametrize(("faulty", "device", "test"), FAULTS)
def test_a_planted_fault_is_noticed(faulty, device, test, monkeypatch):
    monkeypatch.setitem(refnet.LAYERS, "faulty", faulty)
    run_on("tanh", getattr(every_layer, test), device)
    with pytest.raises(AssertionError):
        run_on("faulty", getattr(every_layer, test), device)
