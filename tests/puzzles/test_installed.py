"""A check installs the emulator in Numba for good, so those tests run in processes of their own."""

from pathlib import Path

import pytest

from tests.helpers import python

FILES = sorted(Path(__file__).with_name("installed").glob("*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_in_a_process_of_its_own(file):
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", file)
    assert done.returncode == 0, done.stdout + done.stderr
