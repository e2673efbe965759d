"""The notebooks as they are committed. `python tutorials/run.py` executes them."""

import ast
import json
import re

import pytest

import refnet
from refnet import datasets, emulator, forecasting, plot, testing
from tutorials import run

INDEX = (run.FOLDER / "README.md").read_text("utf-8")


@pytest.fixture(params=run.NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return json.loads(request.param.read_text("utf-8"))


def sources(notebook, kind):
    return [run.text_of(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind]


def test_the_index_lists_every_notebook_in_order():
    assert re.findall(r"^\| \[.*?\]\((.*?)\)", INDEX, re.M) == [p.name for p in run.NOTEBOOKS]
    assert run.NOTEBOOKS


def test_it_is_executed_small_and_clean(notebook):
    assert list(run.blemishes(notebook)) == []
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(map(run.printed, notebook["cells"]))
    assert "Kernels run on the emulator" in printed
    assert "Left out" not in printed
    assert "Not checked" not in printed


def test_its_exercises_have_solutions(notebook):
    solved = [ast.parse(code).body for code in run.solved_exercises(notebook)]
    assert len(solved) >= 2
    assert all(len(statements) > 1 for statements in solved)


def test_its_links_lead_somewhere(notebook):
    prose = re.sub(r"`.*?`", "", "\n".join([INDEX, *sources(notebook, "markdown")]))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (run.FOLDER / link).exists()] == []


def test_it_imports_only_public_names(notebook):
    packages = (datasets, emulator, forecasting, plot, testing)
    public = {package.__name__: package.__all__ for package in packages}
    public["refnet"] = [*refnet.__all__, *(name.removeprefix("refnet.") for name in public)]
    for node in ast.walk(ast.parse("\n".join(sources(notebook, "code")))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("refnet"):
            assert {name.name for name in node.names} <= set(public[node.module])
        if isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)


def test_the_source_that_it_shows_or_points_to_exists(notebook):
    text = "\n".join(run.text_of(cell["source"]) for cell in notebook["cells"])
    for call in re.findall(r"refnet\.side_by_side\(.*?\)", text):
        assert "def " in repr(eval(call))


def stream(text, name="stdout"):
    return {"outputs": [{"output_type": "stream", "name": name, "text": [text]}]}


@pytest.mark.parametrize(
    ("change", "error_message"),
    [
        ({"execution_count": None}, "not executed"),
        ({"source": ["#" * run.MAX_BYTES]}, "the limit is"),
        ({"source": ["with exercise():\n", "    pass"]} | stream("Solved."), "passes unsolved"),
        (stream("careful", "stderr"), "a warning"),
        (stream("10%\r20%"), "control characters"),
        (stream("at /home/me/kernel.py"), "local path"),
    ],
)
def test_blemishes_are_found(change, error_message):
    cell = {"cell_type": "code", "execution_count": 1, "source": [], "outputs": []}
    (found,) = run.blemishes({"cells": [cell | change]})
    assert error_message in found


@pytest.mark.parametrize(
    ("now", "tags", "is_stale"),
    [
        ("the gap  is 2.4e-07\n", [], False),
        ("the gap is 4.8e-07", [], True),
        ("the gap is -1,024.5", ["varies"], False),
        ("the sum is 2.4e-07", ["varies"], True),
        ("the gap is nan", ["varies"], True),
        ("", ["varies"], True),
    ],
)
def test_stale_outputs_are_found(now, tags, is_stale):
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {"tags": tags}}
    stored, executed = ({"cells": [cell | stream(text)]} for text in ("the gap is 2.4e-07", now))
    assert len(list(run.stale_outputs(stored, executed))) == is_stale
