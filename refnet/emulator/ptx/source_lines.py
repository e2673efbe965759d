"""The lines of source from which instructions came, and how messages quote them."""

import hashlib
import linecache
import os
import re
from pathlib import Path
from typing import NamedTuple

from refnet._util.tables import printable

MAX_QUOTED_FILE_BYTES = 2**24
MAX_QUOTE = 100  # characters

_COMPILERS_OWN = re.compile(
    r"/((nvidia/\w+|cuda[\d.-]*)/(bin/+\.\./+)?(targets/[^/]+/)?include|triton/language)/"
    r"|^/usr/(include|lib/gcc)/|/torch/include/|\.cudafe1\.stub\.c$"
    r"|/numba/(cpython|np|cuda)/\w+\.py$"
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


Origin = tuple[Line, ...]  # an instruction's line of source, then the lines that led there


def register_text(text: str) -> str:
    """A file name for source that has no file, under which its lines can be looked up."""
    name = f"<source {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}>"
    linecache.cache[name] = (len(text), None, text.split("\n"), name)
    return name


def as_registered(file: str) -> str:
    """Compilers put the current folder in front of a made-up name, such as that of a cell."""
    match = re.search(r"(?<![^/\\])<[^<>/\\]+>$", file)
    return match[0] if match else file


def is_the_compilers(file: str) -> bool:
    """Whether this is a library's header or a part of Numba or Triton, which messages leave out."""
    return bool(_COMPILERS_OWN.search(file.replace("\\", "/")))


def code_of(line: Line) -> str:
    return linecache.getline(*line).strip() if _is_readable(line.file) else ""


def text_of(file: str) -> str:
    """The whole of a source as it is now, or nothing if it is not at hand."""
    if not _is_readable(file):
        return ""
    linecache.checkcache(file)
    return "\n".join(line.rstrip("\n") for line in linecache.getlines(file))


def _is_readable(file: str) -> bool:
    """PTX from anywhere may name any path, so only an ordinary file of modest size is read."""
    return file in linecache.cache or (
        os.path.isfile(file) and os.path.getsize(file) <= MAX_QUOTED_FILE_BYTES
    )


def quote(text: str) -> str:
    text = " ".join(text[: 10 * MAX_QUOTE].split())
    return f"`{printable(text[:MAX_QUOTE])}{'...' * (len(text) > MAX_QUOTE)}`"


def describe(origin: Origin) -> str:
    return ", called from ".join(map(_place, origin)) or "an unknown line"


def _place(line: Line) -> str:
    code, place = code_of(line), printable(f"{line.file}:{line.number}")
    if not code:
        return place
    # A string or a notebook's cell has a made-up file name, which would not help.
    return f"{place if os.path.isfile(line.file) else f'line {line.number}'} {quote(code)}"
