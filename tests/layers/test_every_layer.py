"""What holds for all layers, over the examples that `refnet parity` uses."""

import pickle

import numpy as np
import pytest

import refnet
from refnet.testing import check_gradients, check_parity
from refnet.testing.examples import examples
from tests.helpers import ones_like, parts_of, run, shape_of


def each_example(tiny):
    return pytest.mark.parametrize("example", examples(tiny), ids=lambda c: f"{c.name}-{c.note}")


def flatten(results):
    y, dinputs, grads = results
    return [*parts_of(y), *(dx for dx in dinputs if dx is not None), *grads.values()]


def assert_same_bits(first, second):
    for a, b in zip(flatten(first), flatten(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_every_registered_layer_has_an_example():
    built_in = {name for name, cls in refnet.LAYERS.items() if cls.__module__.startswith("refnet")}
    assert {example.name for example in examples()} == built_in


@each_example(tiny=False)
@pytest.mark.thorough(dtype=["float32"])
def test_parity(example, dtype):
    layer, inputs = example.build(dtype)
    check_parity(layer, *inputs).assert_ok()


@each_example(tiny=True)
def test_gradients(example, device):
    layer, inputs = example.build("float64")
    check_gradients(layer.on(device), *inputs).assert_ok()


@each_example(tiny=True)
def test_shapes_dtypes_and_names(example, device):
    layer, inputs = example.build("float16")
    layer = layer.on(device)
    y, cache = layer.forward(*inputs, train=True)
    dinputs, grads = layer.backward(ones_like(y), cache)

    for part in parts_of(y):
        assert isinstance(part, np.ndarray if device == "cpu" else refnet.cuda.DeviceArray)
        assert part.dtype == "float16"
    assert shape_of(y) == layer.output_shape(*shape_of(inputs))
    assert f"{cache._fields[0]}=" in repr(cache)
    assert (dinputs[0] is None) == (inputs[0].dtype.kind == "i")
    for dx, x in zip(dinputs, inputs, strict=True):
        assert dx is None or (dx.shape, dx.dtype) == (x.shape, "float16")
    assert [(name, g.shape, g.dtype) for name, g in grads.items()] == [
        (name, p.shape, p.dtype) for name, p in layer.params.items()
    ]


@each_example(tiny=True)
def test_any_memory_layout_gives_the_same_bits_and_no_input_changes(example, device):
    layer, inputs = example.build("float32")
    layer = layer.on(device)
    for x in inputs:
        x.flags.writeable = False
    expected = run(layer, *inputs, train=True, seed=5)
    for disguise in (
        np.asfortranarray,
        lambda x: np.repeat(x[::-1], 2, axis=-1)[::-1][..., ::-1][..., ::2][..., ::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
    ):
        disguised = [disguise(x) for x in inputs]
        assert all(map(np.array_equal, disguised, inputs))
        assert_same_bits(run(layer, *disguised, train=True, seed=5), expected)


@each_example(tiny=True)
def test_an_empty_batch(example, device):
    layer, inputs = example.build("float32")
    inputs = [x[:0] for x in inputs]
    y, dinputs, grads = run(layer.on(device), *inputs, train=True)
    assert shape_of(y) == layer.output_shape(*(x.shape for x in inputs))
    assert all(dx is None or dx.shape == x.shape for dx, x in zip(dinputs, inputs, strict=True))
    assert not any(part.any() for part in parts_of(y))
    assert not any(grad.any() for grad in grads.values())


@each_example(tiny=True)
def test_nothing_from_one_call_stays_on_the_layer(example):
    layer, (x, *others) = example.build("float32")
    before = pickle.dumps(layer)
    expected = run(layer, x, *others, train=True, seed=1)

    y, cache = layer.forward(x, *others, train=True, seed=1)
    layer.forward(x // 3, *others, train=True, seed=2)
    assert_same_bits((y, *layer.backward(ones_like(y), cache)), expected)
    assert pickle.dumps(layer) == before
