"""Imports run one way, between folders and inside them, even those inside functions."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.helpers import ROOT

# Each part of refnet may import those of later lines.
ORDER = [
    {"__main__"},
    {"cli"},
    {"benchmark", "plot", "puzzles", "training"},
    {"testing", "forecasting"},
    {"__init__"},
    {"reading", "datasets"},
    {"models", "optim"},
    {"layers"},
    {"core"},
    {"cuda"},
    {"cpu", "emulator"},
    {"compiler"},
    {"_util"},
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}


def sources(*packages):
    """The source of each file, by its path as a tuple such as ("refnet", "core", "layer")."""
    return {
        file.relative_to(ROOT).with_suffix("").parts: file.read_text("utf-8")
        for package in packages
        for file in (ROOT / package).rglob("*.py")
    }


def imported(source, files):
    """Each import from one of the files, as that file and the last word of the imported name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute, so that they can be checked here"
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = tuple((prefix + alias.name).split("."))
                candidates = (path, (*path, "__init__"), path[:-1], (*path[:-1], "__init__"))
                if found := [file for file in candidates if file in files]:
                    yield found[0], path[-1]


FILES = sources("refnet")


def upward_imports(part, source):
    def is_allowed(other, name):
        if (part, other) == ("cuda", "cpu"):
            return name.isupper()  # A kernel shares NumPy's constants, and never its formulas.
        if part == "cpu":
            return other in ("cpu", "_util")
        return other == part or LEVELS[other] > LEVELS[part]

    return [file for file, name in imported(source, FILES) if not is_allowed(file[1], name)]


def circles(files):
    """For each folder whose files and subfolders import one another in a circle, such a circle."""
    graphs = defaultdict(lambda: defaultdict(set))
    for file, source in files.items():
        for other, _ in imported(source, files):
            # The import counts in the folder where the two paths part.
            for depth, (ours, theirs) in enumerate(zip(file, other, strict=False)):
                if ours != theirs:
                    graphs["/".join(file[:depth])][ours].add(theirs)
                    break
    found = {}
    for folder, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            found[folder] = sorted(set(error.args[1]))
    return found


def test_no_module_imports_from_above_it():
    faults = {file: upward_imports(file[1], source) for file, source in FILES.items()}
    assert {file: wrong for file, wrong in faults.items() if wrong} == {}


def test_no_folder_has_a_circle_of_imports():
    assert circles(FILES) == {}


def test_the_package_and_the_benchmarks_do_not_import_the_tests():
    files = sources("refnet", "benchmarks", "tests", "examples")
    pairs = {(file[0], other[0]) for file in files for other, _ in imported(files[file], files)}
    assert {(a, b) for a, b in pairs if a != b and b != "refnet"} == {("tests", "benchmarks")}


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("core", "from refnet.layers.linear import Linear"),
        ("layers", "def f():\n    from refnet import Linear"),
        ("compiler", "from refnet import emulator"),
        ("emulator", "import refnet.cuda"),
        ("emulator", "from refnet.cpu.softmax import softmax_forward"),
        ("cuda", "from refnet.cpu.softmax import softmax_forward"),
        ("cpu", "from refnet.compiler.numba import cache"),
        ("testing", "from refnet.benchmark import measure"),
    ],
)
def test_an_import_from_above_is_noticed(part, source):
    assert len(upward_imports(part, source)) == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"p/a": "import p.b", "p/b": "import os"}, {}),
        ({"p/a": "import p.b", "p/b": "def f():\n    from p.a import g"}, {"p": ["a", "b"]}),
        ({"p/__init__": "from p import a", "p/a": "from p import f"}, {"p": ["__init__", "a"]}),
        # No file is in a circle here, but the two folders are.
        (
            {"p/a/x": "import p.b.x", "p/a/y": "", "p/b/x": "", "p/b/y": "import p.a.y"},
            {"p": ["a", "b"]},
        ),
    ],
)
def test_a_circle_is_noticed(files, expected):
    assert circles({tuple(name.split("/")): source for name, source in files.items()}) == expected
