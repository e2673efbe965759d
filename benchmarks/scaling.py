"""Time and memory for ten times the rows, on both back ends: python benchmarks/scaling.py"""

import timeit

import refnet
from refnet.benchmark.measure import peak_bytes
from refnet.benchmark.workloads import SUITE, workload
from refnet.cuda.runtime.choice import current_executor

LABELS = (
    "softmax",
    "softmax_cross_entropy",
    "layer_norm",
    "reduction max",
    "dropout",
    "linear",
    "grn",
)


def cost(label, rows, device):
    name, options = SUITE[label]
    work = workload(name, (rows, 64 if device == "cuda" else 256), "float32", options)
    work = work.on_device() if device == "cuda" else work

    def both_passes():
        _, cache = work.layer.forward(*work.inputs, train=True)
        work.layer.backward(work.dy, cache)
        if device == "cuda":
            current_executor().synchronize()

    return min(timeit.repeat(both_passes, number=1, repeat=4)), peak_bytes(both_passes)


if __name__ == "__main__":
    for device, rows in (("cpu", 4096), ("cuda", 512)):
        where = "cpu" if device == "cpu" else f"cuda ({refnet.cuda.executor()})"
        for label in LABELS:
            small, large = cost(label, rows, device), cost(label, 10 * rows, device)
            time, memory = (b / a for a, b in zip(small, large, strict=True))
            print(f"{where:16} {label:22} time {time:4.1f}×  host memory {memory:4.1f}×")
