"""PyTorch's card, under `refnet run` and after `install`, each in a process of its own."""

from pathlib import Path

import pytest

from tests.helpers import python
from tests.peers.conftest import peer

pytestmark = pytest.mark.thorough

PROGRAM = Path(__file__).with_name("torch_program.py")


def test_a_projects_gpu_tests_pass():
    peer("torch")
    peer("triton")
    result = python("-m", "refnet", "run", "-m", "pytest", "--noconftest", "-q", PROGRAM)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "77 passed" in result.stdout


NOTEBOOK = """
import sys, torch, refnet.emulator
def say(*values):
    print(*values, file=sys.stderr)

say(torch.cuda.is_available(), torch.overrides.has_torch_function([torch.ones(1)]))
with torch.device("meta"):
    refnet.emulator.install()
refnet.emulator.install()

torch.manual_seed(0)
x = torch.ones(2, requires_grad=True)
next(iter(torch.utils.data.DataLoader(x))).sum().backward()
say(x.grad)
say(x.grad.cuda())
say(torch.cuda.is_available(), {"torch._dynamo", "triton", "numba"} & sys.modules.keys())
"""


def test_installing_after_the_import_and_the_notice_at_the_first_use():
    if peer("torch").cuda.is_available():
        pytest.skip("there is a real GPU")
    assert python("-c", NOTEBOOK).stderr.splitlines() == [
        "False False",
        "tensor([1., 0.])",
        "refnet: PyTorch's card is the emulator. PyTorch's own operators run on the CPU.",
        "tensor([1., 0.], device='cuda:0')",
        "True set()",
    ]
