"""The examples of docs/debugging.md give the output that the page shows."""

import re
import runpy
import traceback

import pytest
from numba.core.errors import TypingError

from tests.helpers import ROOT, python

PAGE = (ROOT / "docs" / "debugging.md").read_text("utf-8")
FAULTY, PRINTING, STEPPING = re.findall(r"```py\n(.*?)```.*?```text\n(.*?)```", PAGE, re.S)


@pytest.fixture
def script(tmp_path):
    return tmp_path / "example.py"


def test_the_compile_error(script):
    script.write_text(FAULTY[0])
    with pytest.raises(TypingError) as raised:
        runpy.run_path(str(script))
    (message,) = traceback.format_exception_only(raised.value)
    assert message.replace(str(script), script.name).replace("\n \n", "\n\n").endswith(FAULTY[1])


def test_printing(script, capsys):
    script.write_text(PRINTING[0])
    runpy.run_path(str(script))
    assert capsys.readouterr().out == PRINTING[1]


def test_stepping(script):
    code, session = STEPPING
    typed = "".join(re.findall(r"\(Pdb\) (.*\n)", session))
    script.write_text(f"import io, sys\nsys.stdin = io.StringIO({typed!r})\n{code}")
    result = python(script, NUMBA_ENABLE_CUDASIM="1")
    assert result.returncode == 0, result.stderr
    answers = re.findall(r"^(?!\(Pdb\)).+", session, re.MULTILINE)
    assert re.findall(r"\(Pdb\) (.+)", result.stdout) == answers
