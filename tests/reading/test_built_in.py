import html
import re

import pytest

import refnet
from refnet.cpu.softmax import softmax_backward
from refnet.reading.listing import Listing
from tests.helpers import ROOT, command, python

BUILT_IN = sorted(refnet.LAYERS)
OPERATIONS = sorted(
    path.stem
    for path in (ROOT / "refnet/cpu").glob("[a-z]*.py")
    if path.stem not in ("moments", "primitives")
)


def words(text):
    return "".join(text.split())


def defined(listing, column=-1):
    """The names of the functions in a column, inner ones too, in order."""
    return re.findall(r"^ *def (\w+)", "\n".join(row[column] for row in listing.rows), re.M)


def labels(listing):
    return [row[-1].split()[2] for row in listing.rows if row[-1].startswith("# From ")]


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_each_column_begins_with_a_whole_file(kernels):
    for name in {*BUILT_IN, *OPERATIONS}:
        listing = refnet.side_by_side(name, kernels=kernels)
        own = [row for row in listing.rows if not "".join(row).startswith("# From ")]
        for heading, *parts in zip(listing.headings, *own, strict=True):
            assert words("".join(parts)) == words((ROOT / heading).read_text("utf-8"))
        if len(listing.headings) == 2:
            assert ("/tuned/" in listing.headings[1]) == (kernels == "tuned")
            for numpy, cuda in own[1:]:
                assert re.search(r"def \w+", numpy)[0] == re.search(r"def \w+", cuda)[0]


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
def test_every_function_comes_with_a_kernel_and_without_plumbing(kernels):
    for name in OPERATIONS:
        exported = re.search(r"__all__ = \[(.*?)\]", source_of(f"cuda/{name}"), re.S)[1]
        for functions in [(), *zip(re.findall(r"\w+", exported))]:
            listing = refnet.side_by_side(name, *functions, kernels=kernels)
            code = "\n".join(row[1] for row in listing.rows)
            assert re.search(r"cuda\.jit(?!\(device)", code), (name, functions)
            assert not {"cover", "launch", "empty", "load_vector"} & set(defined(listing))
            assert len(labels(listing)) == len(set(labels(listing)))


def source_of(module):
    return (ROOT / "refnet" / f"{module}.py").read_text("utf-8")


def test_a_function_brings_its_own_kernels_and_no_others():
    listing = refnet.side_by_side("linear", "linear_forward")
    assert listing.headings == ("refnet/cpu/linear.py", "refnet/cuda/linear.py")
    assert defined(listing, 0) == ["linear_forward"]
    assert defined(listing) == ["linear_forward", "linear_forward_kernel"]


def test_kernels_and_device_functions_come_from_other_files_once_each():
    listing = refnet.side_by_side("attention", "attention_backward")
    for function in ("matmul_kernel", "softmax_backward_kernel", "unravel_3d"):
        assert defined(listing).count(function) == 1
    assert "softmax_forward_kernel" not in defined(listing)
    assert "refnet/cuda/matmul.py" in labels(listing)
    (row,) = [row for row in listing.rows if "def softmax_backward_kernel" in row[1]]
    assert [cell.split()[2] for cell in row] == ["refnet/cpu/softmax.py", "refnet/cuda/softmax.py"]


def test_a_tuned_listing_names_what_it_leaves_out():
    short = refnet.side_by_side("linear", "linear_forward", kernels="tuned")
    assert {"matmul_kernel", "k_tile_product"} <= set(defined(short))
    assert "tensor_core_matmul" not in defined(short)
    assert "refnet/cuda/tuned/tensor_core_matmul.py: tensor_core_matmul" in repr(short)
    full = refnet.side_by_side("linear", "linear_forward", kernels="tuned", everything=True)
    assert set(defined(full)) > {*defined(short), "tensor_core_matmul"}
    assert full.notes == ()


@pytest.mark.parametrize(
    "arguments",
    [
        ("softmax", "softmax_forward", "_forward_in_registers"),
        ("flash_attention", "flash_attention_forward", "_forward"),
        ("tensor_core_matmul", "_kernel"),
        ("implicit_gemm",),
    ],
)
def test_a_name_that_only_the_tuned_file_has_chooses_it(arguments):
    listing = refnet.side_by_side(*arguments)
    assert listing.headings[-1] == f"refnet/cuda/tuned/{arguments[0]}.py"
    assert set(arguments[1:]) <= set(defined(listing))
    with pytest.raises(ValueError, match=r"has no '_forward|has only a tuned kernel"):
        refnet.side_by_side(*arguments, kernels="plain")


def test_a_composite_has_one_column_and_points_to_its_parts():
    assert refnet.side_by_side("grn", "backward").rows[0][0].startswith("def backward(self")
    assert refnet.side_by_side("tft", "backward").rows[0][0].startswith("def play_backward(")
    (note,) = refnet.side_by_side("gate_add_norm").notes
    assert note.endswith("glu, layer_norm.")


def test_a_layer_or_a_function_stands_for_its_name():
    by_name = refnet.side_by_side("softmax")
    assert refnet.side_by_side(refnet.Softmax) == refnet.side_by_side(refnet.Softmax()) == by_name
    one_function = refnet.side_by_side("softmax", "softmax_backward")
    assert refnet.side_by_side(softmax_backward) == one_function


def test_the_html_is_highlighted_and_holds_the_code_as_text():
    listing = refnet.side_by_side("relu")
    page = listing._repr_html_()
    assert '<span style="color' in page
    assert words(listing.rows[-1][0]) in words(html.unescape(re.sub("<[^>]*>", "", page)))
    assert re.search(r"def relu_forward.* │ def relu_forward", repr(listing))


def test_in_html_a_long_line_wraps_to_beyond_its_own_indent():
    code = f"def f():\n    if x:\n        return {' + '.join('x' * 20)}"
    page = Listing(("a.py",), ((code,),))._repr_html_()
    (indent,) = re.findall(r"padding-left:([\d.]+)em;text-indent:-\1em", page)
    assert float(indent) > 8 * 0.6
    assert html.unescape(re.sub("<[^>]*>", "", page)) == f"a.py{code}"


def test_in_html_a_cell_carries_its_heading_unless_it_is_from_another_file():
    rows = (("x = 1", "x = 2"), ("", "# From c.py\n\ny = 3"))
    page = Listing(('a".py', "b.py"), rows)._repr_html_()
    assert re.findall('data-heading="(.*?)"', page) == ["a&quot;.py", "b.py"]


def test_reading_the_tuned_kernels_needs_no_numba():
    code = "import sys, refnet; refnet.side_by_side('conv2d', kernels='tuned'); print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert "refnet.reading" in loaded
    assert "numba" not in loaded


@pytest.mark.parametrize(("columns", "level"), [(200, True), (120, True), (80, False)])
def test_in_a_terminal(columns, level, monkeypatch):
    monkeypatch.setattr("refnet.cli.terminal.out._width", columns)
    shown = command("show", "layer_norm", "layer_norm_forward").stdout
    assert shown.count("def layer_norm_forward(") == 2
    assert bool(re.search(r"def layer_norm_forward\(.*def layer_norm_forward\(", shown)) == level
    assert max(map(len, shown.splitlines())) <= columns
    right = "".join(line.rpartition("│")[2] for line in shown.splitlines())
    assert words(refnet.side_by_side("layer_norm", "layer_norm_forward").rows[0][1]) in words(right)
    assert "refnet/cuda/tuned/relu.py" in command("show", "relu", "--kernels", "tuned").stdout


@pytest.mark.parametrize("helpers", ["convert", "sorting", "primitives", "moments", "rows", "grid"])
def test_only_operations_are_listed(helpers):
    with pytest.raises(ValueError, match="expected one of") as error:
        refnet.side_by_side(helpers)
    listed = str(error.value).partition("expected one of ")[2].split(", ")
    assert helpers not in listed
    assert {*BUILT_IN, "matmul", "implicit_gemm", "flash_attention"} <= set(listed)


def test_bad_arguments():
    done = command("show", "../layers/base")
    assert (done.exit_code, "expected one of arithmetic," in done.output) == (2, True)
    with pytest.raises(ValueError, match="softmax has no 'kernel'; expected one of softmax_for"):
        refnet.side_by_side("softmax", "kernel")
    with pytest.raises(ValueError, match="kernels is 'fast'; expected 'plain' or 'tuned'"):
        refnet.side_by_side("softmax", kernels="fast")
    with pytest.raises(TypeError, match="name is a list; expected a layer, its name, or"):
        refnet.side_by_side(["softmax"])
