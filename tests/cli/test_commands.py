import re
from dataclasses import replace

import pytest

import refnet
from refnet import training
from refnet.compiler.availability import compiler_name, how_to_install
from refnet.cuda import executor
from refnet.cuda.tanh import tanh_backward
from tests.helpers import command, plant, python


@pytest.mark.parametrize("kernels", ["plain", pytest.param("tuned", marks=pytest.mark.nvidia)])
def test_parity_of_chosen_layers(kernels, launches):
    done = command("parity", "relu", "softmax", "--kernels", kernels)
    assert done.exit_code == 0
    where = f"{executor()}, {kernels} kernels, compiled by {compiler_name()}"
    assert f"cpu and cuda ({where}) against the float64" in done.output
    assert "3 of 3 cases agree" in done.output
    are_tuned = {".tuned." in kernel.py_func.__module__ for kernel, *_ in launches}
    assert are_tuned == {kernels == "tuned"}


ASKING_FOR_TUNED = [
    "parity relu --kernels tuned",
    "profile relu --kernels both",
    "bench relu --kernels both",
    "generate a-model a --backend cuda --kernels tuned",
]


@pytest.mark.base
@pytest.mark.parametrize("line", ASKING_FOR_TUNED)
def test_tuned_kernels_without_their_compiler_get_the_command_that_installs_it(line, launches):
    done = command(*line.split())
    assert (done.exit_code, done.stdout, launches) == (2, "", [])
    assert done.stderr.count("\n") == 1
    assert how_to_install() in done.stderr


def test_the_simulator_refuses_what_it_cannot_run():
    lines = [*ASKING_FOR_TUNED, "parity relu tft"]
    script = f"""
from tests.helpers import command
for line in {lines}:
    done = command(*line.split())
    print(done.exit_code, done.stderr.splitlines()[-1])
"""
    *tuned, too_slow = python("-c", script, REFNET_EXECUTOR="simulator").stdout.splitlines()
    assert len(tuned) == len(ASKING_FOR_TUNED)
    assert all(re.match("2 error: .* the simulator runs only the plain", line) for line in tuned)
    assert too_slow.startswith("2 error: the simulator is too slow for tft;")


def test_parity_exits_with_1_on_a_mismatch(monkeypatch):
    plant(monkeypatch, "cuda", "relu_backward", tanh_backward)
    done = command("parity", "relu", "tanh")
    assert done.exit_code == 1
    assert re.search(r"relu .* ok .* FAILED", done.output)
    assert "1 of 2 cases agree" in done.output


def test_training_on_the_cpu_reaches_95_percent(tmp_path):
    done = command("train", "--backend", "cpu", "--plot", tmp_path / "[b]curves.png")
    assert float(re.search(r"accuracy ([\d.]+)%", done.output)[1]) >= 95
    assert (tmp_path / "[b]curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_training_on_both_reports_the_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "FULL_JOB", replace(training.FULL_JOB, steps=2))
    monkeypatch.chdir(tmp_path)
    done = command("train")
    assert f"cuda ({executor()}): held-out accuracy" in done.output
    assert float(re.search(r"gap between the losses: (\S+)", done.output)[1]) < 1e-3
    assert (tmp_path / "training.png").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["parity", "[red]conv"], "there is no layer '[red]conv'; choose from attention"),
        (["train", "--plot", "nowhere/a.png"], "there is no folder 'nowhere'"),
        (["train", "--plot", "a.doc"], "should end in .png"),
    ],
)
def test_mistakes_are_refused_before_any_work(args, message, launches):
    done = command(*args)
    assert (done.exit_code, launches) == (2, [])
    assert message in done.output


def test_info_says_why_there_is_nothing_better():
    done = python("-m", "refnet", "info", REFNET_EXECUTOR="simulator", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert re.search(rf"refnet +{refnet.__version__}", done.stdout)
    assert re.search(r"executor +simulator", done.stdout)
    assert re.search(r"no gpu +\S", done.stdout)
    assert re.search(r"no emulator +.*REFNET_EXECUTOR", done.stdout)


def test_an_executor_that_cannot_run_is_one_line_and_no_traceback():
    done = python("-m", "refnet", "parity", REFNET_EXECUTOR="gpu", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
