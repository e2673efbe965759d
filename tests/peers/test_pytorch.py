"""Outputs and all gradients against PyTorch's autograd, in float64."""

from functools import partial

import numpy as np
import pytest

import refnet
from refnet.testing.examples import examples
from refnet.testing.operators import all_specs
from tests.helpers import assert_close
from tests.peers.autograd import assert_agrees


def in_pytorch(torch, name, layer):
    return partial(all_specs()[name].peers.torch, torch, layer)


# Dropout draws other masks than PyTorch does. test_tft_torch.py has the layers that PyTorch lacks.
IN_PYTORCH = [
    spec.name for spec in all_specs().values() if spec.peers.torch and not spec.draws_mask
]
EXAMPLES = [example for example in examples() if example.name in IN_PYTORCH]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: f"{example.name}-{example.note}")
def test_layer(torch, example, device):
    layer, inputs = example.build("float64")
    function, train = in_pytorch(torch, example.name, layer), all_specs()[example.name].in_training
    assert_agrees(torch, layer.on(device), inputs, function, train=train)


@pytest.mark.parametrize("normalization", ["valid", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5000)])
def test_cross_entropy_options(
    torch, shape, dense, smoothing, weighted, normalization, device, rng
):
    classes = shape[1]
    target = rng.random(shape) if dense else rng.integers(0, classes, shape[:1] + shape[2:])
    layer = refnet.SoftmaxCrossEntropy(
        axis=1,
        normalization=normalization,
        ignore_label=None if dense else int(target.flat[0]),
        class_weight=rng.random(classes) if weighted else None,
        label_smoothing=smoothing,
    )
    function = in_pytorch(torch, "softmax_cross_entropy", layer)
    assert_agrees(torch, layer.on(device), (rng.normal(size=shape), target), function)


def test_an_embeddings_padding(torch, device, rng):
    layer = refnet.Embedding(4, 3, padding_idx=-2).astype("float64")
    layer.load_params({"weight": rng.normal(size=(4, 3))})
    function = in_pytorch(torch, "embedding", layer)
    assert_agrees(torch, layer.on(device), (np.array([2, 0, 2, 3]),), function)


@pytest.mark.parametrize(("input_dim", "context_dim"), [(6, None), (4, None), (4, 3)])
def test_grn_against_tft_torch(torch, tft, input_dim, context_dim, device, rng):
    theirs = tft.GatedResidualNetwork(input_dim, 5, 6, context_dim=context_dim).double().eval()
    ours = refnet.GatedResidualNetwork(input_dim, 5, 6, context_dim, eps=1e-5, affine=True)
    ours = ours.astype("float64")
    ours.load_params({name: rng.normal(size=p.shape) for name, p in ours.params.items()})
    children = {
        "skip": "skip_layer.module",
        "fc1": "fc1.module",
        "context": "context_projection.module",
        "fc2": "fc2.module",
        "glu.gate": "gate.module.fc1",
        "glu.value": "gate.module.fc2",
        "norm": "layernorm.module",
    }

    def function(params, *inputs):
        parts = {name: name.rpartition(".") for name in params}
        renamed = {
            f"{children[child]}.{key}": params[name] for name, (child, _, key) in parts.items()
        }
        return torch.func.functional_call(theirs, renamed, inputs, strict=True)

    inputs = [rng.normal(size=(2, 7, width)) for width in (input_dim, context_dim) if width]
    assert_agrees(torch, ours.on(device), inputs, function)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.3}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.3}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3}),
        ("Adam", {"betas": (0.5, 0.8), "eps": 0.1}),
    ],
)
def test_optimizer(torch, name, options, device, rng):
    layer = refnet.Linear(5, 3, bias=False, seed=0).astype("float64").on(device)
    weight = torch.tensor(np.asarray(layer.params["weight"]))
    ours = getattr(refnet, name)(layer, lr=0.1, **options)
    theirs = getattr(torch.optim, name)([weight], lr=0.1, **options)
    for grad in rng.normal(size=(10, 3, 5)):
        weight.grad = torch.tensor(grad)
        ours.step({"weight": grad})
        theirs.step()
    assert_close(layer.params["weight"], weight.numpy(), rtol=1e-11)


def test_weights_go_to_pytorch_and_back(torch, tmp_path, rng):
    from safetensors.torch import load_file, save_file

    def ours():
        return refnet.Sequential(refnet.Linear(3, 4), refnet.Tanh(), refnet.LayerNorm(4))

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.LayerNorm(4))
    first, second, x = ours(), ours(), rng.normal(size=(2, 3)).astype(np.float32)
    first.save(tmp_path / "ours")
    theirs.load_state_dict(load_file(tmp_path / "ours"))
    save_file(theirs.state_dict(), tmp_path / "theirs")
    second.load(tmp_path / "theirs")

    assert_close(theirs(torch.tensor(x)).detach().numpy(), first(x), atol=1e-5)
    assert_close(second(torch.tensor(x)), first(x), rtol=0)
