"""The benchmark's comparison with PyTorch's FlashAttention, rehearsed at a small size."""

from types import SimpleNamespace

import pytest

from refnet.benchmark.measure import measure
from refnet.benchmark.timers import DeviceTimer
from refnet.benchmark.workloads import FUSED, sweep
from refnet.cuda.runtime.choice import current_executor


@pytest.mark.nvidia
def test_a_gpu_runs_the_large_size_in_sixteen_bits_alone():
    gpu = SimpleNamespace(place="gpu", on_gpu=True)
    assert sweep("attention causal", gpu, "bfloat16") == [(4, 16, 4096, 64)]
    assert (4, 16, 4096, 64) not in sweep("attention causal", gpu, "float32")


@pytest.mark.thorough
def test_both_passes_are_checked_and_timed_beside_pytorchs(torch, monkeypatch):
    label, shape = "attention causal", (2, 2, 16, 64)
    monkeypatch.setitem(FUSED, label, FUSED[label]._replace(shape=shape))
    attend, others_allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def spy(*args, **options):
        others_allowed.add(torch.backends.cuda.math_sdp_enabled())
        return attend(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    forward, backward = measure(label, shape, DeviceTimer(current_executor()), "float16")
    assert forward.peers.keys() == backward.peers.keys() == {"torch"}
    assert others_allowed == {False}
