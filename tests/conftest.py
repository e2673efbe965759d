import gc
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from refnet._util.dtypes import as_dtype
from refnet.compiler.availability import why_no_nvidia_compiler
from refnet.compiler.cuda_cpp.nvcc import why_no_nvcc
from refnet.emulator import sanitize

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # the first example of a kind waits for the compiler
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Two workers on two cores gain nothing from more threads, and subprocesses inherit this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Compiling makes millions of objects. At the default threshold, a tenth of the time goes to
# looking for cycles among them.
gc.set_threshold(30_000)


# These import the tuned kernels, or NVIDIA's packages, before any mark could leave them out.
NEED_NVIDIA = [
    "cuda/tuned",
    "cuda/runtime/test_launching.py",
    "cuda/test_bfloat16.py",
]
collect_ignore = NEED_NVIDIA if why_no_nvidia_compiler() else []


def pytest_collection_modifyitems(config, items):
    """Leave out the tests for the other compiler, and the slow ones unless they are asked for.

    `@pytest.mark.thorough` leaves out a whole test without REFNET_THOROUGH=1, which CI sets. With
    `dtype=["float32"]` it keeps the runs in which that parameter has one of those values.
    `@pytest.mark.exhaustive` does the same with REFNET_EXHAUSTIVE=1, which CI has no time for.
    """
    cannot_run = ["nvidia" if why_no_nvidia_compiler() else "base"]
    if why_no_nvcc() and not os.environ.get("REFNET_REQUIRE_PEERS"):
        cannot_run.append("nvcc")

    def is_asked_for(item, level):
        mark = item.get_closest_marker(level)
        if mark is None or os.environ.get(f"REFNET_{level.upper()}"):
            return True
        kept = (item.callspec.params[name] in values for name, values in mark.kwargs.items())
        return bool(mark.kwargs) and all(kept)

    def is_kept(item):
        asked_for = is_asked_for(item, "thorough") and is_asked_for(item, "exhaustive")
        return asked_for and not any(map(item.get_closest_marker, cannot_run))

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture(params=["plain", pytest.param("tuned", marks=pytest.mark.nvidia)])
def kernels(request):
    return request.param


@pytest.fixture(
    params=["float16", pytest.param("bfloat16", marks=pytest.mark.thorough), "float32", "float64"]
)
def dtype(request):
    return as_dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def launches(monkeypatch):
    """Each launch of a refnet kernel as (kernel, configuration, arguments). They still run."""
    from refnet.cuda.runtime.choice import current_executor

    executor = current_executor()
    seen, launch = [], executor.launch
    monkeypatch.setattr(executor, "launch", lambda *call: seen.append(call) or launch(*call))
    return seen


@pytest.fixture
def no_collector():
    """For tests of Ctrl-C. An interrupt that lands in a garbage collector's callback is lost."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _sanitized():
    with sanitize():
        yield
