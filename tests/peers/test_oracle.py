"""The oracle on other libraries. Where one has a known fault, the hand calculation decides."""

from functools import partial

import numpy as np
import pytest

import refnet
from benchmarks.implementations import formulas, libraries
from benchmarks.implementations.known_faults import KNOWN_FAULTS, is_wrong_by_hand, run_oracle
from refnet.testing import assert_matches, check_implementation
from tests.helpers import command
from tests.peers.conftest import peer


@pytest.fixture(autouse=True)
def _one_thread(torch):
    torch.set_num_threads(1)  # half-precision sums depend on it


NARROW = {"max_width": 17}


@pytest.mark.parametrize("limits", [NARROW, {}], ids=["narrow", "whole"])
@pytest.mark.exhaustive(limits=[NARROW])
def test_no_false_alarm_on_pytorchs_own_kernels_in_float32(torch, limits, monkeypatch):
    # On some CPUs PyTorch hands GELU to oneDNN, whose approximate erf is off by 1e-6 at x = -3.47.
    # That is four times the error of PyTorch's own, and the oracle reports it.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    # It then hands convolutions of large batches to NNPACK, whose Winograd and Fourier transforms
    # round more than the sum of products does. The oracle reports that too.
    with torch.backends.nnpack.flags(enabled=False):
        reports = {
            name: check_implementation(layer, forward, options=options, framework="torch", **limits)
            for name, (layer, options, forward) in libraries.pytorch(torch).items()
        }
    assert [f"{name}: {report}" for name, report in reports.items() if not report.ok] == []
    assert all(report.title.endswith("forward and backward") for report in reports.values())


@pytest.mark.parametrize("fault", KNOWN_FAULTS, ids=lambda fault: f"{fault.library}-{fault.what}")
def test_a_fault_that_is_still_there_is_found_unaided(fault):
    module = peer(fault.library)
    failed = {
        (outcome.case.kind, comparison.name)
        for outcome in run_oracle(fault, module).failures
        for comparison in outcome.comparisons
        if not comparison.ok
    }
    assert (fault.kind, fault.tensor) in failed or not is_wrong_by_hand(fault, module)


@pytest.mark.parametrize("fault", KNOWN_FAULTS, ids=lambda fault: f"{fault.library}-{fault.what}")
def test_the_hand_calculation_is_refnets_answer(fault):
    np.testing.assert_allclose(fault.by_refnet(), fault.right, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_tensors_keep_their_dtype_and_strides(torch, dtype):
    strides = set()

    def forward(x):
        assert x.dtype == getattr(torch, dtype)
        strides.add(x.stride() if x.shape == (5, 3) else None)
        return x.softmax(-1)

    options = {"framework": "torch", "device": "cpu", "max_width": 3}
    check_implementation("softmax", forward, dtype=getattr(torch, dtype), **options).assert_ok()
    assert strides >= {(1, 5), (7, 1), (7, 2)}
    x = torch.randn(3, 5, dtype=getattr(torch, dtype), requires_grad=True)
    assert_matches(refnet.Softmax(), (x,), x.softmax(-1))


def test_autograd_gives_the_backward_pass_if_there_is_one(torch):
    def check(forward):
        return check_implementation("tanh", forward, framework="torch", max_width=3)

    straight_through = check(lambda x: x + (x.tanh() - x).detach())
    assert "d input 0" in {c.name for c in straight_through.failures[0].comparisons if not c.ok}
    untraced = check(lambda x: x.detach().tanh())
    assert (untraced.ok, untraced.title.endswith("forward only")) == (True, True)
    assert "has no graph" in str(check(lambda x: (x if x.shape[-1] < 3 else x.detach()).tanh()))
    assert "changed its argument" in str(check(lambda x: x.detach().tanh_()))


def test_a_backward_pass_that_overwrites_dy_under_autograd(torch):
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(ctx, dy):
            return dy.mul_(1 - ctx.saved_tensors[0] ** 2)

    report = check_implementation("tanh", InPlace.apply, framework="torch", max_width=3)
    assert "backward changed dy" in str(report)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.exhaustive(dtype=["bfloat16"], causal=[True])
def test_pytorchs_attention_in_sixteen_bits(torch, dtype, causal):
    """With an axis of heads and equal widths, PyTorch runs its tiled kernel."""
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    sizes = {"heads": [1, 2], "values": lambda values, features: values == features}
    keywords = {"framework": "torch", "sizes": sizes, "max_width": 600}
    check_implementation(
        "attention", attend, None, dtype, {"causal": causal}, **keywords
    ).assert_ok()


@pytest.mark.parametrize("name", formulas.NAMES)
@pytest.mark.exhaustive(name=["convolution", "token losses"])
def test_an_op_and_its_derived_gradients_against_autograd(torch, name):
    op, forward = formulas.with_pytorch(torch)[name]
    report = check_implementation(op, forward, framework="torch")
    assert report.title.endswith("forward and backward")
    report.assert_ok()


def test_from_a_shell(torch):
    arguments = ["check", "relu", "torch:relu", "--framework", "torch", "--max-width", 3]
    assert "forward and backward: ok" in command(*arguments).output
    done = command(*arguments, "--device", "abacus")
    assert (done.exit_code, "device is 'abacus'" in done.output) == (2, True)
