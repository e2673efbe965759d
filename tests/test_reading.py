import html
import re

import pytest

import refnet
from tests.helpers import ROOT, command, python

BUILT_IN = sorted(refnet.LAYERS)


def words(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", [*BUILT_IN, "matmul", "tensor_core_matmul", "optim"])
def test_each_column_is_a_whole_file(name):
    listing = refnet.side_by_side(name)
    for heading, *parts in zip(listing.headings, *listing.rows, strict=True):
        assert words("".join(parts)) == words((ROOT / heading).read_text("utf-8"))
    if len(listing.headings) == 2:
        for numpy, cuda in listing.rows[1:]:
            assert re.search(r"def \w+", numpy)[0] == re.search(r"def \w+", cuda)[0]


def test_chosen_functions_and_methods():
    ((numpy, cuda),) = refnet.side_by_side("softmax", "softmax_backward", "_backward").rows
    assert re.findall(r"^def (\w+)", numpy, re.M) == ["softmax_backward"]
    assert re.findall(r"^def (\w+)", cuda, re.M) == ["softmax_backward", "_backward"]
    assert "@cache\ndef _backward" in cuda
    assert refnet.side_by_side("grn", "backward").rows[0][0].startswith("def backward(self")
    assert refnet.side_by_side("tft", "backward").rows[0][0].startswith("def play_backward(")


def test_the_html_is_highlighted_and_holds_the_code_as_text():
    listing = refnet.side_by_side("relu")
    page = listing._repr_html_()
    assert '<span style="color' in page
    assert words(listing.rows[-1][0]) in words(html.unescape(re.sub("<[^>]*>", "", page)))
    assert re.search(r"def relu_forward.* │ def relu_forward", repr(listing))


@pytest.mark.parametrize(("columns", "level"), [("160", True), ("80", False)])
def test_in_a_terminal(columns, level):
    shown = python("-m", "refnet", "show", "softmax", COLUMNS=columns).stdout
    assert shown.count("def softmax_forward(") == 2
    assert bool(re.search(r"def softmax_forward\(.*def softmax_forward\(", shown)) == level


@pytest.mark.parametrize("helpers", ["convert", "sorting", "primitives", "moments", "rows"])
def test_only_operations_are_listed(helpers):
    with pytest.raises(ValueError, match="expected one of") as error:
        refnet.side_by_side(helpers)
    listed = str(error.value).partition("expected one of ")[2].split(", ")
    assert helpers not in listed
    assert {*BUILT_IN, "matmul", "implicit_gemm", "flash_attention"} <= set(listed)


def test_an_unknown_name():
    done = command("show", "../layers/base")
    assert (done.exit_code, "expected one of arithmetic," in done.output) == (2, True)
    with pytest.raises(ValueError, match="softmax has no 'kernel'; expected one of softmax_for"):
        refnet.side_by_side("softmax", "kernel")
