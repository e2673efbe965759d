"""What `check`, `export` and `verify` share."""

import json
from typing import Annotated, NoReturn

import typer

from refnet.testing.oracle_report import OracleReport

LayerName = Annotated[str, typer.Argument(metavar="LAYER", help="A registry name.")]
Storage = Annotated[str, typer.Option(help="float64, float32, float16 or bfloat16.")]
Compute = Annotated[
    str | None, typer.Option(help="One of those or tf32, if it is not float32 or float64.")
]
Summation = Annotated[str, typer.Option(help="sequential, or blocked for a tighter bound.")]
Skip = Annotated[
    list[str] | None, typer.Option(metavar="KIND", help="Leave out a kind of case, such as rank.")
]
MaxWidth = Annotated[int | None, typer.Option(min=1, help="Leave out wider rows.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on a difference of convention too.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def finish(report: OracleReport, as_json: bool) -> NoReturn:
    typer.echo(json.dumps(report.as_dict(), allow_nan=False) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)
