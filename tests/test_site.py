"""What the site adds to its sources. Building it, which CI does too, finds broken links."""

import json
import re
import runpy

import numpy as np
import pytest
from numba import cuda

from refnet.emulator import KernelError, emulate
from tests.helpers import ROOT, python
from tests.peers.conftest import peer

LANDING_PAGE = (ROOT / "docs" / "index.md").read_text("utf-8")
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
ANSWER = "def half(x):\n    ### BEGIN SOLUTION\n    return x / 2\n    ### END SOLUTION"
CHECK = "assert half(2)\n### BEGIN HIDDEN TESTS\nassert half(86)\n### END HIDDEN TESTS"


def text(source):
    return {"cell_type": "markdown", "metadata": {}, "source": source}


def code(source, *outputs, **nbgrader):
    cell = {"cell_type": "code", "metadata": {"nbgrader": nbgrader}, "source": source}
    return cell | {"execution_count": 1, "outputs": outputs}


def printed(line):
    return {"output_type": "stream", "name": "stdout", "text": line}


def figure(alt):
    metadata = {"image/png": {"alt": alt}}
    return {"output_type": "display_data", "data": {"image/png": PIXEL}, "metadata": metadata}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The page for a small notebook, by the site's own settings, and Sphinx's warnings."""
    peer("myst_nb")
    cells = [
        text("# Lesson\n\n$$\\frac{a}{b}$$\n\nA misspelt $\\alhpa$."),
        code("draw()", figure('A "first" <b>'), printed("between"), figure("A second")),
        code(ANSWER, printed("a giveaway"), solution=True),
        code(CHECK, printed("Solved."), grade=True),
    ]
    metadata = {"language_info": {"name": "python"}}
    notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("build") / "site"
    (source / "tutorials").mkdir()
    (source / "tutorials" / "1.ipynb").write_text(json.dumps(notebook))
    settings = "-q", "-c", ROOT / "docs", "-D", "root_doc=tutorials/1"
    warnings = python("-m", "sphinx", *settings, source, site).stderr
    return (site / "tutorials" / "1.html").read_text("utf-8"), warnings


def test_each_figure_has_its_own_alternative_text(built):
    found = re.findall(r'<img alt="(.*?)"|(between)', built[0])
    assert list(map("".join, found)) == ["A &quot;first&quot; &lt;b&gt;", "between", "A second"]


def test_an_exercise_shows_its_starter_and_folds_its_solution_away(built):
    parts = re.split("<details.*?>|</details>", built[0])
    before, folded, after = (re.sub("<[^>]*>", "", part) for part in parts)
    assert "def half(x):\n    # YOUR CODE HERE\n    raise NotImplementedError()" in before
    assert "def half(x):\n    return x / 2\n" in folded
    assert "a giveaway" in folded
    assert "assert half(2)" in after and "Solved." in after
    assert not re.search(r"x / 2|giveaway|half\(86\)", before + after)


def test_a_formula_needs_no_network_and_a_wrong_one_is_reported(built):
    page, warnings = built
    assert "<mfrac><mi>a</mi><mi>b</mi></mfrac>" in page
    assert not re.search(r'<(script|link)[^>]*="(https?:)?//', page)
    assert re.search(r"WARNING.*alhpa", warnings)


def test_the_landing_page_quotes_softmax_as_it_is():
    quotes = re.findall(r"```{code-block} python\n.*?\n\n(.*?)```", LANDING_PAGE, re.S)
    for side, quote in zip(("cpu", "cuda"), quotes, strict=True):
        source = (ROOT / "refnet" / side / "softmax.py").read_text("utf-8")
        assert " ".join(quote.split()) in " ".join(re.sub("#.*", "", source).split())


def test_the_landing_page_quotes_the_sanitizer_as_it_is(tmp_path):
    (kernel,) = re.findall(r"```py\n(.*?)```", LANDING_PAGE, re.S)
    (message,) = re.findall(r":class: message\n\n(.*)", LANDING_PAGE)
    (tmp_path / "reverse.py").write_text(kernel)
    reverse = runpy.run_path(tmp_path / "reverse.py", {"cuda": cuda, "np": np})["reverse"]
    with pytest.raises(KernelError, match=re.escape(message)):
        emulate(reverse)[1, 64](np.arange(64, dtype=np.float32))
