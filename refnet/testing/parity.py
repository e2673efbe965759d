"""The cuda back end against the cpu one."""

from dataclasses import replace
from typing import Any

import numpy as np

from refnet.cuda import DeviceArray, executor
from refnet.emulator import sanitize
from refnet.layers.base import Layer
from refnet.testing.passes import (
    both_passes,
    check_is_layer,
    finish_passes,
    named_outputs,
    on_host,
    random_gradient,
)
from refnet.testing.report import Comparison, Report, compare, failure
from refnet.testing.rounding import allowed_errors


def check_parity(
    layer: Layer,
    *inputs: Any,
    train: bool = True,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run `layer` forward and backward on both back ends, and compare every element.

    On the emulator, a race or another fault in a kernel raises KernelError.
    Each element is allowed what rounding can explain for these very inputs. Giving `rtol` or `atol`
    replaces that with atol + rtol * |expected|, for a layer whose arithmetic NumPy does not see.
    """
    check_is_layer("check_parity", layer)
    cpu, cuda, inputs = layer.on("cpu"), layer.on("cuda"), on_host(inputs)
    options: dict[str, Any] = {"train": train, "seed": seed}

    dy = random_gradient(cpu(*inputs, **options))
    expected = both_passes(cpu, inputs, dy, **options)
    with sanitize():
        y, cache = cuda.forward(*inputs, **options)
        got = finish_passes(cuda, len(inputs), y, cache, dy)
    if rtol is None and atol is None:
        allowed = allowed_errors(cpu, inputs, dy, expected, **options)
    else:
        with np.errstate(invalid="ignore"):
            sizes = {name: np.abs(value, dtype=np.float64) for name, value in expected.items()}
            allowed = {name: (atol or 0) + (rtol or 0) * size for name, size in sizes.items()}

    def judge(name: str) -> Comparison:
        if name not in got or name not in expected:
            return failure(name, f"is missing on {'cpu' if name in got else 'cuda'}")
        if got[name].dtype != expected[name].dtype:
            return failure(name, f"has dtype {got[name].dtype}; expected {expected[name].dtype}")
        return compare(name, got[name], expected[name], allowed[name])

    output, *gradients = map(judge, expected | got)
    if not output.problem and not isinstance(named_outputs(y)[output.name], DeviceArray):
        output = replace(output, problem="is a host array on cuda too: did any kernel run?")
    dtype = expected[output.name].dtype
    title = f"{type(layer).__name__} in {dtype}, cuda ({executor()}) against cpu"
    return Report(title, (output, *gradients))
