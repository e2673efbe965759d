"""`load` and `load_inline`. The assertions on results are in the programs in sources/."""

from pathlib import Path

import pytest

from tests.helpers import python

pytestmark = [pytest.mark.nvcc, pytest.mark.thorough]

SOURCES = Path(__file__).with_name("sources")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("build")
    return folder, python("-m", "refnet", "run", SOURCES / "use_operators.py", folder)


def test_operators_see_the_card_and_their_faults_are_raised(first_run):
    _, result = first_run
    assert result.returncode == 0, result.stderr
    assert result.stdout != "0 builds\n"


@pytest.mark.exhaustive
def test_a_second_process_compiles_nothing(first_run, tmp_path, monkeypatch):
    folder, _ = first_run
    monkeypatch.chdir(tmp_path)
    result = python("-m", "refnet", "run", SOURCES / "use_operators.py", folder)
    assert (result.returncode, result.stdout) == (0, "0 builds\n"), result.stderr


@pytest.mark.exhaustive
def test_modules_are_built_from_strings(tmp_path):
    pytest.importorskip("torch")
    result = python(SOURCES / "use_inline.py", tmp_path)
    assert result.returncode == 0, result.stderr
