"""PyTorch's optimisers and clipping, before the oracle and beside refnet's."""

import numpy as np
import pytest

import refnet
from refnet.testing import check_implementation
from tests.helpers import assert_close

OPTIONS = {"lr": 0.1, "weight_decay": 0.3}
STEPS = [
    ("SGD", {"lr": 1e-3}),
    ("SGD", OPTIONS | {"momentum": 0.9}),
    ("Adam", OPTIONS | {"betas": (0.4, 0.8), "eps": 1e-3}),
    ("AdamW", {}),
]


def torch_step(torch, name, options):
    def step(weight, grad, *state):
        weight.grad = grad
        optimizer = getattr(torch.optim, name)([weight], **options)
        if name == "SGD":
            optimizer.state[weight] = dict(zip(["momentum_buffer"], state, strict=False))
        else:
            earlier = torch.tensor(state[2] - 1.0)
            optimizer.state[weight] = {"exp_avg": state[0], "exp_avg_sq": state[1], "step": earlier}
        optimizer.step()

    return step


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["loop", "foreach", "fused"])
@pytest.mark.parametrize(("name", "options"), STEPS)
def test_the_oracle_passes_pytorchs_steps(torch, name, options, how, dtype):
    step = torch_step(torch, name, options | {"foreach": how == "foreach", "fused": how == "fused"})
    compute = None if how == "fused" else dtype  # The others round after each operation.
    keywords = {"framework": "torch", "compute": compute, "skip": "sizes"}
    report = check_implementation(name.lower(), step, None, dtype, options, **keywords)
    if name == "SGD" and how == "fused" and fused_sgd_does_nothing(torch, dtype):
        assert report.failures
    elif name != "SGD" and compute == "float16":  # which holds neither eps nor every square
        kinds = {failure.case.kind for failure in report.failures}
        assert kinds <= {"tiny", "zero-gradient", "first-step", "overflow"}
        assert kinds or "eps" in options
    elif name == "AdamW" and compute == "bfloat16" and "weight_decay" not in options:
        assert (report.verdict, report.failures) == (
            "inconclusive",
            [],
        )  # It rounds the decay away.
    else:
        report.assert_ok()


def fused_sgd_does_nothing(torch, dtype):
    """PyTorch 2.13 on the CPU leaves whole vectors of 16-bit weights as they are."""
    weight = torch.ones(64, dtype=getattr(torch, dtype.name))
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return bool(weight[0] == 1)


@pytest.mark.thorough(dtype=["float32"])
@pytest.mark.parametrize("foreach", [False, True])
def test_the_oracle_passes_pytorchs_clipping(torch, foreach, dtype):
    def clip(*grads):
        params = [torch.empty_like(grad) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return torch.nn.utils.clip_grad_norm_(params, 0.5, foreach=foreach)

    keywords = {"framework": "torch", "compute": dtype, "sizes": {"tensors": [1, 3]}}
    report = check_implementation(
        "clip_grad_norm", clip, None, dtype, {"max_norm": 0.5}, **keywords
    )
    report.assert_ok()
    assert "NaN norm" in report.conventions


@pytest.mark.thorough
def test_a_tied_model_trains_as_pytorchs(torch, device):
    """Clipping counts the tied weight once, and the saved moments are PyTorch's, by name."""
    ours = refnet.Sequential(refnet.Embedding(5, 3, seed=0), refnet.Linear(3, 5, seed=1))
    ours.tie("0.weight", "1.weight")
    ours = ours.astype("float64").on(device)
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)).double()
    theirs[1].weight = theirs[0].weight
    theirs.load_state_dict({name: torch.tensor(np.asarray(p)) for name, p in ours.params.items()})
    our_optimizer = refnet.AdamW(ours, lr=0.1)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.1)

    for ids in ([0, 1, 1], [4, 2, 0], [3, 3, 3]):
        y, cache = ours.forward(ids)
        grads, norm = refnet.clip_by_global_norm(ours.backward(y, cache)[1], 0.5, ours)
        our_optimizer.step(grads)
        their_optimizer.zero_grad()
        (theirs(torch.tensor(ids)).square().sum() / 2).backward()
        their_norm = float(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5))
        their_optimizer.step()
        assert norm > 1
        assert_close(norm, their_norm, rtol=1e-5)  # PyTorch adds 1e-6 to the norm as it divides.

    state = our_optimizer.state_dict()["state"]
    assert list(state) == list(dict(theirs.named_parameters()))
    for name, param in theirs.named_parameters():
        assert_close(ours.params[name], param.detach().numpy(), rtol=1e-5)
        for key, moment in state[name].items():
            assert_close(moment, their_optimizer.state[param][key].numpy(), rtol=1e-4)
