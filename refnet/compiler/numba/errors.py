"""Shortening the error of a kernel that does not compile to its line, its cause and a remedy.

Numba's own message lists every implementation that it tried, and its traceback runs through the
whole compiler. The error keeps its type and Numba's key sentence, since programs look for those.
"""

import linecache
import os
import re
import textwrap
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from refnet._util.tables import without_escapes
from refnet._util.tracebacks import hide_compilers_frames, wants_full_tracebacks
from refnet.compiler.numba.remedies import remedy_for
from refnet.compiler.patching import Function

MAX_CALLERS, MAX_REASONS = 3, 2
MAX_CODE, MAX_SENTENCE = 120, 600  # characters

_NO_REMEDY = "For all that Numba has to say, set the environment variable NUMBA_FULL_TRACEBACKS=1."

# Colours, the names of the compiler's passes, addresses, and the paths of modules.
_CLUTTER = re.compile(
    r"\x1b\[[\d;]*m|Failed in \w+ mode pipeline \(step: .*\)\n|- Resolution failure for .*\n"
    r"| at 0x[0-9a-fA-F]+(?=>)| from '[^'\n]*'(?=>)"
)
# What follows a sentence of Numba's: where it arose, or a list of what was tried.
_AFTER_A_SENTENCE = re.compile(
    r'\n\s*(File "|During: |raised from |There are \d+ candidate|Known signatures|No type info)'
    r"|\. Raised from "
)
_PLACE = re.compile(r'(?:^File "|\. Raised from )(.*?)(?:", line | \()(\d+)(?::|\)$)', re.MULTILINE)
_CALLEE = re.compile(r"^During: resolving callee type: type\(CUDADispatcher.*", re.MULTILINE)
_REASON = re.compile(r"Rejected as the implementation raised a specific error:\s*")


class Failure(NamedTuple):
    """Of the compilation of one kernel or device function."""

    function: Function
    file: str
    line: int  # 0 if Numba does not tell
    text: str  # Numba's message
    callee: "Failure | None"  # of the device function that this line calls, if the fault is there

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def failure_of(error: Exception, callees: Sequence[Failure] = ()) -> Failure | None:
    """Where Numba was when it raised this error, or None if it was not compiling a function.

    `callees` are the failures of the functions that it compiled on the way. It recovers from some,
    and for the one that it does not, it begins the caller's message with the callee's.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    compilations = [frame for frame in frames if frame.f_code.co_name == "compile_cuda"]
    if not compilations:
        return None
    function, text = compilations[0].f_locals["pyfunc"], _CLUTTER.sub("", str(error))
    callee = next((c for c in callees if text.startswith(c.text) and not _is_numbas(c)), None)

    return Failure(function, *_line_of(frames, text, function.__code__), text, callee)


def _line_of(frames: Sequence[FrameType], text: str, code: CodeType) -> tuple[str, int]:
    """The file and line of the outermost statement that Numba was working on.

    If the error left one of Numba's loops over statements, the loop's variable has the place.
    Type inference instead catches errors and raises one later, whose text ends with the place.
    """
    for frame in frames:
        for variable in ("inst", "constraint"):
            if (place := getattr(frame.f_locals.get(variable), "loc", None)) and place.line:
                return place.filename, place.line
    if places := _PLACE.findall(text):
        file, line = places[-1]
        # Numba writes the path from the current folder, even if the file is a made-up name.
        is_own = os.path.abspath(file) == os.path.abspath(code.co_filename)
        return code.co_filename if is_own else file, int(line)
    return code.co_filename, 0


def _is_numbas(failure: Failure) -> bool:
    return str(failure.function.__module__).startswith("numba.")


def shorten(error: Exception, failures: Sequence[Failure] = ()) -> None:
    """Rewrite the error in place, if it is from compiling a function and is not short already.

    `failures` are those that were noted during the compilation, which ended with the last.
    """
    if wants_full_tracebacks() or isinstance(next(iter(error.args), None), _Message):
        return
    if failure := failure_of(error):
        failure = failures[-1] if failures else failure
        error.args = (_Message(without_escapes(_describe(failure))),)
        error.__cause__, error.__suppress_context__ = None, True
        if isinstance(error, AttributeError):
            error.name = None  # Otherwise Python adds a guess at the spelling to ours.
        hide_compilers_frames(error)


class _Message(str):
    def __repr__(self) -> str:
        """A KeyError, which Numba lets out at times, shows the repr of its message."""
        return str(self)


def _describe(failure: Failure) -> str:
    calls = [failure]
    while calls[-1].callee:
        calls.append(calls[-1].callee)
    *callers, innermost = calls

    lines = [f"{failure.function.__name__} does not compile."]
    lines += [f"  {_place(caller)}: {_cut(caller.code)}" for caller in callers[-MAX_CALLERS:]]
    lines += [f"  {_place(innermost)}", *([f"    {_cut(innermost.code)}"] * bool(innermost.code))]
    sentence, reasons = _cause(innermost.text)
    remedy = remedy_for("\n".join([sentence, *reasons]), innermost.code, innermost.function)
    advice = [f"Remedy: {remedy}"] if remedy else [*reasons[:MAX_REASONS], _NO_REMEDY]
    # If the fault is in a device function whose line is not known, Numba at least names it.
    unseen_callee = _CALLEE.findall(innermost.text)[:1]
    return "\n".join([*lines, f"Cause: {sentence}", *unseen_callee, *advice])


def _place(failure: Failure) -> str:
    code = failure.function.__code__
    own_lines = {0, *(line for *_, line in code.co_lines())}
    parts = {
        f'File "{failure.file}"': os.path.isfile(failure.file),  # A notebook's cell has no file.
        f"line {failure.line}": failure.line > 0,
        # The line may be in another function, which Numba has inlined.
        f"in {code.co_name}": failure.file == code.co_filename and failure.line in own_lines,
    }
    return ", ".join(part for part, is_known in parts.items() if is_known)


def _cut(code: str) -> str:
    return code if len(code) <= MAX_CODE else f"{code[:MAX_CODE]}..."


def _cause(text: str) -> tuple[str, list[str]]:
    """Numba's first sentence, and the reasons that it gives for rejecting an implementation."""
    head, *rejections = (_AFTER_A_SENTENCE.split(part)[0] for part in _REASON.split(text))
    # Numba's layout of a call's signature is kept, since programs look for it to the letter.
    sentence = "\n \n >>> ".join(map(_one_line, head.split(">>>", 1))) or "Numba gives none."
    # Some reasons only say that a function inside Numba did not compile, and lead on to the next.
    reasons = [f" {_one_line(r)}" for r in rejections if "No implementation of" not in r]
    return sentence, list(dict.fromkeys(reasons))


def _one_line(text: str) -> str:
    return textwrap.shorten(text, MAX_SENTENCE, placeholder=" ...")
