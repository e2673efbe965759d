import contextlib
import sys
from dataclasses import dataclass
from typing import Annotated

import typer
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from refnet._util.tables import without_escapes
from refnet.cli.finding import Finder
from refnet.cli.terminal import Kernels, fail, out
from refnet.reading import side_by_side
from refnet.reading.listing import FROM, Listing

MIN_WIDTH = 120  # any narrower, and nearly every line of two columns would wrap
HANG = 2  # not a multiple of 4, so that the rest of a line cannot be taken for a statement
WHAT = "A layer, an operation such as matmul, or file.py:NAME for a layer or function of your own."


def show(
    layer: Annotated[str, typer.Argument(help=WHAT)],
    functions: Annotated[
        list[str] | None, typer.Argument(metavar="[FUNCTION]...", help="Only these; all if none.")
    ] = None,
    kernels: Annotated[Kernels | None, typer.Option(help="By default the plain ones.")] = None,
    everything: Annotated[
        bool, typer.Option("--everything", help="Add the helpers that would only be named.")
    ] = False,
) -> None:
    """Show a layer's NumPy and CUDA source side by side."""
    with contextlib.redirect_stdout(sys.stderr):  # What a user's file prints is not the listing.
        subject = Finder().function(layer) if ":" in layer else layer
    try:
        listing = side_by_side(subject, *functions or (), kernels=kernels, everything=everything)
    except (TypeError, ValueError) as error:
        fail(str(error).removeprefix("side_by_side: "))

    in_columns = out.width >= MIN_WIDTH or len(listing.headings) == 1
    (_print_in_columns if in_columns else _print_in_turn)(listing)
    for note in listing.notes:
        out.print(note)
    if not in_columns:
        out.print(f"In a window of {MIN_WIDTH} columns or more, the two stand side by side.")


def _print_in_columns(listing: Listing) -> None:
    headings = map(without_escapes, listing.headings)
    table = Table(*headings, box=box.MINIMAL, expand=True, show_lines=True, pad_edge=False)
    for column in table.columns:
        column.ratio = 1
    for row in listing.rows:
        table.add_row(*map(Code, row))
    out.print(table)


def _print_in_turn(listing: Listing) -> None:
    for row in listing.rows:
        for heading, code in zip(listing.headings, row, strict=True):
            if code.startswith(FROM):
                heading, _, code = code.removeprefix(FROM).partition("\n\n")
            if code:
                out.rule(without_escapes(heading))
                out.print(Code(code))
    out.print()


@dataclass
class Code:
    """Highlighted Python. The rest of a line that is too long hangs below it, still indented."""

    source: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        syntax = Syntax("", "python", theme="ansi_dark")  # the terminal's own colours
        for line in syntax.highlight(without_escapes(self.source).expandtabs()).split():
            line.justify = "default"
            indent = min(len(line) - len(line.plain.lstrip()), options.max_width // 2)
            if line.cell_len <= options.max_width:
                yield line
                continue
            parts = line[indent:].wrap(console, options.max_width - indent - HANG)
            for number, part in enumerate(parts):
                part.rstrip()
                yield Text(" " * (indent + HANG * (number > 0))) + part
