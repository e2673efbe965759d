import itertools
import signal
import sys
from functools import partial

import numpy as np
import pytest

from refnet import SGD, Adam, AdamW, Linear, Sequential, clip_by_global_norm
from refnet.cuda import to_device
from refnet.optim import CHUNK_SIZE
from tests.helpers import assert_close, item


def single_weight(device, dtype="float32"):
    return Linear(1, 1, bias=False, weight_init=1).astype(dtype).on(device)


def weights_after(optimizer, gradients):
    weights = []
    for gradient in gradients:
        optimizer.step({"weight": [[gradient]]})
        weights.append(item(optimizer.layer.params["weight"]))
    return weights


def test_sgd_with_momentum(device, dtype):
    optimizer = SGD(single_weight(device, dtype), lr=0.25, momentum=0.5)
    assert weights_after(optimizer, [1, 2, 0]) == [0.75, 0.125, -0.1875]


def test_adam(device):
    # After gradients 2 and -1, the corrected moments are 0.08 / 0.19 and 0.004996 / 0.001999.
    expected = [0.9, 0.9 - 0.1 * (0.08 / 0.19) / (0.004996 / 0.001999) ** 0.5]
    assert_close(weights_after(Adam(single_weight(device), lr=0.1), [2, -1]), expected, 1e-6)


@pytest.mark.parametrize(("make", "expected"), [(SGD, 1.875), (Adam, 1.75), (AdamW, 2)])
def test_weight_decay(make, expected, device, dtype):
    # The penalty turns the gradient of -0.5 into 0.5. AdamW takes 0.25 off, and steps 0.25 up.
    layer = Linear(1, 1, bias=False, weight_init=2).astype(dtype).on(device)
    assert_close(weights_after(make(layer, 0.25, weight_decay=0.5), [-0.5]), [expected], 1e-6)


@pytest.mark.parametrize("make", [SGD, Adam, AdamW])
def test_a_negative_weight_decay_is_refused(make):
    with pytest.raises(ValueError, match=f"{make.__name__}: weight_decay is -1; expected a finite"):
        make(single_weight("cpu"), 0.1, weight_decay=-1)


@pytest.mark.parametrize("make", [partial(SGD, momentum=0.5), AdamW])
def test_chunks_change_no_bit(make, dtype, rng, monkeypatch):
    grads = rng.normal(size=(2, 2, CHUNK_SIZE + 3))

    def trained():
        optimizer = make(Linear(CHUNK_SIZE + 3, 2, bias=False, seed=0).astype(dtype), lr=0.1)
        for grad in grads:
            optimizer.step({"weight": grad})
        return optimizer.layer.params["weight"]

    in_chunks = trained()
    monkeypatch.setattr("refnet.optim.CHUNK_SIZE", grads.size)
    assert np.array_equal(in_chunks, trained())


def test_float16_keeps_master_weights(device):
    layer = single_weight(device, "float16")
    weights = weights_after(SGD(layer, lr=2**-14), [1] * 16)  # each an eighth of float16's step
    assert (weights[0], weights[-1]) == (1, 1 - 2**-10)
    assert layer.dtype == np.float16


def test_bfloat16_keeps_master_weights(device):
    layer = single_weight(device, "bfloat16")
    weights = weights_after(SGD(layer, lr=2**-11), [1] * 16)  # each an eighth of bfloat16's step
    assert weights == [1] * 4 + [1 - 2**-8] * 7 + [1 - 2**-7] * 5  # the 4th and 12th are ties
    assert layer.dtype == "bfloat16"


def test_weights_loaded_between_steps_are_not_overwritten(device, dtype):
    layer = single_weight(device, dtype)
    optimizer = SGD(layer, lr=1)
    weights_after(optimizer, [1])
    layer.load_params({"weight": [[10]]})
    assert weights_after(optimizer, [1]) == [9]


def test_a_layer_used_twice_takes_one_step_on_the_summed_gradient(device):
    shared = single_weight(device)
    SGD(Sequential(shared, shared), lr=0.125).step({"0.weight": [[1]], "1.weight": [[2]]})
    assert item(shared.params["weight"]) == 0.625


def test_a_cache_keeps_the_weights_of_its_forward_pass(device):
    layer = single_weight(device)
    _, cache = layer.forward([3])
    SGD(layer, lr=1).step({"weight": [[5]]})
    assert item(layer.backward([1], cache)[0][0]) == 1


def test_bad_gradients_change_nothing(device):
    layer = Linear(1, 1, weight_init=1).on(device)
    optimizer = Adam(layer)
    with pytest.raises(
        ValueError, match=r"Adam: grads\['bias'\] has shape \(2,\); expected \(1,\)"
    ):
        optimizer.step({"weight": [[1]], "bias": [1, 1]})
    with pytest.raises(ValueError, match=r"grads lacks \['bias'\]"):
        optimizer.step({"weight": [[1]]})
    assert item(layer.params["weight"]) == 1


def test_a_weight_edited_in_place_is_not_overwritten(dtype):
    optimizer = SGD(single_weight("cpu", dtype), lr=1)
    weights_after(optimizer, [1])
    optimizer.layer.params["weight"][...] = 5
    assert weights_after(optimizer, [1]) == [4]


def test_plain_sgd_forgets_an_infinite_gradient(device):
    optimizer = SGD(single_weight(device), lr=1)
    weights_after(optimizer, [np.inf])
    optimizer.layer.load_params({"weight": [[3]]})
    assert weights_after(optimizer, [1]) == [2]


def clipped(grads, max_norm, device, dtype="float32"):
    place = to_device if device == "cuda" else np.asarray
    grads, norm = clip_by_global_norm(
        {n: place(np.array(g, dtype)) for n, g in grads.items()}, max_norm
    )
    assert {grad.dtype for grad in grads.values()} == {np.dtype(dtype)}
    return {name: np.asarray(grad).tolist() for name, grad in grads.items()}, norm


def test_gradients_are_clipped_together(device, dtype):
    grads = {"a": [[3072, 0]], "b": -4096, "c": []}  # their squares do not fit in float16
    assert clipped(grads, 1280, device, dtype) == ({"a": [[768, 0]], "b": -1024, "c": []}, 5120)
    assert clipped(grads, 5121, device, dtype) == (grads, 5120)


def test_a_tied_weight_is_clipped_as_the_sum_of_its_gradients(device, dtype):
    model = Sequential(Linear(1, 1), Linear(1, 1, bias=False)).astype(dtype)
    model.tie("0.weight", "1.weight")
    place = to_device if device == "cuda" else np.asarray
    values = {"0.weight": [[8]], "0.bias": [4], "1.weight": [[-5]]}
    grads = {name: place(np.array(value, dtype)) for name, value in values.items()}
    grads, norm = clip_by_global_norm(grads, 2.5, model)
    assert (norm, list(map(item, grads.values()))) == (5, [4, 2, -2.5])
    with pytest.raises(ValueError, match=r"clip_by_global_norm: grads lacks \['0.weight'"):
        clip_by_global_norm({}, 1, model)


def test_gradients_whose_squares_overflow_are_clipped_too(device):
    big = 2.0**100
    assert clipped({"a": [3 * big, 4 * big]}, 5, device) == ({"a": [3, 4]}, 5 * big)


def test_an_infinite_norm_is_reported_and_clips_nothing(device):
    assert clipped({"a": [np.inf, 2]}, 1, device) == ({"a": [np.inf, 2]}, np.inf)
    assert clip_by_global_norm({}, 1) == ({}, 0)
    with pytest.raises(ValueError, match="clip_by_global_norm: max_norm is 0; expected a number"):
        clip_by_global_norm({}, 0)


@pytest.mark.parametrize(
    ("unit", "max_norm", "dtype"),
    [
        (1e160, 1, "float64"),
        (3e307, 1e-30, "float64"),  # the factor itself underflows
        (1e-170, 1e-171, "float64"),
        (2.0**-1070, 1e-300, "float64"),
        (5e37, 1e-10, "float32"),
        (1e-30, 1e-31, "float32"),
    ],
)
def test_clipping_at_the_ends_of_the_range(unit, max_norm, dtype, device):
    grads, norm = clipped({"a": [3 * unit], "b": [-4 * unit, 0], "c": []}, max_norm, device, dtype)
    rtol, after = 4 * np.finfo(dtype).eps, min(max_norm, 5 * unit)
    assert_close(norm, 5 * unit, rtol)
    assert_close(grads["a"] + grads["b"], [0.6 * after, -0.8 * after, 0], rtol)


def test_the_norm_of_zeros_and_of_nan(device):
    assert clipped({"a": [0, 0]}, 1, device) == ({"a": [0, 0]}, 0)
    assert np.isnan(clipped({"a": [np.nan, 1e30]}, 1, device)[1])


def was_interrupted(work, line):
    """Run `work`, and press Ctrl-C as it comes to this many lines of refnet's code."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("refnet."):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with np.errstate():  # undoes one that was interrupted as it ended
            work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("make", [partial(Adam, lr=0.25), partial(SGD, lr=0.25, momentum=0.5)])
@pytest.mark.usefixtures("no_collector")
def test_an_interrupted_step_is_taken_wholly_or_not_at_all(make):
    def start():
        optimizer = make(Linear(1, 1, weight_init=1).astype("float16"))
        optimizer.step({"weight": [[1]], "bias": [2]})
        return optimizer, partial(optimizer.step, {"weight": [[-3]], "bias": [1]})

    def now_and_a_step_later(optimizer):
        now = [item(p) for p in optimizer.layer.params.values()]
        optimizer.step({"weight": [[5]], "bias": [-4]})
        return (*now, *map(item, optimizer.layer.params.values()))

    (untouched, _), (stepped, step) = start(), start()
    step()
    outcomes = set()
    for line in itertools.count():
        optimizer, step = start()
        if not was_interrupted(step, line):
            break
        outcomes.add(now_and_a_step_later(optimizer))
    assert outcomes == {now_and_a_step_later(untouched), now_and_a_step_later(stepped)}


@pytest.mark.usefixtures("no_collector")
def test_an_interrupted_load_is_whole_too():
    outcomes = set()
    for line in itertools.count():
        layer = Linear(1, 1, weight_init=0)
        if not was_interrupted(partial(layer.load_params, {"weight": [[1]], "bias": [2]}), line):
            break
        outcomes.add(tuple(map(item, layer.params.values())))
    assert outcomes == {(0, 0), (1, 2)}
