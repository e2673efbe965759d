"""Rewrites each notebook for the site, before MyST-NB reads it.

An exercise shows its starter, with the solution folded away beneath. A figure gets the alternative
text that `show_figure` stored with it.
"""

import json
import re

from refnet.puzzles.handouts import is_answer, students_cell

MARKER_LINE = re.compile(r"^.*(BEGIN|END) SOLUTION.*\n?", re.MULTILINE)


def for_the_site(notebook):
    cells = [part for cell in notebook["cells"] for part in with_solution_folded(cell)]
    cells = [part for cell in cells for part in with_alternative_text(cell)]
    cells = [cell | {"id": f"cell-{number}"} for number, cell in enumerate(cells)]
    return notebook | {"cells": cells}


def with_solution_folded(cell):
    starter = students_cell(cell)
    if not is_answer(cell):
        return [cell | {"source": starter["source"]}]  # It keeps its outputs, but no hidden tests.
    solution = cell | {"source": MARKER_LINE.sub("", "".join(cell["source"]))}
    opening = markdown('<details class="solution"><summary>A solution</summary>')
    return [starter, opening, solution, markdown("</details>")]


def markdown(text):
    return {"cell_type": "markdown", "metadata": {}, "source": text}


def with_alternative_text(cell):
    """MyST-NB takes one text for a cell, so each figure gets a cell of its own, with no source."""
    if "outputs" not in cell:
        return [cell]
    cells = [cell | {"outputs": []}]
    for output in cell["outputs"]:
        if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
            metadata = {"tags": ["remove-input"], "mystnb": {"image": {"alt": alt}}}
            cells.append(cell | {"metadata": metadata, "outputs": []})
        cells[-1]["outputs"].append(output)
    return cells


def rewrite(app, docname, source):
    if app.env.doc2path(docname).suffix == ".ipynb":
        source[0] = json.dumps(for_the_site(json.loads(source[0])))


def setup(app):
    app.connect("source-read", rewrite)
    return {"parallel_read_safe": True}
