"""Other people's Triton kernels, unchanged, against PyTorch and with the sanitizer on."""

import pytest

from refnet.compiler.architectures import architecture
from refnet.emulator.frontends import triton_kernels
from refnet.emulator.runtime.launch import Options
from tests.peers.conftest import peer

torch = peer("torch")
peer("liger_kernel")

from tests.peers.liger_cases import CASES  # noqa: E402

pytestmark = pytest.mark.thorough

# Of the largest element. A pass rounds to bfloat16's 8 bits, or TF32's 11, a few times over.
TOLERANCES = {"float32": 1e-5, "tf32": 8 * 2**-11, "bfloat16": 8 * 2**-9}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run during the test, in which every launch is emulated."""
    names, execute = set(), triton_kernels.execute

    def recording(kernel, *rest):
        names.add(kernel.title)
        execute(kernel, *rest)

    monkeypatch.setattr(triton_kernels, "execute", recording)
    with triton_kernels.emulating(Options(architecture("sm_80"), checked=True)):
        yield names


def both_passes(function, inputs, dtype):
    """The outputs, and then the inputs' gradients. Liger overwrites its inputs and dy."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    outputs = function(*(leaf.clone() for leaf in leaves))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = [y.detach().double().clone() for y in outputs]
    random = torch.Generator().manual_seed(2)
    dy = [torch.randn(y.shape, generator=random).bfloat16().to(y.dtype) for y in outputs]
    return results + [dx.double() for dx in torch.autograd.grad(outputs, leaves, dy)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive(dtype=["float32"])
def test_it_agrees_with_pytorch(name, dtype, launched):
    case, random = CASES[name], torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=random).to(getattr(torch, dtype)) for shape in case.shapes
    ]
    got = both_passes(case.liger, inputs, getattr(torch, dtype))
    expected = both_passes(case.formula, inputs, torch.float64)

    tolerance = TOLERANCES["tf32" if case.uses_tf32 and dtype == "float32" else dtype]
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())
    assert len(launched) == case.kernels, launched
