"""Mutation: with any one barrier of our kernels deleted from the source, the sanitizer objects."""

import shutil

import pytest

from tests.helpers import ROOT, python

BARRIERS = [
    (path.relative_to(ROOT), number)
    for path in sorted((ROOT / "refnet" / "cuda").rglob("*.py"))
    for number, line in enumerate(path.read_text("utf-8").splitlines())
    if line.strip().startswith("cuda.sync")
]

WORK = """
import numpy as np, refnet
from refnet.testing import check_parity
layer = refnet.{}
check_parity(layer, np.random.default_rng(0).normal(size=(2, 2048)).astype("f4")).assert_ok()
"""
USERS = {"teams.py": "Softmax()", "matmul.py": "Linear(2048, 3)"}


def test_all_barriers_are_found():
    assert [path.name for path, _ in BARRIERS] == ["matmul.py", "teams.py", "teams.py"]


@pytest.mark.parametrize(("path", "number"), BARRIERS, ids=str)
@pytest.mark.thorough
def test_deleting_a_barrier_is_caught(path, number, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "refnet", tmp_path / "refnet")
    lines = (ROOT / path).read_text("utf-8").splitlines()
    lines[number] = ""
    (tmp_path / path).write_text("\n".join(lines), "utf-8")

    monkeypatch.chdir(tmp_path)
    environment = {"REFNET_EXECUTOR": "emulator", "REFNET_CACHE_DIR": str(tmp_path)}
    done = python("-c", WORK.format(USERS[path.name]), **environment)
    last_line = done.stderr.splitlines()[-1]
    assert "KernelError" in last_line
    assert "in a race" in last_line
    assert str(tmp_path / path) in last_line
