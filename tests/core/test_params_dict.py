"""Each way of changing `params` or `buffers` reaches the layer or raises."""

import copy
import operator

import numpy as np
import pytest

import refnet
from refnet import SGD, Adam, BatchNorm2d, Layer, LayerNorm, Linear, ReLU, Sequential
from tests.helpers import f32, item


class Users(Layer):
    def __init__(self):
        self.norm = BatchNorm2d(2)
        self.params, self.buffers = {"scale": [1, 2]}, {"count": 3}


def tied():
    model = Sequential(BatchNorm2d(2), BatchNorm2d(2))
    model.tie("0.weight", "1.weight")
    return model


LAYERS = {
    "leaf": lambda: BatchNorm2d(2),
    "composite": lambda: Sequential(ReLU(), Sequential(BatchNorm2d(2))),
    "user's": Users,
    "tied": tied,
    "one child twice": lambda: Sequential(*[BatchNorm2d(2)] * 2),
}
CHANGES = {
    "=": setattr,
    "|=": lambda m, what, new: setattr(m, what, operator.ior(getattr(m, what), new)),
    "|= on the dict": lambda m, what, new: operator.ior(getattr(m, what), new),
    "update": lambda m, what, new: getattr(m, what).update(new),
    "[]": lambda m, what, new: [operator.setitem(getattr(m, what), *pair) for pair in new.items()],
}


@pytest.fixture(params=LAYERS)
def layer(request, device):
    return LAYERS[request.param]().on(device)


@pytest.fixture(params=["params", "buffers"])
def what(request):
    return request.param


def contents(layer):
    arrays = layer.params | layer.buffers
    return {name: (array.dtype, np.asarray(array).tolist()) for name, array in arrays.items()}


@pytest.mark.parametrize("change", CHANGES)
def test_new_values_reach_the_layer_and_keep_its_dtype_and_ties(layer, what, change):
    new = {name: np.full(array.shape, 7.0) for name, array in getattr(layer, what).items()}
    expected = contents(layer) | {name: (np.float32, array.tolist()) for name, array in new.items()}
    names = layer._aliases()
    CHANGES[change](layer, what, new)
    assert contents(layer) == contents(layer.on("cpu")) == expected
    assert layer._aliases() == names


def test_what_cannot_reach_the_layer_raises(layer, what):
    before, arrays = contents(layer), getattr(layer, what)
    *_, name = arrays
    zeros = {name: np.zeros(array.shape) for name, array in arrays.items()}
    for removal in (lambda: arrays.pop(name), lambda: operator.delitem(arrays, name)):
        with pytest.raises(TypeError, match=f"{what} cannot be removed"):
            removal()
    for removal in (arrays.clear, arrays.popitem):
        with pytest.raises(TypeError, match=f"{what} cannot be removed"):
            removal()
    with pytest.raises(ValueError, match="the name is 'new'"):
        arrays.setdefault("new", [0])
    assert arrays.setdefault(name, [0]) is arrays[name]
    for wrong, message in [
        ({}, "lacks"),
        ({name: zeros[name]}, "lacks"),
        ({f"module.{name}": array for name, array in zeros.items()}, "has unknown"),
        (zeros | {name: np.zeros(5)}, "has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            setattr(layer, what, wrong)
    assert contents(layer) == before


def test_refnets_layers_take_no_new_names():
    for layer in (LayerNorm(1, affine=False), Sequential(Linear(1, 1)), Linear(1, 1, bias=False)):
        with pytest.raises(ValueError, match=r"has unknown \[.*'bias'\]"):
            layer.params = {"weight": [[1]], "bias": [1]}
    with pytest.raises(AttributeError, match=r"write layer.params\['weight'\] = values"):
        Linear(1, 1).weight = f32([[1]])


def test_a_subclass_declares_more_or_other_parameters():
    class Scaled(Sequential):
        def __init__(self):
            super().__init__(Linear(1, 1, bias=False))
            self.params = {**self.params, "0.weight": [[2]], "scale": [3]}
            self.head = Linear(1, 1, bias=False, weight_init=4)
            self.first = self.layers[0]

    class Wider(Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.params = {"weight": np.ones((1, 1), np.float64)}

    params = {name: item(param) for name, param in Scaled().params.items()}
    assert params == {"scale": 3, "0.weight": 2, "head.weight": 4}
    assert contents(Wider()) == {"weight": (np.float64, [[1]])}


def test_writing_into_an_array_reaches_the_layer_until_the_array_is_replaced():
    model = Sequential(Linear(1, 1, bias=False, weight_init=9))
    weight, twin = model.params["0.weight"], copy.copy(model.layers[0])
    for expected in (7, 5):
        weight -= 1
        model.params["0.weight"] -= 1
        assert model.forward([1])[0] == expected
    assert twin([1]) == 9
    SGD(model, lr=1).step({"0.weight": [[1]]})
    with pytest.raises(ValueError, match="read-only"):
        weight -= 1


def test_a_child_from_the_other_back_end_is_refused():
    model = refnet.GLU(1).on("cuda")
    with pytest.raises(ValueError, match=r"gate is on cpu; .* child.on\('cuda'\)"):
        model.gate = Linear(1, 1)
    model.extra = []
    model.extra.append(Linear(1, 1))
    for change in (model.load_params, SGD(model, lr=1).step):
        with pytest.raises(ValueError, match=r"'extra.0.weight' is on the other back end"):
            change(model.params)


def test_an_optimiser_does_not_apply_its_state_to_a_new_child():
    model = refnet.GLU(1)
    optimizer = Adam(model)
    model.gate = Linear(1, 1)  # There is no state yet.
    optimizer.step(model.params)
    model.params = model.params | {"gate.bias": [1]}
    optimizer.step(model.params)
    model.gate = Linear(1, 1)
    with pytest.raises(ValueError, match=r"\['gate.weight', 'gate.bias'\] replaced"):
        optimizer.step(model.params)


def test_an_optimiser_of_the_original_refuses_the_gradients_of_a_cuda_copy():
    layer = Linear(1, 1)
    with pytest.raises(TypeError, match="make the optimiser after calling it"):
        SGD(layer, lr=1).step(layer.on("cuda").params)
