"""The emulator, with every check on, beside Numba's simulator: python benchmarks/emulator_speed.py

Numba is either a compiler or a simulator, so each side is timed in a process of its own.
"""

import json
import math
import os
import subprocess
import sys
import timeit

import numpy as np
from numba import cuda

import refnet
from refnet.emulator import emulate, sanitize


@cuda.jit
def tiled_matmul(a, b, c):
    tile_a = cuda.shared.array((16, 16), np.float32)
    tile_b = cuda.shared.array((16, 16), np.float32)
    col, row = cuda.grid(2)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    total = np.float32(0)
    for start in range(0, a.shape[1], 16):
        tile_a[ty, tx] = a[row, start + tx]
        tile_b[ty, tx] = b[start + ty, col]
        cuda.syncthreads()
        for k in range(16):
            total += tile_a[ty, k] * tile_b[k, tx]
        cuda.syncthreads()
    c[row, col] = total


@cuda.jit
def block_softmax(x, y):
    """A block of 128 threads for each row, with two trees in shared memory."""
    maxima = cuda.shared.array(128, np.float32)
    sums = cuda.shared.array(128, np.float32)
    row, t = cuda.blockIdx.x, cuda.threadIdx.x
    value = x[row, t] if t < x.shape[1] else np.float32(-math.inf)
    maxima[t] = value
    for step in range(7):
        cuda.syncthreads()
        if t < 64 >> step:
            maxima[t] = max(maxima[t], maxima[t + (64 >> step)])
    cuda.syncthreads()
    sums[t] = value = math.exp(value - maxima[0])
    for step in range(7):
        cuda.syncthreads()
        if t < 64 >> step:
            sums[t] += sums[t + (64 >> step)]
    cuda.syncthreads()
    if t < x.shape[1]:
        y[row, t] = value / sums[0]


def time_all():
    simulated = refnet.cuda.executor() == "simulator"
    runnable = (lambda kernel: kernel) if simulated else emulate
    rng = np.random.default_rng(0)
    a, x = rng.random((64, 64), np.float32), rng.random((32, 100), np.float32)
    c, y = np.empty_like(a), np.empty_like(x)
    jobs = {
        "textbook matmul, 64³": lambda: runnable(tiled_matmul)[(4, 4), (16, 16)](a, a, c),
        "textbook softmax, 32×100": lambda: runnable(block_softmax)[32, 128](x, y),
    }
    with sanitize():
        repeat = 2 if simulated else 10
        seconds = {
            name: min(timeit.repeat(job, number=1, repeat=repeat)) for name, job in jobs.items()
        }
    np.testing.assert_allclose(c, a @ a, rtol=1e-5)
    np.testing.assert_allclose(y, refnet.Softmax()(x), rtol=1e-5)
    return seconds


def time_in_process(**environment):
    command = [sys.executable, __file__, "--one-side"]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


if __name__ == "__main__" and "--one-side" in sys.argv:
    print(json.dumps(time_all()))
elif __name__ == "__main__":
    emulator = time_in_process(REFNET_EXECUTOR="emulator")
    simulator = time_in_process(REFNET_EXECUTOR="simulator", NUMBA_ENABLE_CUDASIM="1")
    for name, seconds in emulator.items():
        print(
            f"{name:26} emulator {seconds * 1e3:6.1f} ms, {simulator[name] / seconds:5.0f}× as fast"
        )
