"""Students' copies of notebooks and scripts, without the solutions.

The markers, the stubs and the cells' metadata are nbgrader's, so that one notebook serves both.
See "Creating and grading assignments" in its manual.
"""

import copy
import re
from typing import Any

Notebook = dict[str, Any]
Cell = dict[str, Any]

CODE_STUB = "# YOUR CODE HERE\nraise NotImplementedError()"
TEXT_STUB = "YOUR ANSWER HERE"

_MARKER = re.compile(r"(BEGIN|END) (SOLUTION|HIDDEN TESTS|MARK SCHEME)")


def without_solutions(source: str, stub: str = CODE_STUB) -> str:
    """Put the stub in place of each solution, and leave out hidden tests and mark schemes."""
    kept, region = [], None
    for line in source.split("\n"):
        marker = _MARKER.search(line)
        if not marker:
            if region is None:
                kept.append(line)
        elif marker[1] == "END" and marker[2] == region:
            region = None
        elif marker[1] == "BEGIN" and region is None:
            region, indent = marker[2], line.removesuffix(line.lstrip())
            kept += [indent + part for part in stub.split("\n") if region == "SOLUTION"]
        else:
            expected = f"END {region}" if region else f"BEGIN {marker[2]}"
            raise ValueError(f"it has {marker[0]} with no {expected} before it")
    if region:
        raise ValueError(f"it has BEGIN {region} with no END {region} after it")
    return "\n".join(kept)


def is_answer(cell: Cell) -> bool:
    return bool(cell["metadata"].get("nbgrader", {}).get("solution"))


def is_check(cell: Cell) -> bool:
    return bool(cell["metadata"].get("nbgrader", {}).get("grade")) and not is_answer(cell)


def students_cell(cell: Cell) -> Cell:
    """A copy with no solution and no output, since an output can give the solution away."""
    cell, source = copy.deepcopy(cell), "".join(cell["source"])
    stub = CODE_STUB if cell["cell_type"] == "code" else TEXT_STUB
    is_all_solution = is_answer(cell) and "BEGIN SOLUTION" not in source
    source = stub if is_all_solution else without_solutions(source, stub)

    cell["source"] = source.splitlines(keepends=True)
    if is_answer(cell):
        cell["metadata"].pop("jupyter", None)  # which may say that the cell is folded away
    if cell["cell_type"] == "code":
        cell.update(outputs=[], execution_count=None)
    if "attachments" in cell:
        pictures = cell["attachments"].items()
        cell["attachments"] = {name: data for name, data in pictures if name in source}
    return cell


def students_notebook(notebook: Notebook) -> Notebook:
    cells = []
    for number, cell in enumerate(notebook["cells"], start=1):
        try:
            cells.append(students_cell(cell))
        except ValueError as error:
            raise ValueError(f"in cell {number}, {error}") from None
    # Jupyter keeps the outputs of widgets in the notebook's metadata.
    metadata = {key: value for key, value in notebook["metadata"].items() if key != "widgets"}
    return notebook | {"cells": cells, "metadata": metadata}
