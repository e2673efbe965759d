"""Grading one student's files, so that nothing that goes wrong in them costs anyone else a mark."""

import multiprocessing
import os
import re
import shutil
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from refnet._util.folders import files_in
from refnet.puzzles.worker import PREFIX, Answer, Checked, LoadPuzzles, Note, Starts, work, zero

MAX_BYTES = 2**27  # in one submission


@dataclass
class Grade:
    submission: str  # the name of its file or folder
    answers: dict[str, Answer]  # by puzzle
    notes: list[str] = field(default_factory=list)  # what went wrong outside any one puzzle

    @property
    def total(self) -> float:
        return sum(answer["score"] for answer in self.answers.values())

    def add(self, puzzle: str, answer: Answer) -> None:
        """Of several answers to one puzzle, the best counts."""
        best = self.answers[puzzle]
        if best["failed"] in (["missing"], ["unsolved"]) or answer["score"] > best["score"]:
            self.answers[puzzle] = answer

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class _Stopped(Exception):
    """A worker did not finish. The arguments are the reason, and how to say it."""


def grade_submission(
    path: Path, load_puzzles: LoadPuzzles, names: Collection[str], seconds: float
) -> Grade:
    """`path` is a script, a notebook, or a folder of those. The code runs in a copy of it.

    `seconds` is the time limit for each puzzle, and for loading a script or a cell.
    """
    missing = {name: zero("missing", f"There is no function {PREFIX}{name}.") for name in names}
    grade = Grade(path.name, missing)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            files = _copy(path, Path(scratch).resolve())
            files = [file for file in files if file.suffix.lower() in (".py", ".ipynb")]
            mentioned = {file: _mentioned(file, names) for file in files}
        except (OSError, ValueError) as error:
            grade.note(f"it cannot be read: {error}")
            return grade
        if not files:
            grade.note("it has no file that ends in .py or .ipynb, so unpack it or rename it")
        elif not any(mentioned.values()):
            grade.note(f"read as UTF-8, it does not mention {PREFIX}NAME for any of the puzzles")
        for file, own_names in mentioned.items():
            _grade_file(file, load_puzzles, own_names, seconds, grade)
    return grade


def _copy(path: Path, scratch: Path) -> list[Path]:
    """Give the copies of the files."""
    root, files = (path, [*files_in(path)]) if path.is_dir() else (path.parent, [path])
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    copies = [scratch / file.relative_to(root) for file in files]
    for file, copy in zip(files, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return copies


def _mentioned(file: Path, names: Collection[str]) -> list[str]:
    text = file.read_text("utf-8", errors="replace")
    return [name for name in names if re.search(rf"{PREFIX}{name}\b", text)]


def _grade_file(
    file: Path, load_puzzles: LoadPuzzles, names: list[str], seconds: float, grade: Grade
) -> None:
    """If one answer hangs or crashes, a new process takes those that are still unsolved."""
    remaining = set(names)
    while remaining:
        running = None
        try:
            for message in _messages(
                file, load_puzzles, sorted(remaining, key=names.index), seconds
            ):
                match message:
                    case Starts(puzzle):
                        running = puzzle
                    case Checked(puzzle, answer):
                        answer["report"] = answer["report"].replace(f"{file.parent}{os.sep}", "")
                        grade.add(puzzle, answer)
                        if answer["ok"]:
                            remaining.discard(puzzle)
                    case Note(text):
                        grade.note(text)
            return
        except _Stopped as stop:
            reason, what_happened = stop.args
            if running is None:
                return grade.note(f"loading {file.name} {what_happened}")
            grade.add(running, zero(reason, f"The check {what_happened}."))
            remaining.discard(running)


def _messages(
    file: Path, load_puzzles: LoadPuzzles, names: list[str], seconds: float
) -> Iterator[Starts | Checked | Note]:
    """Start a worker, and pass on what it sends."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(file, load_puzzles, names, sender))
    process.start()
    sender.close()
    try:
        # Before the first message none of the student's code has run, so there is no limit.
        while (message := receiver.recv()) is not None:
            yield message
            if not receiver.poll(seconds):
                raise _Stopped("timeout", f"took over {seconds:g} s")
    except EOFError:
        process.join(1)
        raise _Stopped("crash", f"ended Python, with the exit status {process.exitcode}") from None
    finally:
        if sys.platform != "win32" and process.pid:
            with suppress(ProcessLookupError, PermissionError):  # if they have all ended
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
        receiver.close()
