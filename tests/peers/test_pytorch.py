"""Outputs and all gradients against PyTorch's autograd, in float64."""

import numpy as np
import pytest

import refnet
from refnet.testing.examples import examples
from tests.helpers import assert_close, run


def assert_agrees(torch, layer, inputs, function):
    """`function` takes a dict of parameters and then the inputs, all as tensors."""
    params = {
        name: torch.tensor(np.asarray(p), requires_grad=True) for name, p in layer.params.items()
    }
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    expected = function(params, *tensors)
    dy = np.random.default_rng(1).normal(size=expected.shape)
    expected.backward(torch.tensor(dy))

    y, dinputs, grads = run(layer, *inputs, dy=dy)
    pairs = [(y, expected.detach())]
    pairs += [(dx, x.grad) for dx, x in zip(dinputs, tensors, strict=True) if dx is not None]
    pairs += [(grads[name], param.grad) for name, param in params.items()]
    for got, wanted in pairs:
        assert_close(got, wanted.numpy(), rtol=1e-11, atol=1e-13 * wanted.abs().max().item())


def in_pytorch(torch, name, layer):
    F = torch.nn.functional

    def linear(p, prefix, x):
        return F.linear(x, p[f"{prefix}weight"], p.get(f"{prefix}bias"))

    def glu(p, x, prefix=""):
        return torch.sigmoid(linear(p, f"{prefix}gate.", x)) * linear(p, f"{prefix}value.", x)

    def grn(p, x, context=None):
        hidden = linear(p, "fc1.", x)
        if context is not None:
            hidden = hidden + linear(p, "context.", context)[:, None]
        hidden = (F.elu if isinstance(layer.activation, refnet.ELU) else F.relu)(hidden)
        total = glu(p, linear(p, "fc2.", hidden), "glu.") + (
            linear(p, "skip.", x) if layer.skip else x
        )
        return F.layer_norm(
            total, total.shape[-1:], p.get("norm.weight"), p.get("norm.bias"), 1e-10
        )

    def reduction(p, x):
        axes = tuple(range(layer.axis, layer.end_axis % x.ndim + 1))
        terms = {"asum": x.abs(), "sumsq": x * x}.get(layer.op, x)
        reduce = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}.get(layer.op, torch.sum)
        return layer.coeff * reduce(terms, axes)

    def cross_entropy(p, logits, target):
        return layer.loss_weight * F.cross_entropy(
            logits,
            target,
            None if layer.class_weight is None else torch.tensor(layer.class_weight),
            ignore_index=-100 if layer.ignore_label is None else layer.ignore_label,
            reduction="sum" if layer.normalization == "none" else "mean",
            label_smoothing=layer.label_smoothing,
        )

    return {
        "softmax": lambda p, x: F.softmax(x, layer.axis),
        "log_softmax": lambda p, x: F.log_softmax(x, layer.axis),
        "softmax_cross_entropy": cross_entropy,
        "reduction": reduction,
        "linear": lambda p, x: linear(p, "", x.flatten(layer.axis)),
        "layer_norm": lambda p, x: F.layer_norm(
            x, layer.normalized_shape, *p.values(), eps=layer.eps
        ),
        "relu": lambda p, x: F.relu(x),
        "elu": lambda p, x: F.elu(x, layer.alpha),
        "sigmoid": lambda p, x: torch.sigmoid(x),
        "tanh": lambda p, x: torch.tanh(x),
        "dropout": lambda p, x: F.dropout(x, layer.p, training=False),
        "glu": glu,
        "grn": grn,
    }[name]


@pytest.mark.parametrize(
    "example", examples(), ids=lambda example: f"{example.name}-{example.note}"
)
def test_layer(torch, example, device):
    layer, inputs = example.build("float64")
    assert_agrees(torch, layer.on(device), inputs, in_pytorch(torch, example.name, layer))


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
        ("Adam", {}),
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
