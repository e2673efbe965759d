"""What `Layer` does around a subclass's methods leaves the usual ways of writing one intact."""

import numpy as np
import pytest

from refnet import Layer, Linear


def test_mixins_keep_pythons_order_of_methods():
    class Identity:
        def forward(self, x):
            return x, None

    class Negation(Identity):
        def forward(self, x):
            return -x, None

    class Base(Identity, Layer):
        pass

    class Both(Base, Negation):
        pass

    assert (Base()(np.ones(1)), Both()(np.ones(1))) == (1, -1)


def test_a_loop_over_gradients_trains_a_tied_weight_in_whatever_order_backward_lists_them():
    class Twice(Layer):
        def __init__(self):
            self.a, self.b = (Linear(1, 1, bias=False, weight_init=1) for _ in range(2))
            self.tie("a.weight", "b.weight")

        def forward(self, x):
            hidden, first = self.a.forward(x)
            y, second = self.b.forward(hidden)
            return y, (first, second)

        def backward(self, dy, cache):
            (dhidden,), of_b = self.b.backward(dy, cache[1])
            dx, of_a = self.a.backward(dhidden, cache[0])
            return dx, {"b.weight": of_b["weight"], "a.weight": of_a["weight"]}

    model = Twice()
    grads, old = model.backward([1], model.forward([3])[1])[1], model.params.copy()
    for name, grad in grads.items():
        model.params[name] = old[name] - grad / 8
    assert model.params["a.weight"] == 1 - 6 / 8  # y = 3 w², whose slope at w = 1 is 6


def test_init_may_declare_more_parameters_and_keeps_the_ties_so_far():
    class Scaled(Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.params |= {"gain": np.ones(2, np.float32)}
            self.tie("gain", "bias")
            self.params |= {"shift": np.zeros(2, np.float32)}

    layer = Scaled()
    assert list(layer.params) == ["weight", "bias", "gain", "shift"]
    assert layer.params["gain"] is layer.params["bias"]
    with pytest.raises(AttributeError, match=r"write layer.params\['weight'\] = values"):
        layer.weight = np.zeros((2, 2))
