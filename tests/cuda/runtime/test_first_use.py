"""A first call imports, chooses and compiles. Threads and Ctrl-C must not spoil any of it."""

import signal
import threading

import pytest

from refnet._util.first_use import defer_interrupts, once
from tests.helpers import python

THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, refnet

sys.setswitchinterval(1e-4)
layers, x = [refnet.ReLU(), refnet.Tanh(), refnet.ELU(), refnet.ReLU()], np.float32([[1, -2]])
start = threading.Barrier(len(layers))

def agrees(layer):
    start.wait()
    return np.allclose(np.asarray(layer.on("cuda")(x)), layer(x))

print(*ThreadPoolExecutor(len(layers)).map(agrees, layers))
if refnet.cuda.executor() == "emulator":
    from numba.cuda import dispatcher
    assert dispatcher.get_current_device.__module__ == "numba.cuda.api"
"""


@pytest.mark.parametrize("executor", ["emulator", "simulator"])
@pytest.mark.thorough
def test_threads_that_start_together_on_a_cold_cache(executor, tmp_path):
    done = python("-c", THREADS, REFNET_EXECUTOR=executor, REFNET_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 4), done.stderr
    assert done.stderr.count("refnet: using the") == 1


# Each try sends itself a real SIGINT at the first of these moments that has not yet had one.
INTERRUPTS = """
import signal, sys, threading
import numpy as np, refnet

moments, armed = set(sys.argv[1:]), False

def interrupt_at(moment):
    global armed
    if armed and moment in moments:
        armed = False
        moments.remove(moment)
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(lambda event, args: interrupt_at(args[0] if event == "import" else event))
x, tries = np.float32([[1, -2]]), 0
while not armed:
    armed, tries = True, tries + 1
    try:
        refnet.ReLU().on("cuda")(x)
    except KeyboardInterrupt:
        pass

# Another thread would hang on any lock that was left held.
again = lambda: print(np.asarray(refnet.ReLU().on("cuda")(x.astype("float64"))).tolist())
thread = threading.Thread(target=again, daemon=True)
thread.start()
thread.join(60)
print(tries, sorted(moments), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.mark.parametrize(
    ("moments", "executor"),
    [
        ("numba.np.ufunc numba.cuda.cpython.listobj", "emulator"),
        ("refnet.emulator.ptx.parser", "emulator"),
        ("numba.cuda.dispatcher refnet.cuda.language os.rename", "emulator"),
        ("numba.cuda.simulator.kernelapi refnet.cuda.grid", "simulator"),
    ],
)
@pytest.mark.thorough
@pytest.mark.exhaustive(moments=["numba.cuda.dispatcher refnet.cuda.language os.rename"])
def test_a_first_call_works_after_ctrl_c(moments, executor, tmp_path):
    environment = {"REFNET_EXECUTOR": executor, "REFNET_CACHE_DIR": str(tmp_path)}
    done = python("-c", INTERRUPTS, *moments.split(), **environment)
    expected = ["[[1.0, 0.0]]", f"{len(moments.split()) + 1} [] True"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert all(path.suffix in (".ptx", ".o") for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(("presses", "finishes"), [(1, True), (2, False)])
def test_one_ctrl_c_is_deferred_and_a_second_is_not(presses, finishes):
    finished = False
    with pytest.raises(KeyboardInterrupt), defer_interrupts(), defer_interrupts():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished = True
    assert finished == finishes
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_once_runs_again_only_after_a_failure():
    calls, second_is_near = [], threading.Event()

    @once
    def choose():
        calls.append(None)
        if len(calls) == 1:
            raise RuntimeError
        second_is_near.wait()
        return len(calls)

    with pytest.raises(RuntimeError):
        choose()
    threads = [threading.Thread(target=choose) for _ in range(2)]
    for thread in threads:
        thread.start()
    second_is_near.set()
    for thread in threads:
        thread.join()
    assert (choose(), len(calls)) == (2, 2)
