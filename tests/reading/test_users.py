import linecache
import re
import runpy

import pytest

import refnet
from tests.helpers import command

SOURCE = """
import numpy as np

import refnet

cuda, launch = refnet.cuda.kernel_tools()


def cube(x):
    return x**3  # \x1b[2J <b>


@cuda.jit(device=True)
def square(value):
    return value * value


@cuda.jit
def cube_kernel(x, y):
    y[cuda.grid(1)] = square(x[cuda.grid(1)]) * x[cuda.grid(1)]


@cuda.jit
def unused_kernel(x):
    x[0] = 0


@refnet.cuda.implements(cube)
def cube_on_device(x):
    y = refnet.cuda.empty(x.shape, np.dtype(x.dtype))
    launch(cube_kernel)[1, len(x)](x, y)
    return y


@refnet.register("cube")
class Cube(refnet.Layer):
    def forward(self, x, *, train=False, seed=None):
        return self.backend.run(cube, self.take_input(x)), None


class Twice(refnet.Layer):
    def forward(self, x, *, train=False, seed=None):
        return x + x, None
"""
COLUMNS = [["cube"], ["cube_on_device", "cube_kernel", "square"]]


@pytest.fixture(autouse=True)
def forget_the_layer():
    yield
    refnet.LAYERS.pop("cube", None)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "cubes.py").write_text(SOURCE)
    return tmp_path / "cubes.py"


def defined(listing):
    columns = zip(*listing.rows, strict=True)
    return [re.findall(r"^def (\w+)", "\n".join(column), re.M) for column in columns]


def run_as_a_cell(name, monkeypatch=None):
    """IPython puts a cell's text into linecache. Python's own prompt does not."""
    if monkeypatch:
        monkeypatch.setitem(linecache.cache, name, (0, None, SOURCE.splitlines(True), name))
    namespace = {"__name__": "__main__"}
    exec(compile(SOURCE, name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_every_way_of_naming_a_pair(in_a_cell, file, monkeypatch):
    names = run_as_a_cell("<cell-1>", monkeypatch) if in_a_cell else runpy.run_path(str(file))
    for subject in (names["cube"], names["cube_on_device"], names["Cube"], names["Cube"](), "cube"):
        assert defined(refnet.side_by_side(subject)) == COLUMNS


def test_chosen_functions_and_methods(file):
    names = runpy.run_path(str(file))
    assert defined(refnet.side_by_side("cube", "cube")) == COLUMNS
    assert defined(refnet.side_by_side("cube", "cube_kernel")) == [[], ["cube_kernel", "square"]]
    assert defined(refnet.side_by_side("cube", "forward")) == [["forward", "cube"]]
    assert defined(refnet.side_by_side(names["Twice"])) == [["forward"]]
    with pytest.raises(ValueError, match="Cube has no 'backward'; expected one of cube, cube_on"):
        refnet.side_by_side("cube", "backward")


def test_a_kernel_in_another_file_is_labelled(file, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)
    file.rename(file.with_name("shared_kernels.py"))
    file.write_text(
        "import refnet, shared_kernels\n"
        "def third_power(x): return x**3\n"
        "@refnet.cuda.implements(third_power)\n"
        "def twin(x): shared_kernels.launch(shared_kernels.cube_kernel)[1, 1](x, x)\n"
    )
    listing = refnet.side_by_side(runpy.run_path(str(file))["twin"])
    assert defined(listing) == [["third_power"], ["twin", "square", "cube_kernel"]]
    assert listing.rows[-1][1].startswith("# From shared_kernels.py\n")


def test_code_without_source_or_without_a_twin():
    with pytest.raises(ValueError, match=r"no source for cube, .* a file or in a notebook's cell"):
        refnet.side_by_side(run_as_a_cell("<stdin>")["cube"])
    with pytest.raises(ValueError, match=r"Put @refnet.cuda.implements\(defined\) above"):
        refnet.side_by_side(defined)


def test_the_command_takes_a_file_whose_text_stays_text(file):
    done = command("show", f"{file}:Cube")
    assert done.exit_code == 0
    assert re.search(r"def cube\(.*def cube_kernel\(", done.stdout, re.S)
    listing = refnet.side_by_side("cube")
    for shown in (done.stdout, repr(listing)):
        assert r"# \x1b[2J <b>" in shown
    assert "&lt;b&gt;" in listing._repr_html_()
    assert command("show", f"{file}:cube_kernel").exit_code == 2
