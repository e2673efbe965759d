"""Columns of code, for a notebook or for printing."""

import html
from dataclasses import dataclass
from itertools import zip_longest

from refnet._util.tables import without_escapes

FROM = "# From "  # A cell of code from another file than its heading's begins with this.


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
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        # Notebooks centre or right-align tables, and some have a dark background.
        look = "text-align:left; vertical-align:top; background:#f8f8f8; color:#000"
        wrapped = "white-space:pre-wrap; word-break:normal; overflow-wrap:anywhere; margin:0; "
        wrapped += "background:none; color:#000; font-family:monospace; font-size:12px"
        formatter = HtmlFormatter(noclasses=True, nobackground=True, prestyles=wrapped)

        def tr(tag: str, cells: list[str]) -> str:
            tags = (f'<{tag} align="left" style="{look}">{cell}</{tag}>' for cell in cells)
            return f"<tr>{''.join(tags)}</tr>"

        rows = [tr("th", [html.escape(heading) for heading in self.headings])]
        rows += [tr("td", [highlight(c, PythonLexer(), formatter) for c in r]) for r in self.rows]
        table = f'<table style="width:100%; table-layout:fixed">{"".join(rows)}</table>'
        return table + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
