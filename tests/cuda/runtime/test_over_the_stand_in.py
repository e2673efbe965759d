"""The GPU executor, over a stand-in for the CUDA driver. Each test starts a process for that."""

import re
from pathlib import Path

import pytest

from tests.helpers import python

pytestmark = pytest.mark.nvidia

FILES = sorted(Path(__file__).with_name("over_the_stand_in").glob("*.py"))
SOFTMAX = "import numpy as np, refnet; print(np.asarray(refnet.Softmax().on('cuda')([0, 0])))\n"


def over_the_stand_in(*args, **environment):
    return python("-m", "tests.stand_in", *args, **environment)


@pytest.fixture
def run(tmp_path):
    def run(script, *options, **environment):
        (file := tmp_path / "script.py").write_text(script)
        return over_the_stand_in(*options, file, **environment)

    return run


@pytest.mark.thorough
def test_memory_launches_other_libraries_and_generation():
    files = [file for file in FILES if file.stem != "conftest"]
    done = over_the_stand_in("-m", "pytest", "-q", "-p", "no:cacheprovider", *files)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "--kernels tuned",
        "linear --dtype bfloat16",  # on tensor cores
        pytest.param("--kernels plain", marks=pytest.mark.exhaustive),
        pytest.param("--dtype bfloat16", marks=pytest.mark.exhaustive),
        pytest.param("--dtype float16", marks=pytest.mark.exhaustive),
        pytest.param("--dtype float64", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.thorough
def test_every_layer_agrees_with_numpy(arguments):
    done = over_the_stand_in("-m", "refnet", "parity", *arguments.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cuda (gpu, " in done.stdout


def test_a_second_process_compiles_nothing(run, tmp_path):
    no_compilers = """
from refnet.compiler.numba import linking, toolchain
toolchain.specialize = linking._link = None
"""
    options = ("--skip-kernels", "--capability", "8.6")
    cache = {"REFNET_CACHE_DIR": str(tmp_path / "cache")}
    assert "is not callable" in run(no_compilers + SOFTMAX, *options, **cache).stderr
    for script in (SOFTMAX, no_compilers + SOFTMAX):
        done = run(script, *options, **cache)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (("--capability", "7.0"), r'capability 7\.0, .* CUDA 12 can\. .*pip install "\.\[cu12\]"'),
        (("--driver", "12.4"), r'driver is for CUDA 12\.4.* Update .*pip install "\.\[cu12\]"'),
        (("--capability", "3.7"), "too old for any toolkit"),
        (("--capability", "19.0"), "It needs a newer one"),
    ],
)
@pytest.mark.thorough
def test_a_card_that_the_toolkit_cannot_serve_gets_the_emulator_and_advice(options, advice, run):
    with_a_signature = "from numba import cuda; cuda.jit('void(int32)')(lambda x: None)"
    done = run(SOFTMAX + with_a_signature, *options)
    assert (done.returncode, done.stdout) == (0, "[0.5 0.5]\n"), done.stderr
    assert re.search(f"cannot use the GPU: .*{advice}.*\n.*using the emulator", done.stderr)


@pytest.mark.thorough
def test_such_a_card_is_an_error_if_it_was_asked_for(run):
    done = run(SOFTMAX, "--capability", "7.0", REFNET_EXECUTOR="gpu")
    assert re.search("ExecutorError: .*gpu executor: .*cu12", done.stderr)


@pytest.mark.thorough
def test_a_card_of_a_newer_minor_version_runs_the_nearest_code(run):
    done = run(SOFTMAX + "print(refnet.cuda.executor())", "--capability", "9.5")
    assert done.stdout == "[0.5 0.5]\ngpu\n", done.stderr


@pytest.mark.thorough
def test_a_forked_child_and_a_faulty_kernel_are_told_the_cause(run):
    script = """
import os, sys
from refnet.cuda.runtime.launch import launch
if not os.fork():
    try:
        refnet.cuda.empty(10**6, np.int8)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()

@refnet.cuda.kernel_tools().cuda.jit
def overrun(x):
    x[1000] = 0

x = refnet.cuda.empty(1, np.float32)
launch(overrun, (1, 1), 1, x, real=np.float32)
print("queued")
float(x)
"""
    done = run(SOFTMAX + script)
    assert re.search('NOT_INITIALIZED.*forked.*"spawn"\n', done.stdout)
    assert "queued" in done.stdout
    assert re.search("cuMemcpyDtoH .*ILLEGAL_ADDRESS.*REFNET_EXECUTOR=emulator", done.stderr)
