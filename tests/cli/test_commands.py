import re
from dataclasses import replace

import pytest

import refnet
from refnet import training
from refnet.cuda import executor
from refnet.cuda.tuned.tanh import tanh_backward
from tests.helpers import command, plant, python


def test_parity_of_chosen_layers():
    done = command("parity", "relu", "softmax")
    assert done.exit_code == 0
    assert f"cpu and cuda ({executor()}) against the float64" in done.output
    assert "3 of 3 cases agree" in done.output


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
