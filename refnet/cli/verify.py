from pathlib import Path
from typing import Annotated

import typer

from refnet.cli import oracle_options as shared
from refnet.cli.terminal import fail
from refnet.testing.numerics.passes import is_gradient
from refnet.testing.verdicts import verifying
from refnet.testing.verdicts.stored_arrays import UnusableFile


def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `refnet export` wrote.")],
    forward_only: Annotated[
        bool, typer.Option("--forward-only", help="Do not look for gradients.")
    ] = False,
    strict: shared.Strict = False,
    as_json: shared.Json = False,
) -> None:
    """Judge the results that a program left in an export. Exits with 1 if any is wrong."""
    try:
        report = verifying.verify(folder, forward_only, strict)
    except (UnusableFile, OSError) as error:
        fail(str(error))
    gradients = [c for o in report.outcomes for c in o.comparisons if is_gradient(c.name)]
    if gradients and all(c.problem.endswith("is missing") for c in gradients):
        typer.echo("There are no gradients. If none are meant, give --forward-only.", err=True)
    shared.finish(report, as_json)
