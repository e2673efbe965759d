"""The evidence in docs/oracle-evidence.md. From the checkout, with the dev and peers extras:

python -m benchmarks.oracle [cost] [alarms] [libraries]
"""

import importlib
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.implementations import formulas, libraries
from benchmarks.implementations.correct import VARIANTS
from benchmarks.implementations.known_faults import ADAPTERS, KNOWN_FAULTS, by_library
from refnet.testing import check_implementation, list_cases

SEED = 1  # the tests use 0


def correct_implementations():
    """By name: the layer, its options, the functions and their framework."""
    pool = {name: (*variant, "numpy") for name, variant in VARIANTS.items()}
    return pool | {
        f"PyTorch's {name}": (*rest, [f], "torch") for name, (*rest, f) in in_pytorch().items()
    }


def in_pytorch():
    ops = {
        f"{name}, as an Op": (op, {}, f) for name, (op, f) in formulas.with_pytorch(torch).items()
    }
    return libraries.pytorch(torch) | ops


def alarms():
    pool, raised, cases, closest = correct_implementations(), 0, 0, 0
    for name, (layer, options, functions, framework) in pool.items():
        listed = list_cases(layer, options=options, seed=SEED)
        report = check_implementation(layer, *functions, framework=framework, cases=listed)
        cases += len(listed)
        if not report.conventions:
            closest = max(closest, *(comparison.ratio for comparison in report.comparisons))
        if not report.ok:
            raised += 1
            print(f"{name}: {report}")
    print(f"False alarms: {raised}, on {len(pool)} implementations and {cases:,} cases")
    print(f"The closest call of those with refnet's conventions: {closest:.2f} of its allowance")


def one_default_check(name):
    layer, options, forward = in_pytorch()[name]
    start = time.perf_counter()
    check_implementation(layer, forward, options=options, framework="torch")
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def cost():
    for name in in_pytorch():
        # Each check gets a new process, so that the peak memory is its own.
        with ProcessPoolExecutor(1) as process:
            seconds, gigabytes = process.submit(one_default_check, name).result()
        print(f"{name:32} {seconds:5.1f} s {gigabytes:5.2f} GB")


def other_libraries():
    for library, adapter in ADAPTERS.items():
        module, framework = (
            importlib.import_module(library),
            "torch" if library == "torch" else "numpy",
        )
        for dtype in ("float32", "float16") if library == "torch" else ("float32",):
            print(f"\n{library} {module.__version__}, {dtype}")
            for name, (layer, options, forward) in adapter(module).items():
                report = check_implementation(
                    layer, forward, None, dtype, options, framework=framework
                )
                kinds = sorted({outcome.case.kind for outcome in report.failures})
                if kinds or report.conventions:
                    print(f"  {name}: fails {kinds}; conventions {report.conventions}")
        for fault in (fault for fault in KNOWN_FAULTS if fault.library == library):
            got, right = (np.ravel(x)[:4] for x in (by_library(fault, module), fault.right))
            print(f"  by hand, {fault.what}, {fault.kind}: {fault.tensor} is {got}, not {right}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # on some CPUs its GELU is off by 1e-6
    torch.backends.nnpack.set_flags(False)  # its Winograd and Fourier transforms round more
    parts = {"cost": cost, "alarms": alarms, "libraries": other_libraries}
    for part in sys.argv[1:] or parts:
        parts[part]()
