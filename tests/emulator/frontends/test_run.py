"""`refnet run` and `install`, each in a process of its own."""

import os
import re
import signal
from pathlib import Path

import pytest

from refnet.compiler.availability import why_no_nvidia_compiler
from tests.helpers import ROOT, command, python

PROGRAM = Path(__file__).with_name("numba_program.py")
STREAMS = PROGRAM.with_name("streams_program.py")


def refnet_run(*args, **environment):
    return python("-m", "refnet", "run", *args, **environment)


def script(folder, source, name="program.py"):
    (folder / name).write_text(source)
    return folder / name


@pytest.mark.thorough
def test_a_projects_gpu_tests_pass():
    result = refnet_run("-m", "pytest", "--noconftest", "-q", PROGRAM, STREAMS)
    assert result.returncode == 0, result.stdout + result.stderr
    expected = "42 passed, 3 skipped" if why_no_nvidia_compiler() else "44 passed, 1 skipped"
    assert expected in result.stdout
    assert "on the emulator of sm_80, not on a GPU" in result.stderr


@pytest.mark.thorough
def test_the_workers_of_pytest_xdist_are_covered(tmp_path):
    test = "from numba import cuda\ndef test_device(): assert cuda.is_available()"
    result = refnet_run("-m", "pytest", "-q", "-n", 1, script(tmp_path, test))
    assert "1 passed" in result.stdout, result.stdout + result.stderr


INTROSPECTION = """
import sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name)
print({"numba", "triton", "numpy", "refnet"} & sys.modules.keys(), sys.customized)
sys.exit(3)
"""


@pytest.mark.thorough(as_module=[False])
@pytest.mark.parametrize("as_module", [False, True])
def test_the_program_sees_what_it_sees_under_python(as_module, tmp_path):
    path = script(tmp_path, INTROSPECTION)
    script(tmp_path, "import sys; sys.customized = True", "sitecustomize.py")
    args = (*(["-m", "program"] if as_module else [path]), "--help", "--profile", "--", "-m", "a b")
    folders = os.pathsep.join(map(str, (ROOT, tmp_path)))
    ours, pythons = (start(*args, PYTHONPATH=folders) for start in (refnet_run, python))
    assert (ours.returncode, ours.stdout) == (3, pythons.stdout)
    assert "set() True" in ours.stdout


FAULTY = """import sys
import numpy as np
from numba import cuda

@cuda.jit
def double(x):
    x[cuda.grid(1)] *= 2

print(cuda.get_current_device().compute_capability, {"triton", "torch"} & sys.modules.keys())
x = cuda.to_device(np.ones(32, np.float32))
double[1, 32](x)
double[1, 33](x)
"""


@pytest.mark.thorough
def test_a_fault_shows_the_programs_frames_and_the_profile_still_comes(tmp_path):
    path = script(tmp_path, FAULTY)
    result = refnet_run("--profile", "--arch", "sm_75", path)
    assert result.returncode == 1
    assert result.stdout.startswith("(7, 5) set()\n")
    assert "On the emulator: launches 2, global bytes read 256, written 128" in result.stdout
    assert "thread (32, 0, 0) reads out of bounds: element 32 of 'x'" in result.stderr
    first, *others = re.findall(r'File "(.*)", line (\d+)', result.stderr)
    assert first == (str(path), "12")
    assert {Path(file).name for file, _ in others} == {"dispatcher.py"}  # Numba's


@pytest.mark.thorough
def test_keep_going_lists_each_fault_once_at_the_end_and_fails(tmp_path):
    more = "double[1, 40](x)\nprint(x.copy_to_host()[0])"
    result = refnet_run("--keep-going", "--profile", script(tmp_path, FAULTY + more))
    assert result.returncode == 1
    assert "\n8.0\nOn the emulator: launches 3" in result.stdout
    assert re.search(r"refnet: 1 finding\n- kernel double: .* out of bounds.*\n$", result.stderr)


@pytest.mark.thorough
def test_keep_going_lists_a_fault_once_however_many_processes_have_it(tmp_path):
    again = "if not sys.argv[1:]: subprocess.run([sys.executable, __file__, '1'])"
    more = f"import subprocess, sys\ndouble[1, 32 + 8 * len(sys.argv)](x[: len(sys.argv)])\n{again}"
    assert (
        "refnet: 1 finding\n" in refnet_run("--keep-going", script(tmp_path, FAULTY + more)).stderr
    )


@pytest.mark.parametrize("status", [0, 3])
def test_with_no_finding_keep_going_has_the_programs_status(status, tmp_path):
    result = refnet_run("--keep-going", script(tmp_path, f"raise SystemExit({status})"))
    summary = "refnet: no findings" + ", but the program failed" * bool(status)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (status, summary)


LONG = """
from numba import cuda
import numpy as np

@cuda.jit
def count(x):
    while x[0] < 500:
        cuda.atomic.add(x, 0, 1)

count[1, 1](np.zeros(1, np.int32))
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("limit", "status"), [(100, 1), (0, 0)])
def test_the_limit_of_instructions(limit, status, tmp_path):
    result = refnet_run("--max-instructions", limit, script(tmp_path, LONG))
    assert result.returncode == status
    assert ("still running after 100 instructions" in result.stderr) == bool(status)


@pytest.mark.thorough
@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_a_program_that_a_signal_ends(tmp_path):
    result = refnet_run(script(tmp_path, "import signal; signal.raise_signal(signal.SIGTERM)"))
    assert result.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "there is no file 'missing.py'"),
        (["--arch", "sm_1", "missing.py"], "arch is 'sm_1'; expected one of sm_75"),
        (["--max-instructions", "-1", "missing.py"], "Invalid value"),
        (["-m"], "Missing argument"),
    ],
)
def test_bad_arguments(args, message):
    result = command("run", *args)
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.thorough
def test_numbas_simulator_is_refused():
    result = refnet_run("-m", "this", NUMBA_ENABLE_CUDASIM="1")
    assert result.returncode == 2
    assert "Numba is in simulator mode" in result.stderr


NOTEBOOK = """
import numpy as np, pytest, refnet.emulator

refnet.emulator.install(arch="sm_86")
from numba import cuda

@cuda.jit("void(int64[:])")
def count(x):
    for _ in range(100):
        cuda.atomic.add(x, 0, 1)

x = cuda.to_device(np.zeros(1, np.int64))
count[1, 1](x)
refnet.emulator.install(max_instructions=10)
assert x[0] == 100 and cuda.get_current_device().compute_capability == (8, 6)
with pytest.raises(refnet.emulator.KernelError, match="after 10 instructions"):
    count[1, 1](x)
with pytest.raises(ValueError, match="installed as sm_86"):
    refnet.emulator.install(arch="sm_75")
assert refnet.cuda.executor() == "emulator"
"""
EARLIER = "from numba import cuda; assert not cuda.is_available()"


@pytest.mark.thorough
@pytest.mark.parametrize("before", ["", EARLIER])
def test_install_before_or_after_numba_and_twice(before):
    result = python("-c", before + NOTEBOOK, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr


@pytest.mark.thorough
def test_a_signature_needs_no_install_whichever_is_imported_first():
    define = "\ncuda.jit('void(int32)')(lambda x: None)\nassert not cuda.is_available()"
    for imports in ("import refnet.emulator, numba.cuda", "import numba.cuda, refnet.emulator"):
        result = python("-c", f"{imports}; cuda = numba.cuda{define}")
        assert result.returncode == 0, result.stderr


@pytest.mark.thorough
def test_a_sample_of_numbas_own_tests(tmp_path):
    modules = "test_(forall|userexc|idiv|boolean|slicing|vecadd|array_args)$"
    benchmark = ROOT / "benchmarks" / "numba_suite.py"
    result = python(benchmark, tmp_path, "--only", "emulator", "--match", modules)
    assert re.search(r"emulator: 100.0% pass; \{'passed': \d\d\}", result.stdout), result.stdout
