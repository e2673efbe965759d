"""The mechanism that applies a table of patches, and that nothing goes round the two tables."""

import ast
import re
import sys
from enum import Enum
from types import ModuleType

import pytest

from refnet.compiler.patching import Patch, apply, locate
from tests.helpers import ROOT, python

When = Enum("When", "NOW LATER")
LIBRARY = """
def double(x):
    return 2 * x

class Box:
    def size(self):
        return 3

    @property
    def weight(self):
        return 5
"""


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("library")
    exec(LIBRARY, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def adding_one(target, when=When.NOW):
    return Patch(target, lambda original, *args: original(*args) + 1, when, "To be seen.")


def results(library):
    return library.double(1), library.Box().size(), library.Box().weight


TABLE = [
    adding_one("library:double"),
    adding_one("library:Box.size", When.LATER),
    adding_one("library:Box.weight"),
]


def test_only_the_rows_for_that_time_are_applied_and_all_are_undone(library):
    before = dict(vars(library)), dict(vars(library.Box))
    with apply(TABLE, When.NOW):
        assert results(library) == (3, 3, 6)
        with apply(TABLE, When.LATER):
            assert results(library) == (3, 4, 6)
    assert (vars(library), vars(library.Box)) == before


def test_a_patch_is_passed_over_while_its_condition_is_false(library):
    is_on = False
    apply(TABLE, When.NOW, only_if=lambda: is_on)
    assert results(library) == (2, 3, 5)
    is_on = True
    assert results(library) == (3, 3, 6)


@pytest.mark.parametrize(
    "target", ["library:triple", "library:Box.colour", "library:Bag.size", "library.gone:double"]
)
def test_a_missing_target_is_named_and_nothing_stays_patched(target, library):
    name = re.escape(target.replace(":", "."))
    with pytest.raises(RuntimeError, match=f"replace {name}, which the installed version"):
        apply([*TABLE, adding_one(target)], When.NOW)
    assert results(library) == (2, 3, 5)


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_the_installed_library_has_every_target(name):
    pytest.importorskip(name)
    table = pytest.importorskip(f"refnet.compiler.{name}.patches").PATCHES
    assert len({locate(patch.target) for patch in table}) == len(table)


def assignments_into_libraries(source):
    """Where the source assigns to something that it reached from Numba, llvmlite or Triton."""
    libraries, nodes = ("numba", "llvmlite", "triton"), list(ast.walk(ast.parse(source)))
    imported = {
        (alias.asname or alias.name).split(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).split(".")[0] in libraries
    }

    def is_theirs(node):
        match node:
            case ast.Name(name):
                return name in imported
            case ast.Subscript(ast.Attribute(attr="modules"), ast.Constant(name)):
                return name.startswith(libraries)
            case ast.Attribute(inner) | ast.Subscript(inner):
                return is_theirs(inner)
            case ast.Call(ast.Name("type" | "vars" | "getattr"), [inner, *_]):
                return is_theirs(inner)
        return False

    for node in nodes:
        match node:
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                changed = node
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
                changed = owner
            case ast.Call(ast.Attribute(owner, "update" | "clear" | "setdefault" | "pop")):
                changed = owner
            case _:
                continue
        if is_theirs(changed):
            yield ast.unparse(changed)


@pytest.mark.parametrize(
    "source",
    [
        "from numba.cuda import codegen\ncodegen.Library.link = mine",
        "import triton.language as tl\nsetattr(tl, name, mine)",
        "import numba.cuda\ndel numba.cuda.jit",
        "def f():\n    from numba.cuda import rtsys\n    type(rtsys).allocate = mine",
        "from triton import Config\nvars(Config).update(mine)",
        "sys.modules['triton'].jit = mine",
    ],
)
def test_each_way_of_assigning_is_found(source):
    assert len(list(assignments_into_libraries(source))) == 1


def test_nothing_else_assigns_into_the_libraries():
    found = {
        changed
        for file in (ROOT / "refnet").rglob("*.py")
        for changed in assignments_into_libraries(file.read_text("utf-8"))
    }
    assert found == {
        "sys.modules['triton.knobs'].runtime.interpret",  # a public setting of Triton's
        "vars(driver)",  # Numba's Driver object is reset, as the emulator is installed
    }


REPLACED = """
import inspect, sys
import refnet.emulator
refnet.emulator.install()
import triton, refnet.compiler.numba.bfloat16
from refnet.compiler.numba.patches import PATCHES as OF_NUMBA, compiling
from refnet.compiler.numba.device_patches import table as of_device
from refnet.compiler.triton.patches import PATCHES as OF_TRITON
from refnet.compiler.patching import locate

def is_refnets(value):
    value = value.fget if isinstance(value, property) else value
    if inspect.isfunction(value):
        return value.__globals__.get("__name__", "").startswith("refnet.")
    return isinstance(value, type) and str(value.__module__).startswith("refnet.")

modules = [m for name, m in list(sys.modules.items()) if name.startswith(("numba", "triton"))]
classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
with compiling((8, 0)):
    found = {(o, name) for o in modules + classes for name, v in vars(o).items() if is_refnets(v)}
listed = {locate(patch.target) for patch in OF_NUMBA + of_device() + OF_TRITON}
assert found == listed, found ^ listed
"""


@pytest.mark.thorough
def test_with_every_patch_in_force_the_libraries_hold_just_what_the_tables_list():
    pytest.importorskip("triton")
    result = python("-c", REPLACED)
    assert result.returncode == 0, result.stderr
