from typing import Annotated

import typer
from rich import box
from rich.syntax import Syntax
from rich.table import Table

from refnet.cli.terminal import fail, out
from refnet.reading import side_by_side

MIN_WIDTH = 120  # any narrower, and nearly every line of two columns would wrap


def show(
    layer: Annotated[str, typer.Argument(help="A layer, or an operation such as matmul.")],
    functions: Annotated[
        list[str] | None, typer.Argument(metavar="[FUNCTION]...", help="Only these; all if none.")
    ] = None,
) -> None:
    """Show a layer's NumPy and CUDA source side by side."""
    try:
        listing = side_by_side(layer, *functions or ())
    except ValueError as error:
        fail(str(error).removeprefix("side_by_side: "))

    if out.width >= MIN_WIDTH or len(listing.headings) == 1:
        table = Table(*listing.headings, box=box.MINIMAL, expand=True, show_lines=True)
        for column in table.columns:
            column.ratio = 1
        for row in listing.rows:
            table.add_row(*map(_highlighted, row))
        out.print(table)
        return
    for row in listing.rows:
        for heading, code in zip(listing.headings, row, strict=True):
            out.rule(heading)
            out.print(_highlighted(code))
    out.print(f"\nIn a window of {MIN_WIDTH} columns or more, the two stand side by side.")


def _highlighted(code: str) -> Syntax:
    return Syntax(code, "python", theme="ansi_dark", word_wrap=True)  # the terminal's own colours
