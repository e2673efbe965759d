import csv
import json
import time

import pytest

from tests.helpers import ROOT, command

KERNEL = """
from numba import cuda

@cuda.jit
def kernel(x, y):
    i = cuda.grid(1)
    if i < len(x):
        y[i] = FORMULA
"""
MAP = KERNEL.replace("FORMULA", "2 * x[i] + 1")
MAP += "\ndef solve_map(x, y):\n    kernel[1, len(x)](x, y)\n"
GUARD = KERNEL.replace("FORMULA", "abs(x[i])")
GUARD += "\ndef solve_guard(x, y):\n    kernel[len(x) // 64 + 1, 64](x, y)\n"


def notebook(*sources):
    check = {"nbgrader": {"grade": True}}
    cells = [
        {"cell_type": "code", "source": source, "metadata": check if ".grade(" in source else {}}
        for source in sources
    ]
    title = {"cell_type": "markdown", "source": "# Answers", "metadata": {}}
    return json.dumps({"cells": [title, *cells]})


def graded(folder, files, *options):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    scores, reports = folder / "scores.csv", folder / "scores.json"
    done = command("grade", folder, "--output", scores, "--output", reports, *options)
    assert done.exit_code == 0, done.output
    rows = list(csv.reader(scores.read_text("utf-8-sig").splitlines()))
    return rows, {row["submission"]: row for row in json.loads(reports.read_text())}


def test_a_class(tmp_path):
    files = {
        # Its kernels all have one name, two cells fail, and the last mends the second answer.
        "Zoë.ipynb": notebook(
            "%%time\ngpu = !nvidia-smi\ncuda?\ndisplay(1)\n" + MAP,
            "p.grade(solve_map)",
            "1 / 0",
            "if True:\n        a = 1\n    b = 2",
            GUARD.replace("abs(", "-abs("),
            "p.grade(solve_guard)",
            KERNEL.replace("FORMULA", "abs(x[i])"),
        ),
        "=1+1.py": f"raise NotImplementedError()\n{MAP}exit(3)".replace("\n", "\r\n").encode(
            "utf-8-sig"
        ),
        "007/answers.py": "from helper import solve_guard\nopen('helper.py', 'w')",
        "007/helper.py": GUARD.replace("solve_guard", "f") + "globals()['solve' + '_guard'] = f",
        "numba.py": "print('This must not hide Numba from the others.')",
        "slides.pdf": b"%PDF solve_map",
        ".DS_Store": b"",
    }
    rows, found = graded(tmp_path, files, "--only", "map,guard")
    assert [row[:4] for row in rows] == [
        ["submission", "total", "map", "guard"],
        ["'007", "1.0", "0.0", "1.0"],
        ["'=1+1.py", "1.0", "1.0", "0.0"],
        ["Zoë.ipynb", "2.0", "1.0", "1.0"],
        ["numba.py", "0.0", "0.0", "0.0"],
        ["slides.pdf", "0.0", "0.0", "0.0"],
    ]
    assert found["=1+1.py"]["puzzles"]["guard"]["failed"] == ["missing"]
    indentation, division = found["Zoë.ipynb"]["notes"]
    assert indentation.startswith("Zoë, cell 5.py raises IndentationError")
    assert division == "Zoë, cell 4.py:1 raises ZeroDivisionError: division by zero"
    assert "no file that ends in .py or .ipynb" in rows[-1][-1]
    assert (tmp_path / "007" / "helper.py").read_text() == files["007/helper.py"]


@pytest.mark.thorough
def test_a_crash_costs_one_answer(tmp_path):
    files = {
        "a.py": GUARD + "import os\ndef solve_map(x, y): os._exit(7)",
        "b.py": "def solve_map(x, y:",
        "c.ipynb": "solve_map",
    }
    _, found = graded(tmp_path, files, "--only", "map", "--only", "guard")
    assert [answer["failed"] for answer in found["a.py"]["puzzles"].values()] == [["crash"], []]
    assert "exit status 7" in found["a.py"]["puzzles"]["map"]["report"]
    assert "SyntaxError" in found["b.py"]["notes"][0]
    assert "is not a notebook" in found["c.ipynb"]["notes"][0]


@pytest.mark.thorough
def test_what_hangs_is_ended_with_all_that_it_started(tmp_path):
    (folder := tmp_path / "class").mkdir()
    beat = tmp_path / "beat"
    child = f"import time\nwhile True: open({str(beat)!r}, 'a').write('.'); time.sleep(0.02)"
    start = f"import subprocess, sys\nsubprocess.Popen([sys.executable, '-c', {child!r}])\n"
    files = {"a.py": start + "solve_map = None\nwhile True: pass"}
    _, found = graded(folder, files, "--only", "map", "--timeout", 2)
    assert found["a.py"]["notes"] == ["loading a.py took over 2 s"]
    size = beat.stat().st_size
    time.sleep(0.2)
    assert beat.stat().st_size == size > 0


@pytest.mark.thorough
def test_a_teachers_own_puzzles(tmp_path):
    ours = """
from refnet.puzzles import Puzzle
from refnet.testing import Op
OURS = {"guard": Puzzle(Op(lambda x: abs(x), "n"), launches=0)}
"""
    (tmp_path / "ours.py").write_text("import helpers\n" + ours)
    (tmp_path / "helpers.py").write_text("def answer(x, y): pass")
    (folder := tmp_path / "class").mkdir()
    files = {
        "a/main.py": "from helpers import answer as solve_guard",
        "a/helpers.py": GUARD.replace("solve_guard", "answer"),
    }
    rows, found = graded(folder, files, "--puzzles", f"{tmp_path / 'ours.py'}:OURS")
    assert rows[1:] == [["a", "0.5", "0.5", ""]]
    assert found["a"]["puzzles"]["guard"]["failed"] == ["launches"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "there is no folder 'nowhere'"),
        ([ROOT / "examples", "--only", "mapp"], "there is no puzzle 'mapp'"),
        ([ROOT / "examples", "--output", "scores.xlsx"], "should end in .csv or .json"),
        ([ROOT / "examples", "--puzzles", "math:pi"], "should be a dict from names to puzzles"),
    ],
)
def test_a_mistake_in_the_command_is_refused_before_any_grading(arguments, message):
    done = command("grade", *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
