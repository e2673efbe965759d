"""Answers to the course's puzzles, made from the solutions in their notebooks."""

import json
import re
import runpy

from refnet.puzzles.handouts import is_answer, is_check, without_solutions
from tests.helpers import ROOT
from tests.peers.conftest import peer

FOLDER = ROOT / "tutorials" / "puzzles"


def _answers():
    """For each answer: the code that comes before it, and its own."""
    found = {}
    for path in sorted(FOLDER.glob("*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        before = ""
        for cell in (c for c in cells if c["cell_type"] == "code" and not is_check(c)):
            source = "".join(cell["source"]) + "\n"
            if is_answer(cell):
                found[cell["metadata"]["nbgrader"]["grade_id"]] = before, source
                # Of earlier answers only what the student is given may be needed: the constants.
                source = without_solutions(source, stub="pass")
            before += re.sub(r".*(IPython|plt).*", "", source)
    return found


ANSWERS = _answers()


def solve_of(name, folder, edit=lambda source: source):
    before, source = ANSWERS[name]
    (script := folder / f"{name}.py").write_text(before + edit(source), "utf-8")
    return runpy.run_path(str(script))[f"solve_{name}"]


def with_triton(name):
    """Skip a puzzle of the Triton track where that is not installed, unless CI requires it."""
    if name.startswith("triton"):
        peer("triton")
