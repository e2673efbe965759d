"""A table for a terminal or a notebook. Its cells may hold users' text, and that stays text."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        rows = [list(map(_printable, row)) for row in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([_printable(self.caption), *lines, *map(_printable, self.notes)])

    def _repr_html_(self) -> str:
        def tags(name: str, texts: Sequence[str]) -> str:
            return "".join(f"<{name}>{html.escape(_printable(text))}</{name}>" for text in texts)

        rows = [tags("th", self.headings), *(tags("td", row) for row in self.rows)]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{tags('caption', [self.caption])}{body}</table>{tags('p', self.notes)}"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
