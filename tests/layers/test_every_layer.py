"""What holds for all layers, over the examples in their specs."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import refnet
from refnet.testing import check_gradients, check_parity
from refnet.testing.examples import examples
from refnet.testing.numerics.passes import map_outputs, random_gradient
from refnet.testing.numerics.precision import is_float
from refnet.testing.operators import all_specs
from tests.helpers import parts_of, run, shape_of

TINY = examples(tiny=True)
LARGE_COMPOSITES = [example for example in examples() if all_specs()[example.name].many_launches]
TRAINING = {"train": True, "seed": 5}


def name_of(example):
    return f"{example.name}-{example.note}"


# The large composites have no kernels of their own, and test_parity runs them on both back ends.
on_each_device = pytest.mark.parametrize(
    ("example", "device"),
    [
        pytest.param(
            example,
            device,
            id=f"{device}-{name_of(example)}",
            # In 16 bits each kind of mask has three kernels to compile.
            marks=[pytest.mark.thorough] * (device == "cuda" and example.note.endswith("mask")),
        )
        for device, chosen in (("cpu", TINY + LARGE_COMPOSITES), ("cuda", TINY))
        for example in chosen
    ],
)


def call_of(example, device, dtype="float32"):
    """The layer, its inputs and a random dy. With a dy of ones, softmax's gradient would be 0."""
    layer, inputs = example.build(dtype)
    return layer.on(device), inputs, random_gradient(layer(*inputs))


def on_device(arrays, device):
    return map_outputs(np.array if device == "cpu" else refnet.cuda.to_device, arrays)


def bits_of(arrays):
    """For comparing exactly. NaN is refused, since any two runs would agree on that."""
    arrays = [np.asarray(x) for x in arrays]
    assert arrays
    assert all(x.size and np.isfinite(x).all() for x in arrays)
    return [(x.shape, x.dtype, x.tobytes()) for x in arrays]


def bits_of_results(y, dinputs, grads):
    return bits_of([*parts_of(y), *(dx for dx in dinputs if dx is not None), *grads.values()])


def other_values(x):
    """Another valid input. No label becomes larger than the largest, so all stay in range."""
    if x.dtype == bool:
        return ~x
    return np.flip(x) * 0.75 if is_float(x) else (x + 1) % max(x.max() + 1, 2)


@pytest.mark.parametrize("example", examples(), ids=name_of)
@pytest.mark.thorough(dtype=["float32"])
def test_parity(example, dtype, kernels):
    layer, inputs = example.build(dtype)
    report = check_parity(layer, *inputs, kernels=kernels)
    report.assert_ok()
    assert all(np.isfinite(comparison.expected) for comparison in report.comparisons)


@pytest.mark.parametrize("example", TINY, ids=name_of)  # test_tft.py has the large composites
@pytest.mark.thorough(device=["cpu"])  # the kernels in float64 take a minute to compile
def test_gradients(example, device):
    layer, inputs = example.build("float64")
    report = check_gradients(layer.on(device), *inputs)
    report.assert_ok()

    is_loss = layer.output_shape(*shape_of(inputs)) == ()
    differentiable = inputs[:1] if is_loss else inputs  # a loss's target has no gradient
    wanted = {f"d input {i}" for i, x in enumerate(differentiable) if is_float(x)}
    wanted -= {f"d input {i}" for i in all_specs()[example.name].targets}
    wanted |= {f"d {name}" for name in layer.params}
    assert {c.name for c in report.comparisons if c.index is not None} == wanted


@pytest.mark.parametrize("example", TINY + LARGE_COMPOSITES, ids=name_of)
def test_the_output_depends_on_every_input(example):
    """The other tests would pass a layer that ignored an input, and gave it a gradient of 0."""
    layer, inputs = example.build("float64")
    usual = bits_of(parts_of(layer(*inputs, **TRAINING)))
    for i, x in enumerate(inputs):
        changed = (*inputs[:i], other_values(x), *inputs[i + 1 :])
        assert bits_of(parts_of(layer(*changed, **TRAINING))) != usual, f"input {i}"


@pytest.mark.thorough(device=["cpu"])
@on_each_device
def test_shapes_dtypes_and_names(example, device):
    layer, inputs, dy = call_of(example, device, "float16")
    y, cache = layer.forward(*inputs, **TRAINING)
    dinputs, grads = layer.backward(dy, cache)

    assert shape_of(y) == layer.output_shape(*shape_of(inputs))
    assert f"{cache._fields[0]}=" in repr(cache)
    assert (dinputs[0] is not None) == is_float(inputs[0])
    for dx, x in zip(dinputs, inputs, strict=True):
        assert dx is None or dx.shape == x.shape
    shapes = [(name, param.shape) for name, param in layer.params.items()]
    assert [(name, grad.shape) for name, grad in grads.items()] == shapes
    for array in (*parts_of(y), *(dx for dx in dinputs if dx is not None), *grads.values()):
        assert isinstance(array, np.ndarray if device == "cpu" else refnet.cuda.DeviceArray)
        assert array.dtype == "float16"


def with_gaps_and_backwards(x):
    return np.flip(np.stack([np.flip(x)] * 2, axis=-1)[..., 0])


@on_each_device
@pytest.mark.thorough
@pytest.mark.exhaustive(device=["cpu"])
def test_any_memory_layout_gives_the_same_bits(example, device):
    layer, inputs, dy = call_of(example, device)
    expected = bits_of_results(*run(layer, *inputs, dy=dy, **TRAINING))
    for layout in (
        lambda x: np.array(x, order="F"),
        with_gaps_and_backwards,
        lambda x: x.astype(x.dtype.newbyteorder()),
    ):
        laid_out = map_outputs(layout, inputs)
        assert all(np.array_equal(a, b) for a, b in zip(laid_out, inputs, strict=True))
        results = run(layer, *laid_out, dy=map_outputs(layout, dy), **TRAINING)
        assert bits_of_results(*results) == expected


@on_each_device
def test_no_input_or_parameter_changes(example, device):
    """The arrays are the back end's own. A kernel only ever sees a copy of a host array."""
    layer, inputs, dy = call_of(example, device)
    inputs, dy = on_device(inputs, device), on_device(dy, device)
    arguments = [*inputs, *parts_of(dy), *layer.params.values()]
    before = bits_of(arguments)

    y, cache = layer.forward(*inputs, **TRAINING)
    assert bits_of(arguments) == before
    output = bits_of(parts_of(y))
    layer.backward(dy, cache)
    assert bits_of([*inputs, *parts_of(dy), *layer.params.values()]) == before
    assert bits_of(parts_of(y)) == output


@on_each_device
def test_an_empty_batch(example, device):
    layer, inputs = example.build("float32")
    inputs = [x[:0] for x in inputs]
    y, dinputs, grads = run(layer.on(device), *inputs, train=True)

    assert shape_of(y) == layer.output_shape(*(x.shape for x in inputs))
    assert not any(part.any() for part in parts_of(y))
    assert (dinputs[0] is not None) == is_float(inputs[0])
    assert all(dx is None or dx.shape == x.shape for dx, x in zip(dinputs, inputs, strict=True))
    assert {name: grad.tolist() for name, grad in grads.items()} == {
        name: np.zeros(param.shape).tolist() for name, param in layer.params.items()
    }


@on_each_device
def test_one_call_does_not_affect_another(example, device):
    layer, inputs, dy = call_of(example, device)
    expected = bits_of_results(*run(layer, *inputs, dy=dy, **TRAINING))

    y, cache = layer.forward(*inputs, **TRAINING)
    other = run(layer, *map(other_values, inputs), dy=dy, train=True, seed=6)
    assert bits_of_results(*other) != expected
    for _ in range(2):  # a backward pass must not use its cache up
        assert bits_of_results(y, *layer.backward(dy, cache)) == expected


@pytest.mark.parametrize("example", TINY + LARGE_COMPOSITES, ids=name_of)
def test_nothing_from_a_call_is_kept(example):
    """Pickling shows what is on the layer, and weak references what is kept anywhere else."""
    layer, inputs = example.build("float32")
    buffers = layer.buffers
    before = pickle.dumps(layer)
    y, cache = layer.forward(*inputs, **TRAINING)
    layer.buffers.update(buffers)  # They are all that training may change.
    dy = random_gradient(y)
    dinputs, grads = layer.backward(dy, cache)
    assert pickle.dumps(layer) == before

    def owner(x):
        return x.base if isinstance(x.base, np.ndarray) else x

    arrays = [*inputs, *parts_of(y), *parts_of(dy), *dinputs, *grads.values()]
    if layer.device == "cpu":  # There the cache holds copies of the inputs and the output.
        weights = {id(owner(held.value)) for held in layer._state().values()}
        kept = (x for x in cache if isinstance(x, np.ndarray))
        arrays += [x for x in kept if id(owner(x)) not in weights]
    references = [weakref.ref(owner(x)) for x in arrays if x is not None]
    del inputs, y, cache, dy, dinputs, grads, arrays
    if any(reference() is not None for reference in references):
        gc.collect()  # which is slow, and needed only if the cache holds a cycle
    assert [reference() is None for reference in references] == [True] * len(references)
