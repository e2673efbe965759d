"""The process in which one file of a submission is loaded, and its answers are checked."""

import ast
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

from IPython.core.inputtransformer2 import TransformerManager

from refnet.emulator import install
from refnet.puzzles.handouts import CODE_STUB, is_check
from refnet.puzzles.puzzle import Puzzle

PREFIX = "solve_"  # and then a puzzle's name, for the function that answers it

LoadPuzzles = Callable[[], Mapping[str, Puzzle]]
Answer = dict[str, Any]  # as from `Result.as_dict`

_RUNS_ITS_CELL = re.compile(r"\A\s*%%(time|capture)\b.*")


# A worker sends these three messages, and None when it has finished.


class Starts(NamedTuple):
    """The student's code is about to run, so the clock starts again."""

    puzzle: str | None  # or None, to load a script or a cell


class Checked(NamedTuple):
    puzzle: str
    answer: Answer


class Note(NamedTuple):
    text: str


def zero(reason: str, report: str) -> Answer:
    return {"ok": False, "score": 0.0, "failed": [reason], "budgets": {}, "report": report}


def work(file: Path, load_puzzles: LoadPuzzles, names: Collection[str], pipe: Connection) -> None:
    _detach()
    puzzles = _load_apart_from(file.parent, load_puzzles)
    install()
    os.chdir(file.parent)
    module = sys.modules["submission"] = ModuleType("submission")
    # Magic commands become calls of get_ipython(), and here those and `display` do nothing.
    vars(module).update(__file__=str(file), get_ipython=MagicMock(), display=MagicMock())

    unsolved, checked = list(names), dict[str, Any]()
    for scripts, is_last in _stages(file, pipe):
        for script in scripts:
            _run(script, module, pipe)
        for name in list(unsolved):
            # At the end each gets one more try, since a later cell may have mended its kernel.
            solve = vars(module).get(PREFIX + name)
            if solve is not None and (is_last or solve is not checked.get(name)):
                checked[name] = solve
                pipe.send(Starts(name))
                pipe.send(Checked(name, answer := _check(puzzles[name], solve)))
                if answer["ok"]:
                    unsolved.remove(name)
        if not unsolved:
            break
    pipe.send(None)


def _detach() -> None:
    """Print nothing, and end with the grader, together with any process that the student starts."""
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    if sys.platform != "win32":
        os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _load_apart_from(folder: Path, load_puzzles: LoadPuzzles) -> Mapping[str, Puzzle]:
    """If the teacher and the student each have a helpers.py, each must import their own."""
    earlier = set(sys.modules)
    puzzles = load_puzzles()
    for name in sys.modules.keys() - earlier:
        if (folder / f"{name}.py").exists():
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    return puzzles


def _stages(file: Path, pipe: Connection) -> Iterator[tuple[list[Path], bool]]:
    """The scripts to run before each round of checks, and whether that round is the last.

    A notebook's answers are checked where its own checks stand, since a later cell may reuse a
    kernel's name. Each cell goes into a file, where compilers and messages can read it.
    """
    if file.suffix.lower() == ".py":
        yield [file], True
        return
    try:
        cells = enumerate(json.loads(file.read_bytes())["cells"], start=1)
        code = [
            (n, "".join(c["source"]), is_check(c)) for n, c in cells if c["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError) as error:
        pipe.send(Note(f"{file.name} is not a notebook ({error!r})"))
        return

    scripts: list[Path] = []
    for number, source, checks in code:
        if not checks or "def " in source:  # A student may write the answer into the check's cell.
            script = file.with_name(f"{file.stem}, cell {number}.py")
            with _noting_errors(script, pipe):
                python = TransformerManager().transform_cell(_RUNS_ITS_CELL.sub("", source))
                script.write_text(python, "utf-8")
                scripts.append(script)
        if checks:
            yield scripts, False
            scripts = []
    yield scripts, True


def _run(script: Path, module: ModuleType, pipe: Connection) -> None:
    """Whatever the script defines before an error is still graded."""
    pipe.send(Starts(None))
    with _noting_errors(script, pipe):
        tree = ast.parse(script.read_bytes(), script)
        # The stub of a puzzle that the student has skipped must not hide the answers after it.
        tree.body = [statement for statement in tree.body if not _is_stub(statement)]
        exec(compile(tree, script, "exec"), vars(module))


def _is_stub(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise) and ast.unparse(statement) in CODE_STUB.splitlines()


@contextmanager
def _noting_errors(script: Path, pipe: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(script)]
        place = f"{script.name}:{frames[-1].lineno}" if frames else script.name
        pipe.send(Note(f"{place} raises {type(error).__name__}: {error}"))


def _check(puzzle: Puzzle, solve: Any) -> Answer:
    try:
        return puzzle.check(solve).as_dict()
    except BaseException as error:  # as when `solve` is no function
        return zero("error", f"{type(error).__name__}: {error}")
