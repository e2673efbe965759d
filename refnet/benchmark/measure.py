"""One layer at one size: check every implementation's result, then time it."""

import sys
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refnet._util.dtypes import compute_type
from refnet.benchmark.peers import Implementation, peers
from refnet.benchmark.timers import Call, Timer, Timing
from refnet.benchmark.workloads import (
    FUSED,
    MAX_ELEMENTS,
    SUITE,
    Workload,
    first_of,
    workload,
)
from refnet.core.checks import Shape
from refnet.testing.numerics.precision import is_float

# The error allowed, relative to the largest value. It is loose, since it only has to keep wrong
# code from being timed. The strict check is `check_parity`.
TOLERANCE = 1e-3
TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5}  # four times the machine epsilon


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Measurement:
    label: str
    shape: Shape
    dtype: str
    direction: str
    refnet: Timing
    peers: dict[str, Timing]
    bandwidth_share: float | None  # on a device: the least traffic over the time, against a copy
    peak_memory: float | None  # on the cpu: what the call allocates, over the input's size

    def speedups(self, peer: str) -> tuple[float, float]:
        theirs = self.peers[peer]
        return (
            theirs.call_seconds / self.refnet.call_seconds,
            theirs.kernel_seconds / self.refnet.kernel_seconds,
        )


def measure(
    label: str, shape: Shape, timer: Timer, dtype: str = "float32"
) -> Iterator[Measurement]:
    name, options = SUITE[label]
    # A fused kernel never holds the array that the limit is for. The reference does, and so it
    # computes only a part: the last head of the last sequence.
    fused = FUSED[label] if label in FUSED and FUSED[label].shape == shape else None
    checked = np.s_[-1:, -1:] if fused else ...
    work = workload(
        name, shape, dtype, options, max_elements=sys.maxsize if fused else MAX_ELEMENTS
    )
    on_cpu = timer.place == "cpu"
    implementations = {
        "refnet": _refnet(work if on_cpu else work.on_device(timer.kernels)),
        **peers(work, timer, fused),
    }
    # The cuda back end is compared with the cpu one, and the cpu one with itself in float64.
    reference_work = work.part(checked) if fused else work
    reference = _refnet(_in_float64(reference_work) if on_cpu else reference_work)

    for direction in ("forward", "backward"):
        expected, timings = _result(reference, direction), {}
        for who, implementation in implementations.items():
            if call := getattr(implementation, direction):
                if who == "refnet" or not work.spec.draws_mask:  # peers draw other masks
                    got = _result(implementation, direction)[checked]
                    _check(f"{who}'s {label}, {direction}", got, expected, dtype)
                timings[who] = timer.time(call)

        own, fraction, memory = timings.pop("refnet"), None, None
        if timer.copy_bandwidth:
            fraction = work.least_traffic(direction) / own.kernel_seconds / timer.copy_bandwidth
        else:
            # An embedding's indices are tiny, so its memory is measured against its output.
            size = (work.inputs[0] if work.differentiable else work.dy).nbytes
            memory = peak_bytes(getattr(implementations["refnet"], direction)) / size
        yield Measurement(label, shape, dtype, direction, own, timings, fraction, memory)


def _refnet(work: Workload) -> Implementation:
    def forward() -> Any:
        train = work.spec.draws_mask or work.spec.in_training
        return work.layer.forward(*work.inputs, train=train, seed=0)

    def backward() -> Any:
        dinputs, grads = work.layer.backward(work.dy, cache)
        return *dinputs[: work.differentiable], *grads.values()

    _, cache = forward()
    return Implementation(lambda: first_of(forward()[0]), backward)


def _in_float64(work: Workload) -> Workload:
    inputs = tuple(x.astype(np.float64) if is_float(x) else x for x in work.inputs)
    return replace(work, layer=work.layer.astype(np.float64), inputs=inputs)


def _result(implementation: Implementation, direction: str) -> np.ndarray:
    result = getattr(implementation, direction)()
    return implementation.to_host(result if direction == "forward" else result[0])


def _check(what: str, got: np.ndarray, expected: np.ndarray, dtype: str) -> None:
    if got.shape != expected.shape:
        raise WrongResultError(f"{what} has shape {got.shape}; expected {expected.shape}")
    got, expected = (x.astype(compute_type(x.dtype), copy=False) for x in (got, expected))
    error, largest = np.abs(got - expected).max(), np.abs(expected).max()
    if not error <= TOLERANCES.get(dtype, TOLERANCE) * largest:
        raise WrongResultError(f"{what} is off by {error:.3g}, in values up to {largest:.3g}")


def peak_bytes(call: Call) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
