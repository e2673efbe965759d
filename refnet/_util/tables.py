"""Showing users' text in a terminal or a notebook, alone or in a table, so that it stays text."""

import html
import re
from collections.abc import Sequence
from typing import NamedTuple

# Control characters but for tab and newline, and those that change the direction of the text.
_OBEYED_BY_TERMINALS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# The styles are inline, since Jupyter removes a style sheet from a notebook that it does not trust.
# They set no colour but a translucent grey, so that they suit a dark page as well as a light one.
_TABLE = "border-collapse:collapse;table-layout:auto;margin:0.5em 0"
_CAPTION = "caption-side:top;text-align:left;font-weight:bold;color:inherit;padding:0.3em 0"
_ROW = "border-bottom:1px solid rgba(128,128,128,0.3)"
_CELL = "padding:0.25em 0.75em;text-align:left"
_NOTE = "margin:0.5em 0"


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    code: Sequence[str] = ()  # lines to paste

    def __repr__(self) -> str:
        rows = [list(map(printable, row)) for row in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        below = [*self.notes, "", *self.code] if self.code else self.notes
        return "\n".join([printable(self.caption), *lines, *map(printable, below)])

    def _repr_html_(self) -> str:
        def tags(name: str, texts: Sequence[str], style: str) -> str:
            escaped = (html.escape(printable(text)) for text in texts)
            return "".join(f'<{name} style="{style}">{text}</{name}>' for text in escaped)

        caption = tags("caption", [self.caption], _CAPTION)
        rows = [tags("th", self.headings, _CELL), *(tags("td", row, _CELL) for row in self.rows)]
        body = "".join(f'<tr style="{_ROW}">{row}</tr>' for row in rows)
        table = f'<table class="refnet-table" style="{_TABLE}">{caption}{body}</table>'
        code = html.escape("\n".join(map(printable, self.code)))
        return table + tags("p", self.notes, _NOTE) + (code and f"<pre>{code}</pre>")


def without_escapes(text: str) -> str:
    """For running text. Spell out the characters that a terminal would obey, and keep the rest."""
    return _OBEYED_BY_TERMINALS.sub(lambda match: printable(match[0]), text)


def printable(text: str) -> str:
    """For a name or a cell. Spell out every character that does not show, newlines included."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
