"""One layer at one size: check every contender's result, then time it."""

import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refnet.benchmark.peers import Contender, peers
from refnet.benchmark.timers import Call, Timer, Timing
from refnet.benchmark.workloads import SUITE, Workload, first_of, workload
from refnet.layers.checks import Shape

TOLERANCE = 1e-3  # of the largest value: this guards the timing, and check_parity the last digits


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Measurement:
    label: str
    shape: Shape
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


def measure(label: str, shape: Shape, timer: Timer) -> Iterator[Measurement]:
    name, options = SUITE[label]
    work = workload(name, shape, "float32", options)
    on_cpu = timer.place == "cpu"
    contenders = {
        "refnet": _refnet(work if on_cpu else work.on_device()),
        **peers(work, timer.place),
    }
    # The cuda back end is held to the cpu one, and that to itself in float64.
    reference = _refnet(_in_float64(work) if on_cpu else work)

    for direction in ("forward", "backward"):
        expected, timings = _result(reference, direction), {}
        for who, contender in contenders.items():
            if call := getattr(contender, direction):
                if who == "refnet" or name != "dropout":  # other libraries draw other masks
                    _check(f"{who}'s {label}, {direction}", _result(contender, direction), expected)
                timings[who] = timer.time(call)

        own, share, memory = timings.pop("refnet"), None, None
        if timer.copy_bandwidth:
            share = _least_traffic(work, direction) / own.kernel_seconds / timer.copy_bandwidth
        else:
            size = (work.inputs[0] if work.moving else work.dy).nbytes  # indices are no measure
            memory = peak_bytes(getattr(contenders["refnet"], direction)) / size
        yield Measurement(label, shape, direction, own, timings, share, memory)


def _refnet(work: Workload) -> Contender:
    def forward() -> Any:
        return work.layer.forward(*work.inputs, train=work.name == "dropout", seed=0)

    def backward() -> Any:
        dinputs, grads = work.layer.backward(work.dy, cache)
        return *dinputs[: work.moving], *grads.values()

    _, cache = forward()
    return Contender(lambda: first_of(forward()[0]), backward)


def _in_float64(work: Workload) -> Workload:
    inputs = tuple(x.astype(np.float64) if x.dtype.kind == "f" else x for x in work.inputs)
    return replace(work, layer=work.layer.astype(np.float64), inputs=inputs)


def _result(contender: Contender, direction: str) -> np.ndarray:
    result = getattr(contender, direction)()
    return contender.to_host(result if direction == "forward" else result[0])


def _check(what: str, got: np.ndarray, expected: np.ndarray) -> None:
    if got.shape != expected.shape:
        raise WrongResultError(f"{what} has shape {got.shape}; expected {expected.shape}")
    error, largest = np.abs(got - expected).max(), np.abs(expected).max()
    if not error <= TOLERANCE * largest:
        raise WrongResultError(f"{what} is off by {error:.3g}, in values up to {largest:.3g}")


def _least_traffic(work: Workload, direction: str) -> int:
    """The bytes that move if each input is read once and each output written once."""
    x, y = sum(x.nbytes for x in work.inputs[: work.moving]), first_of(work.dy).nbytes
    params = sum(param.nbytes for param in work.layer.params.values())
    if direction == "forward":
        return x + params + y
    needs_forward = getattr(work.layer, "op", work.name) not in ("sum", "mean", "dropout")
    return y + x * needs_forward + x + (1 if work.name == "embedding" else 2) * params


def peak_bytes(call: Call) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
