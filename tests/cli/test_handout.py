import json

import pytest

from tests.helpers import ROOT, command

SCRIPT = """def f():
    ### BEGIN SOLUTION
    return 42
    ### END SOLUTION
### BEGIN HIDDEN TESTS
assert f() == 42
### END HIDDEN TESTS
"""
STARTER = "def f():\n    # YOUR CODE HERE\n    raise NotImplementedError()\n"


def cell(kind, source, **fields):
    metadata = {"nbgrader": {"solution": True}, "jupyter": {"source_hidden": True}}
    return {"cell_type": kind, "source": source, "metadata": metadata} | fields


def handed_out(tmp_path, files):
    for name, text in files.items():
        (path := tmp_path / "source" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(text.encode())
    return command("handout", tmp_path / "source", tmp_path / "copies")


def test_no_trace_of_a_solution_is_left(tmp_path):
    cells = [
        cell("code", SCRIPT, outputs=[{"text": "42"}], execution_count=1),
        cell("code", "answer = 42"),
        cell("markdown", "It is ![42](attachment:it.png).", attachments={"it.png": "42"}),
    ]
    notebook = json.dumps({"cells": cells, "metadata": {"widgets": "42"}})
    files = {"a.ipynb": notebook, ".ipynb_checkpoints/a.ipynb": notebook, "more/b.py": SCRIPT}
    done = handed_out(tmp_path, files | {"data.csv": "1,2"})
    assert "copied as they are: data.csv\n" in done.stdout

    copies = {p.name: p.read_text() for p in (tmp_path / "copies").rglob("*") if p.is_file()}
    assert copies.keys() == {"a.ipynb", "b.py", "data.csv"}
    assert "42" not in "".join(copies.values())
    assert "source_hidden" not in copies["a.ipynb"]
    assert copies["b.py"] == STARTER
    assert ["".join(cell["source"]) for cell in json.loads(copies["a.ipynb"])["cells"]] == [
        STARTER,
        "# YOUR CODE HERE\nraise NotImplementedError()",
        "YOUR ANSWER HERE",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.py", "### BEGIN SOLUTION\n42", "BEGIN SOLUTION with no END SOLUTION after it"),
        ("b.py", "### BEGIN SOLUTON\n42\n### END SOLUTION", "with no BEGIN SOLUTION before it"),
        ("b.py", "### Begin Solution\n42\n### End Solution", "in capitals"),
        ("b.py", "### Begin hidden tests\n42", "after BEGIN HIDDEN TESTS in capitals"),
        ("b.md", "=== BEGIN MARK SCHEME ===\n42", "would be handed out"),
        ("b.ipynb", "[]", "is not a Jupyter notebook"),
        ("b.cu", "// BEGIN SOLUTION\n42\n// END SOLUTION", "has a solution"),
    ],
)
def test_nothing_is_written_if_a_solution_might_slip_through(name, text, message, tmp_path):
    done = handed_out(tmp_path, {"a.py": SCRIPT, name: text})
    assert done.exit_code == 2
    assert message in done.stderr
    assert not (tmp_path / "copies").exists()


def test_a_students_work_is_never_replaced(tmp_path):
    assert handed_out(tmp_path, {"b.py": SCRIPT}).exit_code == 0
    (tmp_path / "copies" / "b.py").write_text("my work")
    assert handed_out(tmp_path, {"a.py": SCRIPT}).exit_code == 2
    assert [path.read_text() for path in (tmp_path / "copies").iterdir()] == ["my work"]


def test_the_course(tmp_path):
    assert command("handout", ROOT / "tutorials", tmp_path).exit_code == 0
    first = (tmp_path / "puzzles" / "1-threads.ipynb").read_text("utf-8")
    assert "YOUR CODE HERE" in first
    assert "y[i] = 2 * x[i] + 1" not in first
    assert (tmp_path / "course.py").read_bytes() == (ROOT / "tutorials/course.py").read_bytes()
