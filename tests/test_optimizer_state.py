import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from refnet import SGD, Adam, AdamW, Layer, Linear, Sequential
from tests.helpers import assert_close, item
from tests.test_optim import was_interrupted

PINNED = Path(__file__).with_name("optimizer_format_1.safetensors")


class Model(Layer):
    """It has a tied weight, a scalar parameter, and a buffer that training changes."""

    def __init__(self, seed):
        self.first, self.second = Linear(3, 3, seed=seed), Linear(3, 3, bias=False)
        self.params, self.buffers = {"unused": 1.0 + seed}, {"calls": 0.0}
        self.tie("first.weight", "second.weight")


def train(optimizer, steps):
    model = optimizer.layer
    for _ in range(steps):
        model.buffers["calls"] = float(model.buffers["calls"]) + 1
        rng = np.random.default_rng(int(float(model.buffers["calls"])))
        optimizer.step({name: rng.normal(size=p.shape) for name, p in model.params.items()})
        optimizer.lr *= 0.9


def bits(optimizer):
    saved = optimizer.state_dict()
    arrays = [*optimizer.layer.params.values()]
    arrays += [array for arrays in saved.pop("state").values() for array in arrays.values()]
    return saved, [np.asarray(array).tobytes() for array in arrays]


@pytest.mark.thorough(dtype=["float16"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(SGD, {"momentum": 0.9, "weight_decay": 0.1}), (AdamW, {"betas": (0.8, 0.9), "eps": 0.01})],
)
def test_a_resumed_run_gives_the_same_bits(kind, options, device, dtype, tmp_path):
    whole = kind(Model(0).astype(dtype).on(device), lr=0.01, **options)
    train(whole, 2)
    whole.layer.save(tmp_path / "weights")
    whole.save(tmp_path / "optimizer")
    state_dict = whole.state_dict()
    train(whole, 2)

    from_file, from_dict = (kind(Model(1).astype(dtype).on(device), lr=1) for _ in range(2))
    from_file.layer.load(tmp_path / "weights")
    from_file.load(tmp_path / "optimizer")
    from_dict.load_state_dict(state_dict)  # before the weights, which must do as well
    from_dict.layer.load(tmp_path / "weights")
    for resumed in (from_file, from_dict):
        train(resumed, 2)
        assert bits(resumed) == bits(whole)


def test_a_state_moves_to_the_other_back_end():
    on_cpu, on_cuda = Adam(Model(0).astype("float16")), Adam(Model(1).astype("float16").on("cuda"))
    train(on_cpu, 1)
    on_cuda.layer.load_params(on_cpu.layer.params)
    on_cuda.load_state_dict(on_cpu.state_dict())
    assert bits(on_cuda) == bits(on_cpu)


def test_a_state_from_before_the_first_step_starts_the_run_again():
    fresh, used = Adam(Model(0)), Adam(Model(0))
    train(used, 1)
    used.layer.load_params(fresh.layer.params)
    used.load_state_dict(fresh.state_dict())
    assert bits(used) == bits(fresh)


def test_loading_copies_the_arrays():
    optimizer = Adam(Linear(1, 1))
    state_dict = optimizer.state_dict()
    optimizer.load_state_dict(state_dict)
    state_dict["state"]["bias"]["exp_avg"][...] = 7
    assert item(optimizer.state_dict()["state"]["bias"]["exp_avg"]) == 0


def test_the_pinned_file_still_loads_and_is_what_save_writes(tmp_path):
    """It is from w = 2 in bfloat16, after one step with g = -0.5."""
    optimizer = AdamW(Linear(1, 1, bias=False, weight_init=2).astype("bfloat16"))
    optimizer.load(PINNED)
    loaded = optimizer.state_dict()
    arrays = loaded.pop("state")["weight"]
    options = {"lr": 2**-10, "betas": (0.5, 0.75), "eps": 0, "weight_decay": 0.25}
    assert loaded == {"optimizer": "AdamW", "options": options, "step": 1}
    assert list(arrays) == ["exp_avg", "exp_avg_sq", "master_weight"]
    assert_close(list(map(item, arrays.values())), [-0.25, 0.0625, 2 + 2**-11], rtol=0)

    optimizer.save(tmp_path / "again")
    with safe_open(PINNED, "numpy") as old, safe_open(tmp_path / "again", "numpy") as new:
        assert (old.metadata(), old.keys()) == (new.metadata(), new.keys())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Adam(Linear(2, 2)), "the state is from the optimizer 'Adam'; expected 'AdamW'"),
        (SGD(Linear(2, 2), 1), "the state is from the optimizer 'SGD'"),
        (AdamW(Linear(2, 2, bias=False)), r"the state lacks \['bias'\]"),
        (AdamW(Sequential(Linear(2, 2))), r"the state lacks .* and has unknown \['0\."),
        (AdamW(Linear(4, 1)), r"of 'weight' is float32 of shape \(1, 4\); expected .* \(2, 2\)"),
        (AdamW(Linear(2, 2).astype("float64")), "is float64 of shape .*; expected float32"),
        (AdamW(Linear(2, 2).astype("float16")), r"float32 'weight' has unknown \['master_weight"),
        (Linear(2, 2), "is not a file that an optimiser's save wrote"),
    ],
)
def test_a_file_from_elsewhere_changes_nothing(other, message, tmp_path):
    optimizer = AdamW(Linear(2, 2), lr=0.5)
    optimizer.step(optimizer.layer.params)
    before = bits(optimizer)
    other.save(tmp_path / "other")
    with pytest.raises(ValueError, match=f"^AdamW: .*{message}.*$"):
        optimizer.load(tmp_path / "other")
    assert bits(optimizer) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": -1}, "step is -1"),
        ({"options": {"lr": 1}}, r"options lacks \['momentum', 'weight_decay'\]"),
        ({"options": {"lr": 1, "momentum": 2, "weight_decay": 0}}, "momentum is 2"),
        ({"state": []}, "the state is a list"),
        ({"param_groups": []}, r"state_dict has unknown \['param_groups'\]"),
    ],
)
def test_a_damaged_state_changes_nothing(change, message):
    optimizer = SGD(Linear(1, 1), lr=0.5)
    before = bits(optimizer)
    with pytest.raises((TypeError, ValueError), match=f"^SGD: {message}"):
        optimizer.load_state_dict(SGD(optimizer.layer, lr=2).state_dict() | change)
    assert bits(optimizer) == before


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    optimizer, path = AdamW(Linear(1, 1)), tmp_path / "state"
    path.write_bytes(PINNED.read_bytes()[:-1])
    with pytest.raises(ValueError, match="is not a whole safetensors file"):
        optimizer.load(path)
    save_file(load_file(PINNED), path, {"refnet_format": "2"})
    with pytest.raises(ValueError, match="has format '2'; a newer refnet wrote it"):
        optimizer.load(path)
    save_file(load_file(PINNED), path, {"optimizer": "[1]"})
    with pytest.raises(ValueError, match="is not a file that an optimiser's save wrote"):
        optimizer.load(path)


@pytest.mark.usefixtures("no_collector")
def test_an_interrupted_load_is_made_wholly_or_not_at_all():
    layer, outcomes = Linear(1, 1, bias=False), []
    source = SGD(layer, lr=2, momentum=0.5)
    source.step({"weight": [[1]]})
    for line in itertools.count():
        optimizer = SGD(layer, lr=1)
        if not was_interrupted(partial(optimizer.load_state_dict, source.state_dict()), line):
            break
        outcomes.append(bits(optimizer))
    assert outcomes
    assert all(outcome in (bits(SGD(layer, lr=1)), bits(source)) for outcome in outcomes)
