"""Execute the notebooks, and try each exercise's solution against its check.

    python tutorials/run.py            all of them; the files stay as they are
    python tutorials/run.py 4 5        some of them
    python tutorials/run.py --save     and store the new outputs

The stored outputs come from the emulator, with NVIDIA's compiler and Triton installed. In such a
run, a notebook also fails if its cells no longer show what is stored.
"""

import argparse
import copy
import itertools
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from refnet.compiler.availability import compiler_name, has_nvvm
from refnet.cuda import executor

Notebook = Cell = dict[str, Any]

FOLDER = Path(__file__).resolve().parent
BY_NUMBER = {int(path.name.partition("-")[0]): path for path in FOLDER.glob("[0-9]*.ipynb")}
NOTEBOOKS = [BY_NUMBER[number] for number in sorted(BY_NUMBER)]
MAX_BYTES = 500_000
SECONDS_A_CELL = 900

_CHECK = re.compile(r"^with exercise\(\):.*", re.M | re.S)
_SOLUTION = re.compile(r"<details>.*?```python\n(.*?)```", re.S)
_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(e[-+]?\d+)?")
_LOCAL_PATH = re.compile(r"/(tmp|home|root|usr|var|Users)/|\b[A-Z]:\\|site-packages|ipykernel_")


def text_of(lines: str | list[str]) -> str:
    return "".join(lines)


def printed(cell: Cell) -> str:
    return "".join(text_of(output.get("text", "")) for output in cell.get("outputs", ()))


def is_unchecked(cell: Cell) -> bool:
    """Whether an exercise was left out for want of NVIDIA's compiler."""
    return not has_nvvm() and printed(cell).startswith("Not checked.")


def runs_as_stored() -> bool:
    return executor() == "emulator" and has_nvvm() and find_spec("triton") is not None


def solved_exercises(notebook: Notebook) -> Iterator[str]:
    """For each exercise, the code of the solution that follows it, and then its check."""
    for cell, following in itertools.pairwise([*notebook["cells"], {"source": ""}]):
        if check := _CHECK.search(text_of(cell["source"])):
            solution = _SOLUTION.search(text_of(following["source"]))
            yield f"{solution[1] if solution else ''}\n{check[0]}"


def blemishes(notebook: Notebook) -> Iterator[str]:
    """What a reader should not find in an executed notebook."""
    if (size := len(json.dumps(notebook, indent=1))) > MAX_BYTES:
        yield f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}"
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    for number, cell in enumerate(code, start=1):
        if cell["execution_count"] != number:
            yield f"cell {number} was not executed in its turn"
        is_unsolved = "Not solved yet" in printed(cell) or is_unchecked(cell)
        if _CHECK.search(text_of(cell["source"])) and not is_unsolved:
            yield f"cell {number} has an exercise whose check passes unsolved"
        for output in cell["outputs"]:
            texts = [data for kind, data in output.get("data", {}).items() if "image" not in kind]
            text = "".join(map(text_of, [output.get("text", ""), *texts]))
            if output["output_type"] == "error" or output.get("name") == "stderr":
                yield f"cell {number} shows an error or a warning: {text}"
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
    if "varies" in cell["metadata"].get("tags", ()):
        text = _NUMBER.sub(" # ", text)
    return text.replace("─", " ").split()  # A table's rules are as wide as its numbers.


def stale_outputs(stored: Notebook, executed: Notebook) -> Iterator[str]:
    for old, new in zip(stored["cells"], executed["cells"], strict=True):
        if new["cell_type"] == "code" and (was := shown(old)) != (now := shown(new)):
            start = max(0, len(os.path.commonprefix([was, now])) - 3)  # noqa: RUF071, not paths
            was, now = (" ".join(words[start : start + 10]) for words in (was, now))
            yield f"cell {new['execution_count']} has {was!r} stored, but shows {now!r}; use --save"


def execute(notebook: Notebook) -> None:
    import nbclient  # here, so that the tests can read the notebooks without Jupyter
    from traitlets.config import Config

    with tempfile.TemporaryDirectory() as sockets:
        # Jupyter warns of open TCP ports, which only Windows needs.
        transport = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{sockets}/ipc"}
        nbclient.execute(
            notebook,
            cwd=FOLDER,
            config=Config(KernelManager=transport),
            timeout=SECONDS_A_CELL,
            record_timing=False,
            coalesce_streams=True,
        )


def run(path: Path, save: bool) -> list[str]:
    """Execute one notebook with its solutions appended, and give what was wrong."""
    import nbformat
    from nbclient.exceptions import CellExecutionError

    notebook = nbformat.read(path, as_version=4)
    stored = copy.deepcopy(notebook)
    solutions = [nbformat.v4.new_code_cell(code) for code in solved_exercises(notebook)]
    own_cells, notebook.cells = notebook.cells, notebook.cells + solutions
    try:
        execute(notebook)
    except (CellExecutionError, TimeoutError) as error:
        return [str(error)]
    notebook.cells = own_cells

    faults = list(blemishes(notebook))
    for number, solution in enumerate(solutions, start=1):
        if not (printed(solution).endswith("Solved.\n") or is_unchecked(solution)):
            faults.append(f"the solution of exercise {number} fails: {printed(solution)}")
    if runs_as_stored() and not save:
        faults += stale_outputs(stored, notebook)
    if save and not faults:
        nbformat.write(notebook, path)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER")
    parser.add_argument("--save", action="store_true", help="store the outputs in the notebooks")
    options = parser.parse_args()
    if unknown := sorted(set(options.numbers) - BY_NUMBER.keys()):
        parser.error(f"there is no notebook {unknown[0]}; expected one of {sorted(BY_NUMBER)}")

    if options.save and not runs_as_stored():
        parser.error("--save needs REFNET_EXECUTOR=emulator, and the extras cu13 and triton")

    # A download's progress bar and its advice to log in are not for storing.
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_VERBOSITY="error")
    paths = [BY_NUMBER[number] for number in options.numbers] or NOTEBOOKS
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
