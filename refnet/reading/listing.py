"""Columns of code, for a notebook or for printing."""

import html
import re
from dataclasses import dataclass
from itertools import zip_longest

from refnet._util.tables import without_escapes

FROM = "# From "  # A cell of code from another file than its heading's begins with this.

# Notebooks centre or right-align tables, and some have a dark background.
_TABLE = "width:100%;table-layout:fixed;border-collapse:collapse"
_CELL = (
    "text-align:left;vertical-align:top;padding:6px 8px;border:1px solid #ddd;"
    "background:#f8f8f8;color:#000"
)
_CODE = (
    "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;margin:0;padding:0;"
    "background:none;color:#000;font-family:monospace;font-size:12px;line-height:1.4"
)
_CHARACTER_WIDTH = 0.6  # in em, in most monospaced fonts. Jupyter removes a length in ch.
_NEVER_WRAPS = 44  # A line of this many characters fits even on a phone.


@dataclass(frozen=True, repr=False)
class Listing:
    """Columns of code. It is highlighted in a notebook, and plain when printed."""

    headings: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]  # A row's cells start on the same line.
    notes: tuple[str, ...] = ()  # where to find what is not shown

    def __repr__(self) -> str:
        lines = [
            line
            for row in (self.headings, *self.rows)
            for line in zip_longest(*(f"{code}\n".split("\n") for code in row), fillvalue="")
        ]
        width = max(len(line[0]) for line in lines)
        joined = [" │ ".join([left.ljust(width), *rest]).rstrip() for left, *rest in lines]
        return without_escapes("\n".join([*joined, *self.notes]))

    def _repr_html_(self) -> str:
        """On a phone, the site's style sheet stacks the cells, each under its `data-heading`."""
        headings = [html.escape(heading) for heading in self.headings]
        rows = ["".join(f'<th align="left" style="{_CELL}">{text}</th>' for text in headings)]
        rows += ["".join(map(_cell, headings, row)) for row in self.rows]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        table = f'<table class="refnet-listing" style="{_TABLE}">{body}</table>'
        return table + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)


def _cell(heading: str, code: str) -> str:
    label = f' data-heading="{heading}"' if code and not code.startswith(FROM) else ""
    pre = f'<pre style="{_CODE}">{_highlighted(code)}</pre>' if code else ""
    return f'<td align="left" style="{_CELL}"{label}>{pre}</td>'


def _highlighted(code: str) -> str:
    """If a line has to wrap, its rest is indented further, so that Python's blocks still show."""
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    marked_up = highlight(code, PythonLexer(), HtmlFormatter(noclasses=True, nowrap=True))
    lines = []
    for line in marked_up.rstrip("\n").split("\n"):
        text = html.unescape(re.sub("<[^>]*>", "", line))
        if len(text) > _NEVER_WRAPS:
            indent = f"{(len(text) - len(text.lstrip()) + 6) * _CHARACTER_WIDTH:.1f}em"
            style = f"display:inline-block;padding-left:{indent};text-indent:-{indent}"
            line = f'<span style="{style}">{line}</span>'
        lines.append(line)
    return "\n".join(lines)
