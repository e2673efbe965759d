"""Writing into an input, an output or a weight between the two passes changes no gradient."""

import copy
import tracemalloc

import numpy as np
import pytest

import refnet
from refnet import SGD, Layer, Linear, Sequential, Softmax, Tape
from refnet.testing.examples import examples
from tests.helpers import f32, ones_like

EXAMPLES = list({repr(example.build("float32")[0]): example for example in examples()}.values())


def assert_undisturbed(layer, *inputs, train=True, earlier=()):
    y, cache = layer.forward(*inputs, train=train, seed=0)
    dy = ones_like(y) if isinstance(y, tuple) else np.cos(np.arange(y.size)).reshape(y.shape)
    expected = copy.deepcopy(layer.backward(dy, cache))
    outputs = y if isinstance(y, tuple) else (y,)
    for array in (*inputs, *outputs, *earlier, *layer.params.values(), *layer.buffers.values()):
        np.asarray(array)[...] = 0
    np.testing.assert_equal(layer.backward(dy, cache), expected)


@pytest.mark.parametrize("train", [False, True])
def test_every_layer(train):
    for example in EXAMPLES:
        for params_are_read_first in (False, True):
            layer, inputs = example.build("float32")
            layer, inputs = layer.on("cpu"), [np.array(x) for x in inputs]
            earlier = layer.params.values() if params_are_read_first else ()
            assert_undisturbed(layer, *inputs, train=train, earlier=earlier)


def test_another_librarys_array():
    assert_undisturbed(Sequential(Linear(2, 2)), memoryview(f32([1, 2])))


def test_an_option_that_is_an_array():
    loss = refnet.SoftmaxCrossEntropy(class_weight=[1, 2])
    assert_undisturbed(loss, np.array([[1.0, 2]]), np.array([1]), earlier=[loss.class_weight])


def test_a_users_layer_in_numpy():
    class Scale(Layer):
        def __init__(self):
            self.params = {"a": [2, 3]}

        def forward(self, x, *, train=False, seed=None):
            return x * self.params["a"], (x, self.params["a"])

        def backward(self, dy, cache):
            return (dy * cache[1],), {"a": dy * cache[0]}

    assert_undisturbed(Scale(), f32([4, 5]))


def test_a_users_tape():
    class Masked(Layer):
        def __init__(self):
            self.params, self.mask, self.softmax = {"a": [2, 3]}, f32([1, 2]), Softmax()

        def forward(self, x, *, train=False, seed=None):
            tape = Tape(self, train, seed)
            x = tape.input(x) * tape.param("a") * tape.constant(self.mask)
            return tape.finish(self.softmax(x))

    layer = Masked()
    assert_undisturbed(layer, f32([1, 0.5]), earlier=[layer.mask])


def test_a_users_forward_may_write_into_what_it_gave_a_child():
    class Residual(Layer):
        def __init__(self):
            self.fc = Linear(1, 1, bias=False, weight_init=2)

        def forward(self, x, *, train=False, seed=None):
            hidden = x + 1
            update, cache = self.fc.forward(hidden)
            hidden += update
            return hidden, cache

    layer = Residual()
    assert layer.fc.backward([1], layer.forward(f32([2]))[1])[1]["weight"] == 3


def test_refnets_children_and_a_plain_call_copy_nothing():
    x, model = f32([1, 2]), Sequential(Softmax(), Linear(2, 2))
    softmax, linear = model.forward(x)[1].layers
    assert linear.x is softmax.y
    assert Sequential(refnet.Dropout())(x) is x


def test_a_loop_with_an_optimiser_copies_no_weight():
    layer, x = Linear(300, 300), np.ones(300, np.float32)
    SGD(layer, lr=0.1).step(layer.params)
    tracemalloc.start()
    try:
        layer.forward(x)
        assert tracemalloc.get_traced_memory()[1] < 300 * 300
    finally:
        tracemalloc.stop()


class DoubleInPlace(Layer):
    def forward(self, x, *, train=False, seed=None):
        x *= 2
        return x, None

    def backward(self, dy, cache):
        return (2 * np.asarray(dy),), {}


def test_a_users_layer_cannot_write_into_the_cache_of_the_layer_before_it():
    model = Sequential(Softmax(), DoubleInPlace())
    _, cache = model.forward(f32([0, 0]))
    assert model.backward(f32([1, 0]), cache)[0][0].tolist() == [0.5, -0.5]


def test_outputs_in_a_list_or_a_dict_are_copies():
    class Exp(Layer):
        def forward(self, x):
            return {"all": [y := np.exp(x)]}, y

    outputs, cache = Exp().forward(f32([0]))
    outputs["all"][0] += 1
    assert cache == 1
