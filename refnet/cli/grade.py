import csv
import io
import json
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refnet._util.folders import entries_of
from refnet._util.tables import printable
from refnet.cli.finding import Finder
from refnet.cli.outputs import check_path, write
from refnet.cli.terminal import fail
from refnet.compiler.availability import why_no_compiler

if TYPE_CHECKING:
    from refnet.puzzles.submissions import Grade

COURSE = "refnet.puzzles:PUZZLES"


def grade(
    folder: Annotated[
        Path, typer.Argument(help="It holds a script, a notebook or a folder for each student.")
    ],
    output: Annotated[
        list[Path] | None, typer.Option(help="A .csv file for scores, or .json for reports too.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME,NAME", help="Grade just these puzzles.")
    ] = None,
    puzzles: Annotated[
        str, typer.Option(help="file.py:NAME, for your own dict from names to puzzles.")
    ] = COURSE,
    timeout: Annotated[
        float, typer.Option(min=1, max=86_400, help="Seconds for each puzzle of a submission.")
    ] = 60,
) -> None:
    """Grade a class's answers to puzzles. This runs their code, and is no sandbox."""
    from refnet.puzzles.submissions import grade_submission

    outputs = output or []
    for path in outputs:
        check_path(path)
        if path.suffix.lower() not in (".csv", ".json"):
            fail(f"--output: {path.name!r} should end in .csv or .json")
    if reason := why_no_compiler():
        fail(f"the emulator runs compiled kernels, but {reason}")
    if not folder.is_dir():
        fail(f"there is no folder {str(folder)!r}")
    ours = [path.resolve() for path in (*outputs, Path(puzzles.rpartition(":")[0]))]
    submissions = [path for path in entries_of(folder) if path.resolve() not in ours]
    if not submissions:
        fail(f"{str(folder)!r} holds no submission")

    names, grades = _chosen(puzzles, only), []
    try:
        for path in submissions:
            grades.append(found := grade_submission(path, partial(_load, puzzles), names, timeout))
            summary = f"{found.submission}: {found.total:.3g} of {len(names)}"
            typer.echo("\n  ".join(map(printable, (summary, *_first_lines(found.notes)))))
    except KeyboardInterrupt:  # Keep what is done, without replacing the whole of an earlier run.
        _write([path.with_stem(f"{path.stem}-unfinished") for path in outputs], grades, names)
        raise
    _write(outputs, grades, names)


def _chosen(puzzles: str, only: list[str] | None) -> list[str]:
    known = list(_load(puzzles))
    asked = list(dict.fromkeys(name.strip() for text in only or () for name in text.split(",")))
    if unknown := [name for name in asked if name not in known]:
        fail(f"--only: there is no puzzle {unknown[0]!r}; choose from {', '.join(known)}")
    names = asked or known
    in_triton = [name for name in names if puzzles == COURSE and name.startswith("triton_")]
    if in_triton and not find_spec("triton"):
        problem = f"grading {', '.join(in_triton)} needs refnet's triton extra"
        if asked:
            fail(problem)
        typer.echo(f"{problem}, so those are left out", err=True)
        return [name for name in names if name not in in_triton]
    return names


def _load(name: str) -> Mapping[str, Any]:
    from refnet.puzzles import Puzzle
    from refnet.puzzles.worker import PREFIX

    path = list(sys.path)
    puzzles = Finder().value(name, "dict")
    sys.path[:] = path  # A submission must not import what lies beside the teacher's file.
    if not isinstance(puzzles, Mapping) or not puzzles:
        fail(f"--puzzles: {name!r} should be a dict from names to puzzles")
    for key, puzzle in puzzles.items():
        is_name = isinstance(key, str) and (PREFIX + key).isidentifier()
        if not (is_name and isinstance(puzzle, Puzzle)):
            fail(f"--puzzles: {key!r} should map to a Puzzle, and fit in a function's name")
    return puzzles


def _write(outputs: list[Path], grades: list["Grade"], names: list[str]) -> None:
    for path in outputs:
        write(path, _as_csv(grades, names) if path.suffix.lower() == ".csv" else _as_json(grades))


def _first_lines(notes: list[str]) -> list[str]:
    return [note.partition("\n")[0][:200] for note in notes]


def _as_csv(grades: list["Grade"], names: list[str]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["submission", "total", *names, "notes"])
    for found in grades:
        scores = [round(answer["score"], 3) for answer in found.answers.values()]
        notes = _as_text("; ".join(_first_lines(found.notes)))
        writer.writerow([_as_text(found.submission), round(found.total, 3), *scores, notes])
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel misreads accented names.


def _as_text(cell: str) -> str:
    """The apostrophe keeps a spreadsheet from taking =1+1 for a formula, or 007 for a number."""
    return printable(f"'{cell}" if cell and not cell[0].isalpha() else cell)


def _as_json(grades: list["Grade"]) -> bytes:
    rows = [
        {"submission": g.submission, "total": g.total, "notes": g.notes, "puzzles": g.answers}
        for g in grades
    ]
    return json.dumps(rows, indent=1).encode() + b"\n"
