import numpy as np
import pytest

from refnet import SGD, Adam, Linear, Sequential, clip_by_global_norm
from refnet.cuda import to_device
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


def test_float16_keeps_master_weights(device):
    layer = single_weight(device, "float16")
    weights = weights_after(SGD(layer, lr=2**-14), [1] * 16)  # each an eighth of float16's step
    assert (weights[0], weights[-1]) == (1, 1 - 2**-10)
    assert layer.dtype == np.float16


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
    grads = {"a": [[3000, 0]], "b": -4000, "c": []}  # their squares do not fit in float16
    assert clipped(grads, 1250, device, dtype) == ({"a": [[750, 0]], "b": -1000, "c": []}, 5000)
    assert clipped(grads, 5001, device, dtype) == (grads, 5000)


def test_gradients_whose_squares_overflow_are_clipped_too(device):
    big = 2.0**100
    assert clipped({"a": [3 * big, 4 * big]}, 5, device) == ({"a": [3, 4]}, 5 * big)


def test_an_infinite_norm_is_reported_and_clips_nothing(device):
    assert clipped({"a": [np.inf, 2]}, 1, device) == ({"a": [np.inf, 2]}, np.inf)
    assert clip_by_global_norm({}, 1) == ({}, 0)
    with pytest.raises(ValueError, match="clip_by_global_norm: max_norm is 0; expected a number"):
        clip_by_global_norm({}, 0)
