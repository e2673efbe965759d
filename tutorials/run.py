"""Execute the notebooks, and check that each exercise passes solved and fails unsolved.

    python tutorials/run.py            all of them; the files stay as they are
    python tutorials/run.py 4 5 p1     lessons 4 and 5, and the first notebook of puzzles
    python tutorials/run.py --save     and store the new outputs

The stored outputs come from the emulator, with NVIDIA's compiler and Triton installed. In such a
run, a notebook also fails if its cells no longer show what is stored.
"""

import argparse
import copy
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from refnet.compiler.availability import compiler_name, has_nvvm
from refnet.cuda import executor
from refnet.puzzles.handouts import Cell, Notebook, is_answer, is_check, students_cell

FOLDER = Path(__file__).resolve().parent


def _numbered(folder: Path, prefix: str) -> dict[str, Path]:
    found = {int(path.name.partition("-")[0]): path for path in folder.glob("[0-9]*.ipynb")}
    return {f"{prefix}{number}": found[number] for number in sorted(found)}


NOTEBOOKS = _numbered(FOLDER, "") | _numbered(FOLDER / "puzzles", "p")
MAX_BYTES = 500_000
SECONDS_A_CELL = 900

_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(e[-+]?\d+)?")
_LOCAL_PATH = re.compile(r"/(tmp|home|root|usr|var|Users)/|\b[A-Z]:\\|site-packages|ipykernel_")


def text_of(lines: str | list[str]) -> str:
    return "".join(lines)


def runs_as_stored() -> bool:
    return executor() == "emulator" and has_nvvm() and find_spec("triton") is not None


def tags(cell: Cell) -> list[str]:
    return cell["metadata"].get("tags", [])


def with_unsolved_attempts(cells: list[Cell]) -> tuple[list[Cell], list[Cell]]:
    """Before each answer, put it as a student gets it and then its check. Give those checks too."""
    all_cells, checks = [], []
    for position, cell in enumerate(cells):
        if is_answer(cell):
            attempt = [students_cell(cell), students_cell(next(filter(is_check, cells[position:])))]
            for copied in attempt:
                copied["id"] += "-unsolved"
                copied["source"] = text_of(copied["source"])
                copied["metadata"]["tags"] = ["raises-exception"]
            all_cells += attempt
            checks.append(attempt[1])
        all_cells.append(cell)
    return all_cells, checks


def passes(check: Cell) -> bool:
    """As in nbgrader, a check fails if it raises, and a number that it ends in is its score."""
    if any(output["output_type"] == "error" for output in check["outputs"]):
        return False
    results = (o["data"] for o in check["outputs"] if o["output_type"] == "execute_result")
    scores = filter(_NUMBER.fullmatch, (text_of(data["text/plain"]) for data in results))
    return all(float(score) == check["metadata"]["nbgrader"]["points"] for score in scores)


def renumber(cells: list[Cell]) -> None:
    """Close the gaps that the unsolved attempts leave in the cells' numbers."""
    for number, cell in enumerate((c for c in cells if c["cell_type"] == "code"), start=1):
        for part in (cell, *cell["outputs"]):
            if "execution_count" in part:
                part["execution_count"] = number


def blemishes(notebook: Notebook) -> Iterator[str]:
    """What a reader should not find in an executed notebook."""
    if (size := len(json.dumps(notebook, indent=1))) > MAX_BYTES:
        yield f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}"
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for number, cell in enumerate(code, start=1):
        if cell["execution_count"] != number:
            yield f"cell {number} was not executed in its turn"
        if is_check(cell) and not passes(cell):
            yield f"cell {number} is a check that the solution fails: {' '.join(shown(cell))}"
        for output in cell["outputs"]:
            texts = [data for kind, data in output.get("data", {}).items() if "image" not in kind]
            text = "".join(map(text_of, [output.get("text", ""), *texts]))
            if output["output_type"] == "error" or output.get("name") == "stderr":
                yield f"cell {number} shows an error or a warning: {text}"
            alt = output.get("metadata", {}).get("image/png", {}).get("alt")
            if "image/png" in output.get("data", {}) and not alt:
                yield f"cell {number} shows a figure with no alternative text; use show_figure"
            if "\r" in text or "\x1b" in text:
                yield f"cell {number} shows a terminal's control characters"
            if _LOCAL_PATH.search(text) or str(FOLDER.parent) in text:
                yield f"cell {number} shows a local path"


def shown(cell: Cell) -> list[str]:
    """The words of a cell's outputs. For a figure, those give only its size and number of axes.

    The tag `varies` marks a cell whose numbers depend on how the CPU rounds. They are left out.
    """
    texts = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in cell["outputs"])
    text = " ".join(map(text_of, texts))
    if "varies" in tags(cell):
        text = _NUMBER.sub(" # ", text)
    return text.replace("─", " ").split()  # A table's rules are as wide as its numbers.


def stale_outputs(stored: Notebook, executed: Notebook) -> Iterator[str]:
    for old, new in zip(stored["cells"], executed["cells"], strict=True):
        if new["cell_type"] == "code" and (was := shown(old)) != (now := shown(new)):
            start = max(0, len(os.path.commonprefix([was, now])) - 3)  # noqa: RUF071, not paths
            was, now = (" ".join(words[start : start + 10]) for words in (was, now))
            yield f"cell {new['execution_count']} has {was!r} stored, but shows {now!r}; use --save"


def execute(notebook: Notebook, folder: Path) -> None:
    import nbclient  # here, so that the tests can read the notebooks without Jupyter
    from traitlets.config import Config

    with tempfile.TemporaryDirectory() as sockets:
        # Jupyter warns of open TCP ports, which only Windows needs.
        transport = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{sockets}/ipc"}
        nbclient.execute(
            notebook,
            cwd=folder,
            config=Config(KernelManager=transport),
            timeout=SECONDS_A_CELL,
            record_timing=False,
            coalesce_streams=True,
        )


def run(path: Path, save: bool) -> list[str]:
    """Execute one notebook, and give what was wrong."""
    import nbformat
    from nbclient.exceptions import CellExecutionError

    notebook = nbformat.read(path, as_version=4)
    stored = copy.deepcopy(notebook)
    own_cells = [cell for cell in notebook.cells if has_nvvm() or "nvidia" not in tags(cell)]
    notebook.cells, unsolved_checks = with_unsolved_attempts(own_cells)
    try:
        execute(notebook, path.parent)
    except (CellExecutionError, TimeoutError) as error:
        return [str(error)]
    notebook.cells = own_cells
    renumber(own_cells)

    faults = list(blemishes(notebook))
    for check in filter(passes, unsolved_checks):
        faults.append(f"{check['metadata']['nbgrader']['grade_id']} passes unsolved")
    if runs_as_stored() and not save:
        faults += stale_outputs(stored, notebook)
    if save and not faults:
        nbformat.write(notebook, path)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", metavar="NUMBER")
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    options = parser.parse_args()
    if unknown := sorted(set(options.numbers) - NOTEBOOKS.keys()):
        parser.error(f"there is no notebook {unknown[0]}; expected one of {', '.join(NOTEBOOKS)}")

    if options.save and not runs_as_stored():
        parser.error("--save needs REFNET_EXECUTOR=emulator, and the extras cu13 and triton")

    # A download's progress bar and its advice to log in are not for storing.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="error")
    paths = [NOTEBOOKS[number] for number in options.numbers or NOTEBOOKS]
    where = f"on the {executor()}, with {compiler_name()}"
    failed = 0
    for path in paths:
        started = time.perf_counter()
        faults = run(path, options.save)
        for fault in faults:
            print(f"FAILED in {path.name}: {fault}")
        print(f"{path.name} {where}: {time.perf_counter() - started:.0f} s", flush=True)
        failed += bool(faults)
    print(f"{len(paths) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
