"""y = w · w · x at w = 1 and x = 3, so the one weight's gradient is 6, however it is tied."""

import numpy as np
import pytest

from refnet import SGD, Layer, Linear, Sequential, Tape, clip_by_global_norm
from refnet.core.layer import nested
from tests.helpers import item


def one():
    return Linear(1, 1, bias=False, weight_init=1)


class OnTape(Layer):
    def __init__(self, a, b):
        self.a, self.b = a, b

    def forward(self, x, *, train=False, seed=None):
        tape = Tape(self, train, seed)
        return tape.finish(self.b(self.a(tape.input(x))))


class Passes:
    """A mixin, which is no Layer."""

    def forward(self, x, *, train=False, seed=None):
        hidden, a = self.a.forward(x)
        y, b = self.b.forward(hidden)
        return y, (a, b)

    def backward(self, dy, cache):
        (dhidden,), b = self.b.backward(dy, cache[1])
        dinputs, a = self.a.backward(dhidden, cache[0])
        return dinputs, nested(a=a, b=b)


class ByHand(Passes, OnTape):
    pass


@pytest.fixture(params=[Sequential, OnTape, ByHand, lambda a, b: Sequential(Sequential(a), b)])
def composite(request):
    return request.param


@pytest.fixture(params=["tie", "one child"])
def model(request, composite):
    if request.param == "one child":
        return composite(*[one()] * 2)
    model = composite(one(), one())
    gradients(model)  # Ties that are made after a backward pass count too.
    model.tie(*model.params)
    return model


def gradients(model):
    return model.backward([1], model.forward([3])[1])[1]


def test_a_tied_weight_is_clipped_once(model, device):
    model = model.on(device)
    grads = gradients(model)
    assert list(map(item, grads.values())) == [0, 6]
    accumulated = {name: (np.asarray(grad) + np.asarray(grad)) / 4 for name, grad in grads.items()}
    assert clip_by_global_norm(accumulated, 1)[1] == 3
    assert clip_by_global_norm(grads, 1, model)[1] == 6
    grads, norm = clip_by_global_norm(grads, 1.5)
    SGD(model, lr=1).step(grads)
    assert (norm, list(map(item, model.params.values()))) == (6, [-0.5, -0.5])


def test_steps_by_hand(model):
    grads = gradients(model)
    for name, weight in model.params.items():
        model.params[name] = weight - grads[name]
    assert list(map(item, model.params.values())) == [-5, -5]
    for name in grads:
        model.params[name] -= grads[name]
    assert list(map(item, model.params.values())) == [-11, -11]
    with pytest.raises(ValueError, match="are tied, but were given different values"):
        model.params = {name: weight - grads[name] for name, weight in model.params.items()}


def test_two_terms_of_a_sum_get_gradients_of_their_own():
    class Sum(Layer):
        def __init__(self):
            self.params = {"a": [0], "b": [0]}

        def forward(self, x, *, train=False, seed=None):
            tape = Tape(self, train, seed)
            return tape.finish(tape.input(x) + tape.param("a") + tape.param("b"))

    grads = gradients(Sum())
    for grad in grads.values():
        grad /= 2
    assert grads == {"a": 0.5, "b": 0.5}
