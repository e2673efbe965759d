"""What `check`, `export` and `verify` share."""

import json
from typing import Annotated, NoReturn

import typer

from refnet._util.dtypes import FLOAT_TYPES
from refnet.cli.terminal import fail
from refnet.testing.sizes import Rule
from refnet.testing.verdicts.oracle_report import OracleReport

LayerName = Annotated[
    str,
    typer.Argument(
        metavar="LAYER",
        help="A registry name; sgd, adam, adamw or clip_grad_norm; or file.py:name for an Op.",
    ),
]
Storage = Annotated[str, typer.Option(help=f"One of {', '.join(FLOAT_TYPES)}.")]
Compute = Annotated[
    str | None, typer.Option(help="One of those or tf32, if it is not float32 or float64.")
]
Summation = Annotated[str, typer.Option(help="sequential, or blocked for a tighter bound.")]
Skip = Annotated[
    list[str] | None, typer.Option(metavar="KIND", help="Leave out a kind of case, such as rank.")
]
Include = Annotated[
    list[str] | None, typer.Option(metavar="KIND", help="Add a kind of case, such as grouped.")
]
MaxWidth = Annotated[int | None, typer.Option(min=1, help="Leave out wider rows.")]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUES", help="Such as features=64, features=64,128 or width=8:4097:8."
    ),
]
Outputs = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="What forward returns, such as output,mean,rstd."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on a difference of convention too.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def parse_sizes(texts: list[str] | None) -> dict[str, Rule]:
    sizes: dict[str, Rule] = {}
    for text in texts or ():
        name, _, values = text.partition("=")
        try:
            numbers = list(map(int, values.split(":" if ":" in values else ",")))
            sizes[name.strip()] = range(*numbers) if ":" in values else numbers
        except (ValueError, TypeError):
            fail(f"--size: {text!r} should be NAME=64, NAME=64,128 or NAME=START:STOP:STEP")
    return sizes


def parse_outputs(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def finish(report: OracleReport, as_json: bool) -> NoReturn:
    typer.echo(json.dumps(report.as_dict(), allow_nan=False) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)
