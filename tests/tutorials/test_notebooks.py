"""The notebooks as they are committed. `python tutorials/run.py` executes them."""

import ast
import itertools
import json
import re

import pytest

import refnet
from refnet import datasets, emulator, forecasting, plot, puzzles, testing
from refnet.puzzles.handouts import is_answer, is_check, students_notebook
from tutorials import run

INDEX = (run.FOLDER / "README.md").read_text("utf-8")


@pytest.fixture(params=run.NOTEBOOKS.values(), ids=list(run.NOTEBOOKS))
def path(request):
    return request.param


@pytest.fixture
def notebook(path):
    return json.loads(path.read_text("utf-8"))


def sources(notebook, kind):
    return [run.text_of(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind]


def test_the_index_lists_every_notebook_in_order():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", INDEX, re.M)
    assert [run.FOLDER / link for link in listed] == list(run.NOTEBOOKS.values())
    assert listed


def test_it_is_executed_small_and_clean(notebook):
    assert list(run.blemishes(notebook)) == []
    words = " ".join(word for c in notebook["cells"] if "outputs" in c for word in run.shown(c))
    assert "on the emulator" in words
    assert "Left out" not in words


def test_each_exercise_has_an_answer_with_a_starter_and_then_a_check(notebook):
    graded = [cell for cell in notebook["cells"] if "nbgrader" in cell["metadata"]]
    answers, checks = graded[::2], graded[1::2]
    assert len(answers) == len(checks) >= 2
    assert all(map(is_answer, answers))
    assert all(map(is_check, checks))
    assert len({cell["metadata"]["nbgrader"]["grade_id"] for cell in graded}) == len(graded)
    assert all("### BEGIN SOLUTION" in run.text_of(cell["source"]) for cell in answers)

    copy = students_notebook(notebook)
    ast.parse("\n".join(sources(copy, "code")))
    assert "Solution" not in "".join(sources(copy, "markdown"))


def test_each_puzzle_has_a_hint():
    for path in run.FOLDER.glob("puzzles/*.ipynb"):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        for before, cell in itertools.pairwise(cells):
            assert not is_answer(cell) or "<summary>Hint" in run.text_of(before["source"])


def broken_links(prose, folder):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```|`.*?`", "", prose))
    return [link for link in links if not (folder / link).exists()]


def test_its_links_lead_somewhere(notebook, path):
    assert broken_links("\n".join(sources(notebook, "markdown")), path.parent) == []


def test_the_links_of_the_index_lead_somewhere():
    assert broken_links(INDEX, run.FOLDER) == []


def test_it_imports_only_public_names(notebook):
    packages = (datasets, emulator, forecasting, plot, puzzles, testing)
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


def shows(kind, data):
    return {"outputs": [{"output_type": kind, "data": data}]}


CHECK = {"metadata": {"nbgrader": {"grade": True, "points": 1}}}


@pytest.mark.parametrize(
    ("change", "error_message"),
    [
        ({"execution_count": None}, "not executed"),
        ({"source": ["#" * run.MAX_BYTES]}, "the limit is"),
        (shows("execute_result", {"text/plain": "0.5"}) | CHECK, "the solution fails"),
        (shows("display_data", {"image/png": ""}), "no alternative text"),
        (stream("careful", "stderr"), "a warning"),
        (stream("10%\r20%"), "control characters"),
        (stream("at /home/me/kernel.py"), "local path"),
    ],
)
def test_blemishes_are_found(change, error_message):
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {}, "outputs": []}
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
